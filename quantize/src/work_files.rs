//! A job's folder on disk: what would not fit in memory, and what the next run needs if this one is stopped.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use denforge_formats::{Encoding, Error, Result, Tensor, file, invalid};
use denforge_kernels::rounding::runs;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

#[derive(Clone)]
pub struct WorkFiles(PathBuf);

impl WorkFiles {
    pub fn new(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }

    pub(crate) fn create(&self, name: &str) -> Result<Draft<'_>> {
        let path = self.0.join(format!("draft-{name}"));
        let file = File::create(&path).map_err(|error| Error::writing(&self.0, &error))?;
        Ok(Draft { files: self, name: name.to_owned(), path, file, crc: crc32fast::Hasher::new() })
    }

    pub(crate) fn open(&self, name: &str) -> Option<Saved> {
        let file = File::open(self.0.join(name)).ok()?;
        let bytes = usize::try_from(file.metadata().ok()?.len()).ok()?.checked_sub(size_of::<u32>())?;
        Some(Saved { file, bytes, crc: crc32fast::Hasher::new() })
    }

    /// Whether a finished draft is there, and matches its checksum.
    pub(crate) fn is_intact(&self, name: &str) -> bool {
        let Some(mut saved) = self.open(name) else { return false };
        let mut piece = vec![0; saved.bytes.min(1 << 20)];
        let mut pieces = runs(0..saved.bytes, 1 << 20);
        pieces.all(|run| saved.read(&mut piece[..run.len()]).is_some()) && saved.was_intact()
    }

    /// A finished draft, with its checksum at the end.
    pub(crate) fn map(&self, name: &str) -> Result<Bytes> {
        file::map(&self.0.join(name))
    }

    pub(crate) fn discard(&self, name: &str) {
        let _ = fs::remove_file(self.0.join(name));
    }

    pub fn remember(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let mut draft = self.create(name)?;
        draft.write(&serde_json::to_vec(value).map_err(|error| invalid!("{name}: {error}"))?)?;
        draft.finish()
    }

    /// `None` if it is absent or damaged.
    pub fn recall<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let mut saved = self.open(name)?;
        let mut bytes = vec![0; saved.bytes];
        saved.read(&mut bytes)?;
        serde_json::from_slice(&bytes).ok().filter(|_| saved.was_intact())
    }

    pub(crate) fn spool(&self) -> Result<Spool> {
        let file = NamedTempFile::new_in(&self.0).map_err(|error| Error::writing(&self.0, &error))?;
        Ok(Spool { file, folder: self.0.clone(), length: 0, pieces: Vec::new() })
    }
}

/// A file that gets its name once it is whole. It then ends in the CRC-32 of all before.
pub(crate) struct Draft<'a> {
    files: &'a WorkFiles,
    name: String,
    path: PathBuf,
    file: File,
    crc: crc32fast::Hasher,
}

impl Draft<'_> {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.crc.update(bytes);
        self.file.write_all(bytes).map_err(|error| Error::writing(&self.files.0, &error))
    }

    pub fn finish(mut self) -> Result<()> {
        self.write(&self.crc.clone().finalize().to_le_bytes())?;
        let Self { files, name, path, file, .. } = self;
        drop(file);
        // Renaming over a file makes some file systems write it out at once.
        files.discard(&name);
        fs::rename(path, files.0.join(name)).map_err(|error| Error::writing(&files.0, &error))
    }
}

/// A finished [`Draft`], to be read from its start to its end.
pub(crate) struct Saved {
    file: File,
    /// Without the checksum.
    pub bytes: usize,
    crc: crc32fast::Hasher,
}

impl Saved {
    pub fn read(&mut self, bytes: &mut [u8]) -> Option<()> {
        self.file.read_exact(bytes).ok().map(|()| self.crc.update(bytes))
    }

    /// Whether the checksum follows what was read, and matches it.
    pub fn was_intact(mut self) -> bool {
        let mut crc = [0; size_of::<u32>()];
        self.file.read_exact(&mut crc).is_ok() && crc == self.crc.finalize().to_le_bytes()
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
        let data = tensor.data();
        self.file.as_file().write_all(data).map_err(|error| Error::writing(&self.folder, &error))?;
        self.pieces.push(Piece {
            encoding: tensor.encoding(),
            shape: tensor.shape().to_vec(),
            scales: tensor.scales().to_vec(),
            bytes: self.length..self.length + data.len(),
        });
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
