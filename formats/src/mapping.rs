//! Read-only file mappings, and handing their pages back once they have been used.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;
use memmap2::Mmap;

/// Below this, mapping pages again costs more than their memory is worth.
const MIN_RELEASED_BYTES: usize = 256 << 10;

static LIVE: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());

struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: the mapping is read-only, and denforge never writes to a file that it reads. Like every
    // program that maps models, it requires that others leave the file alone while it runs.
    let mapping = Arc::new(unsafe { Mmap::map(file) }?);
    let mut live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
    live.retain(|other| other.strong_count() > 0);
    live.push(Arc::downgrade(&mapping));
    Ok(Bytes::from_owner(Shared(mapping)))
}

/// Takes mapped bytes out of the resident set. They stay readable; other bytes are left alone.
pub fn release(bytes: &[u8]) {
    if bytes.len() < MIN_RELEASED_BYTES {
        return;
    }
    let holds = |mapping: &Arc<Mmap>| mapping.as_ptr_range().contains(&bytes.as_ptr());
    let found =
        LIVE.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).find(holds);
    #[cfg(unix)]
    if let Some(mapping) = found {
        let offset = bytes.as_ptr().addr() - mapping.as_ptr().addr();
        // SAFETY: the range lies in a read-only mapping of a file, so its pages come back unchanged.
        let _ = unsafe {
            mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, bytes.len())
        };
    }
    #[cfg(not(unix))]
    drop(found);
}
