//! Addresses that are backed by memory only while they are needed.

use std::io;
use std::ops::Range;

use memmap2::Mmap;

pub use system::{Reservation, release};

#[cfg(unix)]
mod system {
    use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};

    use super::{Mmap, Range, io};

    /// Addresses for memory that will grow in place. It reads as zeros.
    pub struct Reservation {
        mapping: MmapMut,
        length: usize,
    }

    impl Reservation {
        pub fn new(capacity: usize) -> io::Result<Self> {
            Ok(Self { mapping: MmapOptions::new().len(capacity).no_reserve_swap().map_anon()?, length: 0 })
        }

        pub fn capacity(&self) -> usize {
            self.mapping.len()
        }

        /// Makes so many bytes usable, which must be within the capacity.
        pub fn grow(&mut self, length: usize) -> io::Result<()> {
            assert!(length <= self.capacity());
            self.length = self.length.max(length);
            Ok(())
        }

        #[inline]
        pub fn bytes(&self) -> &[u8] {
            &self.mapping[..self.length]
        }

        #[inline]
        pub fn bytes_mut(&mut self) -> &mut [u8] {
            &mut self.mapping[..self.length]
        }

        /// What the system says that it takes.
        pub fn resident_bytes(&self) -> Option<usize> {
            // SAFETY: the call has no requirements.
            let page = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
            let mut pages = vec![0_u8; self.capacity().div_ceil(page)];
            let start = self.mapping.as_ptr().cast_mut().cast();
            // SAFETY: the range is one whole mapping, and `pages` has a byte for each of its pages.
            let status = unsafe { libc::mincore(start, self.capacity(), pages.as_mut_ptr().cast()) };
            (status == 0).then(|| page * pages.iter().filter(|&&flags| flags & 1 == 1).count())
        }
    }

    /// Takes part of a mapped file out of the resident set. It stays readable.
    pub fn release(mapping: &Mmap, range: Range<usize>) {
        let length = mapping[range.clone()].len();
        // SAFETY: the range lies in a read-only mapping of a file, so its pages come back unchanged.
        let _ = unsafe { mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, length) };
    }
}

#[cfg(windows)]
mod system {
    use std::ptr::null;
    use std::slice;

    use windows_sys::Win32::System::Memory::{
        MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, MEMORY_BASIC_INFORMATION, PAGE_READWRITE, VirtualAlloc,
        VirtualFree, VirtualQuery, VirtualUnlock,
    };

    use super::{Mmap, Range, io};

    /// Windows would charge an anonymous mapping to the page file whole, so pages are committed as it grows.
    pub struct Reservation {
        start: *mut u8,
        capacity: usize,
        length: usize,
    }

    // SAFETY: it owns its memory, as a `Vec` does.
    unsafe impl Send for Reservation {}
    // SAFETY: as above.
    unsafe impl Sync for Reservation {}

    impl Reservation {
        pub fn new(capacity: usize) -> io::Result<Self> {
            // SAFETY: the system chooses addresses that are not in use.
            let start = unsafe { VirtualAlloc(null(), capacity, MEM_RESERVE, PAGE_READWRITE) };
            if start.is_null() {
                return Err(io::Error::last_os_error());
            }
            Ok(Self { start: start.cast(), capacity, length: 0 })
        }

        pub fn capacity(&self) -> usize {
            self.capacity
        }

        pub fn grow(&mut self, length: usize) -> io::Result<()> {
            assert!(length <= self.capacity);
            if length <= self.length {
                return Ok(());
            }
            let more = self.start.wrapping_add(self.length);
            // SAFETY: the range lies in the reservation, and a page that is committed twice keeps its contents.
            if unsafe { VirtualAlloc(more.cast(), length - self.length, MEM_COMMIT, PAGE_READWRITE) }
                .is_null()
            {
                return Err(io::Error::last_os_error());
            }
            self.length = length;
            Ok(())
        }

        #[inline]
        pub fn bytes(&self) -> &[u8] {
            // SAFETY: so many bytes are committed, and start as zeros.
            unsafe { slice::from_raw_parts(self.start, self.length) }
        }

        #[inline]
        pub fn bytes_mut(&mut self) -> &mut [u8] {
            // SAFETY: as above, and `self` is borrowed mutably.
            unsafe { slice::from_raw_parts_mut(self.start, self.length) }
        }

        pub fn resident_bytes(&self) -> Option<usize> {
            let mut run = MEMORY_BASIC_INFORMATION::default();
            // SAFETY: the call only fills `run` in, with the first run of pages that are alike.
            let found = unsafe { VirtualQuery(self.start.cast(), &mut run, size_of_val(&run)) };
            (found != 0).then_some(if run.State == MEM_COMMIT { run.RegionSize } else { 0 })
        }
    }

    impl Drop for Reservation {
        fn drop(&mut self) {
            // SAFETY: `start` came from `VirtualAlloc`, and nothing borrows from it any more.
            unsafe { VirtualFree(self.start.cast(), 0, MEM_RELEASE) };
        }
    }

    pub fn release(mapping: &Mmap, range: Range<usize>) {
        let bytes = &mapping[range];
        // SAFETY: unlocking pages that are not locked only takes them out of the working set.
        unsafe { VirtualUnlock(bytes.as_ptr().cast(), bytes.len()) };
    }
}

#[cfg(test)]
mod tests {
    use super::Reservation;

    #[test]
    fn a_reservation_takes_memory_only_as_it_grows() {
        let mut reservation = Reservation::new(1 << 30).unwrap();
        reservation.grow(5000).unwrap();
        reservation.bytes_mut().fill(7);
        reservation.grow(1 << 20).unwrap();
        assert_eq!(reservation.bytes()[4999..5001], [7, 0]);
        reservation.bytes_mut().fill(1);
        assert!((1 << 20..=4 << 20).contains(&reservation.resident_bytes().unwrap()));
    }
}
