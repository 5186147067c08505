//! Read-only file mappings, and handing their pages back once they have been used.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;
use denforge_platform::pages;
use memmap2::Mmap;

/// Below this, mapping pages again costs more than their memory is worth.
const MIN_RELEASED_BYTES: usize = 256 << 10;

/// When this much has been passed over as too small, every mapping is released whole.
const MAX_UNRELEASED_BYTES: usize = 16 << 20;
/// One fault may map this much, so a read brings in its neighbours on both sides.
const FOLIO_BYTES: usize = 2 << 20;

static UNRELEASED: AtomicUsize = AtomicUsize::new(0);
static LIVE: Mutex<Vec<Weak<Mapping>>> = Mutex::new(Vec::new());

struct Mapping {
    bytes: Mmap,
    path: PathBuf,
}

struct Shared(Arc<Mapping>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

pub fn map(file: &File, path: &Path) -> io::Result<Bytes> {
    // SAFETY: the mapping is read-only, and denforge never writes to a file that it has mapped. Like every
    // program that maps models, it requires that others leave the file alone while it runs.
    let bytes = unsafe { Mmap::map(file) }?;
    let mapping = Arc::new(Mapping { bytes, path: path.to_owned() });
    let mut live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
    live.retain(|other| other.strong_count() > 0);
    live.push(Arc::downgrade(&mapping));
    Ok(Bytes::from_owner(Shared(mapping)))
}

/// Takes mapped bytes out of the resident set. They stay readable; other bytes are left alone.
pub fn release(bytes: &[u8]) {
    let is_small = bytes.len() < MIN_RELEASED_BYTES;
    if is_small && UNRELEASED.fetch_add(bytes.len(), Ordering::Relaxed) < MAX_UNRELEASED_BYTES {
        return;
    }
    if is_small {
        UNRELEASED.store(0, Ordering::Relaxed);
        live().iter().for_each(|mapping| pages::release(&mapping.bytes, 0..mapping.bytes.len()));
    } else if let Some(mapping) = holding(bytes.as_ptr()) {
        let offset = bytes.as_ptr().addr() - mapping.bytes.as_ptr().addr();
        let end = (offset + bytes.len()).next_multiple_of(FOLIO_BYTES).min(mapping.bytes.len());
        pages::release(&mapping.bytes, offset - offset % FOLIO_BYTES..end);
    }
}

fn live() -> Vec<Arc<Mapping>> {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
}

fn holding(address: *const u8) -> Option<Arc<Mapping>> {
    live().into_iter().find(|mapping| mapping.bytes.as_ptr_range().contains(&address))
}

/// The file that is mapped at this address.
pub fn file_mapped_at(address: *const u8) -> Option<PathBuf> {
    holding(address).map(|mapping| mapping.path.clone())
}
