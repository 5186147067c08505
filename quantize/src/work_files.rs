//! A job's folder on disk: what would not fit in memory, and what the next run needs if this one is stopped.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use denforge_formats::{Encoding, Error, Result, Tensor, file, invalid};
use denforge_kernels::Backend;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

/// Each file ends in a number of the caller's, and then in the CRC-32 of all before it.
const TRAILER_BYTES: usize = 8;

#[derive(Clone)]
pub struct WorkFiles(PathBuf);

impl WorkFiles {
    pub fn new(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    /// The file is replaced whole and never changed, so a mapping of an older one stays valid.
    fn store(&self, name: &str, bytes: &[u8], number: u32) -> Result<()> {
        let draft = self.0.join("draft");
        let mut crc = crc32fast::Hasher::new();
        crc.update(bytes);
        crc.update(&number.to_le_bytes());
        let trailer = [number, crc.finalize()].map(u32::to_le_bytes);
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(bytes)?;
            file.write_all(trailer.as_flattened())?;
            // Renaming over a file makes some file systems write it out at once.
            self.discard(name);
            fs::rename(&draft, self.0.join(name))
        };
        write().map_err(|error| Error::writing(&self.0, &error))
    }

    fn map(&self, name: &str) -> Result<(Bytes, usize)> {
        let bytes = file::map(&self.0.join(name))?;
        let &[a, b, c, d, ..] =
            bytes.last_chunk::<TRAILER_BYTES>().ok_or_else(|| invalid!("{name} is cut short"))?;
        Ok((bytes.slice(..bytes.len() - TRAILER_BYTES), u32::from_le_bytes([a, b, c, d]) as usize))
    }

    /// Whether an earlier run left this file whole.
    pub(crate) fn is_intact(&self, name: &str) -> bool {
        let matches = |bytes: Bytes| {
            bytes.split_last_chunk().is_some_and(|(rest, crc)| crc32fast::hash(rest).to_le_bytes() == *crc)
        };
        file::map(&self.0.join(name)).is_ok_and(matches)
    }

    pub(crate) fn discard(&self, name: &str) {
        let _ = fs::remove_file(self.0.join(name));
    }

    pub fn remember(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.store(name, &serde_json::to_vec(value).map_err(|error| invalid!("{name}: {error}"))?, 0)
    }

    /// `None` if it is absent or damaged.
    pub fn recall<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&self.map(name).ok().filter(|_| self.is_intact(name))?.0).ok()
    }

    pub(crate) fn put_rows<B: Backend>(&self, name: &str, backend: &B, rows: &B::Buf) -> Result<()> {
        self.store(name, bytemuck::cast_slice(&backend.download(rows)?), backend.shape(rows).1 as u32)
    }

    pub(crate) fn rows<B: Backend>(&self, name: &str, backend: &B) -> Result<B::Buf> {
        let (bytes, width) = self.map(name)?;
        backend.upload(bytemuck::try_cast_slice(&bytes).map_err(|_| invalid!("{name} is cut short"))?, width)
    }

    pub(crate) fn spool(&self) -> Result<Spool> {
        let file = NamedTempFile::new_in(&self.0).map_err(|error| Error::writing(&self.0, &error))?;
        Ok(Spool { file, folder: self.0.clone(), length: 0, pieces: Vec::new() })
    }
}

/// Moves tensors from memory to one file, since a process may have only so many mappings.
pub(crate) struct Spool {
    file: NamedTempFile,
    folder: PathBuf,
    length: usize,
    pieces: Vec<Piece>,
}

struct Piece {
    encoding: Encoding,
    shape: Vec<usize>,
    scales: Vec<f32>,
    bytes: Range<usize>,
}

impl Spool {
    pub fn push(&mut self, tensor: &Tensor) -> Result<()> {
        self.append(tensor.encoding(), tensor.shape().to_vec(), tensor.scales().to_vec(), tensor.data())
    }

    pub fn push_rows<B: Backend>(&mut self, backend: &B, rows: &B::Buf, width: usize) -> Result<()> {
        let values = backend.download(rows)?;
        let shape = vec![values.len() / width, width];
        self.append(Encoding::F32, shape, Vec::new(), bytemuck::cast_slice(&values))
    }

    fn append(&mut self, encoding: Encoding, shape: Vec<usize>, scales: Vec<f32>, data: &[u8]) -> Result<()> {
        self.file.as_file().write_all(data).map_err(|error| Error::writing(&self.folder, &error))?;
        self.pieces.push(Piece { encoding, shape, scales, bytes: self.length..self.length + data.len() });
        self.length += data.len();
        Ok(())
    }

    /// The same tensors, mapped from a file that lasts as long as they do.
    pub fn finish(self) -> Result<Vec<Tensor>> {
        let mapped = file::map(self.file.path())?;
        let tensor = |Piece { encoding, shape, scales, bytes }| {
            Tensor::new(encoding, shape, mapped.slice(bytes))?.with_scales(scales)
        };
        self.pieces.into_iter().map(tensor).collect()
    }
}
