//! What a job writes: a GGUF, a `.den`, one with its companion or an exported folder, hidden until it has been judged.

use std::fs::File;
use std::path::{Path, PathBuf};

use denforge_formats::{CompatWriter, ContainerKind, Error, Result, Tensor, Writer, companion_path, invalid};
use denforge_runtime::Model;

use crate::export::Export;
use crate::output::{PendingFile, PendingFolder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Container(ContainerKind),
    /// What Den's own loader reads: a `.den` with no extension, and a GGUF of keys beside it.
    DenCompat,
    CompressedTensors,
}

/// A planned output.
pub(crate) enum Layout {
    Container(Writer),
    DenCompat(CompatWriter),
    Export(Export),
}

impl Layout {
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Container(writer) => writer.bytes(),
            Self::DenCompat(writer) => writer.bytes(),
            Self::Export(export) => export.bytes,
        }
    }

    pub fn begin<'a>(self, model: &'a Model, path: &'a Path) -> Result<Target<'a>> {
        let open = match self {
            Self::Container(writer) => Open::File(PendingFile::beside(path, writer.bytes())?, writer),
            Self::DenCompat(writer) => {
                let folder = PendingFolder::beside(path, writer.bytes())?;
                let pair = Pair { den: folder.path().join("model.den"), _folder: folder };
                Open::Pair(
                    File::create(&pair.den).map_err(|error| Error::writing(path, &error))?,
                    pair,
                    writer,
                )
            }
            Self::Export(export) => {
                let folder = PendingFolder::beside(path, export.bytes)?;
                Open::Folder(export.begin(model, folder.path(), path)?, folder, export)
            }
        };
        Ok(Target { model, path, open })
    }
}

/// A `.den` and its companion, in a hidden folder where they find each other.
pub(crate) struct Pair {
    den: PathBuf,
    _folder: PendingFolder,
}

enum Open {
    File(PendingFile, Writer),
    Pair(File, Pair, CompatWriter),
    Folder(File, PendingFolder, Export),
}

pub(crate) struct Target<'a> {
    model: &'a Model,
    /// What errors call it.
    path: &'a Path,
    open: Open,
}

/// An output that is whole but still hidden.
pub(crate) enum Written {
    File(PendingFile),
    Pair(Pair),
    Folder(PendingFolder),
}

impl Target<'_> {
    pub fn put(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let written = match &mut self.open {
            Open::File(pending, writer) => writer.put(pending.file(), self.path, name, tensor),
            Open::Pair(file, _, writer) => writer.put(file, self.path, name, tensor),
            Open::Folder(file, _, export) => export.put(
                file,
                self.path,
                self.model.spec(name).ok_or_else(|| invalid!("{name} is not in the plan"))?,
                tensor,
            ),
        };
        // A damaged weight is best reported in the source's own names.
        written.or_else(|error| self.model.check_values().and(Err(error)))
    }

    pub fn finish(self) -> Result<Written> {
        match self.open {
            Open::File(pending, writer) => {
                writer.finish(pending.file(), self.path).map(|()| Written::File(pending))
            }
            Open::Pair(file, pair, writer) => {
                std::fs::write(companion_path(&pair.den), writer.finish(&file, self.path)?)
                    .map_err(|error| Error::writing(&companion_path(self.path), &error))?;
                Ok(Written::Pair(pair))
            }
            Open::Folder(_, folder, _) => Ok(Written::Folder(folder)),
        }
    }
}

impl Written {
    pub fn path(&self) -> &Path {
        match self {
            Self::File(pending) => pending.path(),
            Self::Pair(pair) => &pair.den,
            Self::Folder(pending) => pending.path(),
        }
    }

    pub fn keep_as(self, target: &Path) -> Result<()> {
        match self {
            Self::File(pending) => pending.keep_as(target),
            Self::Pair(pair) => {
                let rename = |from: &Path, to: &Path| {
                    std::fs::rename(from, to).map_err(|error| Error::writing(to, &error))
                };
                rename(&companion_path(&pair.den), &companion_path(target))?;
                rename(&pair.den, target)
            }
            Self::Folder(pending) => pending.keep_as(target),
        }
    }
}
