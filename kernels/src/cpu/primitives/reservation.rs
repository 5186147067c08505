//! Addresses that the system backs with memory only as they are written, and what it says is resident.

use denforge_formats::{Error, Result};
use memmap2::{MmapMut, MmapOptions};

/// It reads as zeros.
pub fn reserve(bytes: usize) -> Result<MmapMut> {
    MmapOptions::new().len(bytes).no_reserve_swap().map_anon().map_err(|error| {
        Error::environment(format!(
            "cannot reserve {bytes} bytes for a cache: {error}; choose a shorter context"
        ))
    })
}

/// How much of a reservation is in memory.
#[cfg(unix)]
pub fn resident_bytes(reservation: &MmapMut) -> Option<usize> {
    // SAFETY: the call has no requirements.
    let page = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
    let mut pages = vec![0_u8; reservation.len().div_ceil(page)];
    let start = reservation.as_ptr().cast_mut().cast();
    // SAFETY: the range is one whole mapping, and `pages` has a byte for each of its pages.
    let status = unsafe { libc::mincore(start, reservation.len(), pages.as_mut_ptr().cast()) };
    (status == 0).then(|| page * pages.iter().filter(|&&flags| flags & 1 == 1).count())
}

#[cfg(not(unix))]
pub fn resident_bytes(_: &MmapMut) -> Option<usize> {
    None
}

/// One of the process's sizes in bytes, such as `VmRSS`. Only Linux reports them.
pub fn process_bytes(name: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}
