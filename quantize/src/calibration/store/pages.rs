//! A scratch file whose pages are used again, since new ones cost the system far more than a copy.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use denforge_formats::{Error, Result};
use denforge_platform::files::{read_at, write_at};

const PAGE_BYTES: usize = 256 << 10;

/// It has no name, so a job that is killed leaves nothing of it.
pub struct PageFile {
    file: File,
    folder: PathBuf,
    free: Mutex<FreePages>,
}

#[derive(Default)]
struct FreePages {
    returned: Vec<u64>,
    /// No page from here on has been used.
    end: u64,
}

impl FreePages {
    fn take(&mut self) -> u64 {
        self.returned.pop().unwrap_or_else(|| {
            self.end += PAGE_BYTES as u64;
            self.end - PAGE_BYTES as u64
        })
    }
}

impl PageFile {
    pub fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(|error| Error::writing(folder, &error))?;
        Ok(Self { file, folder: folder.to_owned(), free: Mutex::default() })
    }

    fn free(&self) -> MutexGuard<'_, FreePages> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the offsets of the pages that now hold the bytes.
    pub fn write(&self, bytes: &[u8]) -> Result<Vec<u64>> {
        let write = |piece| {
            let page = self.free().take();
            write_at(&self.file, piece, page).map_err(|error| Error::writing(&self.folder, &error))?;
            Ok(page)
        };
        bytes.chunks(PAGE_BYTES).map(write).collect()
    }

    /// Fills `out` from what these pages hold, from its byte `start` on.
    pub fn read(&self, pages: &[u64], mut start: usize, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            let within = start % PAGE_BYTES;
            let (piece, rest) = out.split_at_mut(out.len().min(PAGE_BYTES - within));
            read_at(&self.file, piece, pages[start / PAGE_BYTES] + within as u64).map_err(|error| {
                let folder = self.folder.display();
                Error::environment(format!("{folder}: cannot read its scratch file: {error}; check the disk"))
            })?;
            start += piece.len();
            out = rest;
        }
        Ok(())
    }

    pub fn give_back(&self, pages: &[u64]) {
        self.free().returned.extend(pages.iter().rev());
    }
}
