//! Writes an output of any kind. It stays in the work folder until it has been judged.

mod credits;
mod destination;
pub mod export;
mod layout;
mod rejection;
mod written;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use denforge_formats::{
    Checksum, ContainerKind, Digest, Error, Place, Result, Source, Tensor, TensorInfo, Writer, ensure,
};
use denforge_quantize::Output;
use denforge_runtime::Progress;

use crate::disk::write_whole_with;
use crate::disk::{Claims, folder_of, reserve};
use crate::work::{Dependencies, Receipt, Receipts, WorkFolder};
pub use credits::Credits;
use denforge_formats::Metadata;
pub use destination::Destination;
pub use layout::Layout;
pub use written::Written;

const PENDING: &str = "output.partial";

/// What a job writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A GGUF file, or its shards.
    Gguf,
    /// A `.den` file that denforge runs.
    Den,
    /// What Den's own loader reads: a `.den` with no extension, and a GGUF of keys beside it.
    DenCompat,
    /// A checkpoint's folder, for transformers and vLLM.
    CompressedTensors,
}

impl From<ContainerKind> for Format {
    fn from(kind: ContainerKind) -> Self {
        if kind == ContainerKind::Den { Self::Den } else { Self::Gguf }
    }
}

impl Format {
    pub(crate) fn check_can_split(self) -> Result<()> {
        ensure!(
            matches!(self, Self::Gguf | Self::CompressedTensors),
            "--split-size cuts a GGUF or an export; leave it out, or write a .gguf"
        );
        Ok(())
    }
}

fn create(path: &Path, bytes: u64, shown: &Path) -> Result<File> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file = file.map_err(|error| Error::writing(shown, &error))?;
    reserve(&file, bytes, shown).map(|()| file)
}

/// An output whose tensors are arriving.
pub struct Pending<'a> {
    layout: Box<dyn Layout>,
    paths: Vec<PathBuf>,
    files: Vec<File>,
    receipts: Receipts<'a>,
    work: &'a WorkFolder<'a>,
    destination: &'a Destination,
}

impl<'a> Pending<'a> {
    /// Takes up whatever tensors an earlier run with the same `dependencies` has left whole.
    pub fn begin(
        layout: Box<dyn Layout>,
        tensors: &[TensorInfo],
        dependencies: &Dependencies,
        work: &'a WorkFolder,
        destination: &'a Destination,
    ) -> Result<Self> {
        destination.check(&*layout)?;
        work.take_up_tensors(dependencies)?;
        let mut places = Digest::default();
        places.debug(layout.file_bytes().len());
        tensors.iter().for_each(|info| places.debug(layout.place(&info.name)));
        let receipts = Receipts::open(work, &places.hex())?;

        let paths = layout.prepare(&work.path(PENDING), &destination.path)?;
        let sized = paths.iter().zip(layout.file_bytes());
        let files =
            sized.map(|(path, bytes)| create(path, bytes, &destination.path)).collect::<Result<_>>()?;
        let mut pending = Self { layout, paths, files, receipts, work, destination };
        pending.recall()?;
        Ok(pending)
    }

    fn recall(&mut self) -> Result<()> {
        let checksum = |receipt: &Receipt| Checksum { data: receipt.data_crc, scales: receipt.scales_crc };
        for receipt in Receipts::read(folder_of(&self.work.path(PENDING))) {
            self.layout.recall(&self.files, &receipt.name, checksum(&receipt));
        }
        for folder in self.receipts.other_layouts() {
            for receipt in Receipts::read(&folder) {
                if !self.has(&receipt.name) {
                    let place = Place { file: 0, data: receipt.data_offset, scales: receipt.scales_offset };
                    let older = folder.join(&receipt.file);
                    self.layout.carry_over(&self.files, &older, &receipt.name, place, checksum(&receipt));
                    self.note_if_whole(&receipt.name)?;
                }
            }
            fs::remove_dir_all(&folder).map_err(|error| Error::writing(&folder, &error))?;
        }
        Ok(())
    }

    fn note_if_whole(&mut self, name: &str) -> Result<()> {
        let Some(checksum) = self.layout.checksum(name) else { return Ok(()) };
        let place = self.layout.place(name).unwrap_or_default();
        self.receipts.add(&Receipt {
            name: name.to_owned(),
            data_crc: checksum.data,
            scales_crc: checksum.scales,
            file: self.paths[place.file].file_name().unwrap_or_default().to_string_lossy().into_owned(),
            data_offset: place.data,
            scales_offset: place.scales,
        })
    }

    /// Stores these tensors as `source` has them.
    pub fn copy(
        &mut self,
        tensors: &[TensorInfo],
        source: &dyn Source,
        progress: &dyn Progress,
    ) -> Result<()> {
        for info in tensors {
            if !self.has(&info.name) {
                self.put(&info.name, &source.tensor(&info.name)?)?;
            }
            progress.step(info.elements() as u64)?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Written<'a>> {
        let written = Written::new(&*self.layout, &self.work.path(PENDING), self.destination, self.work);
        self.layout.finish(&self.files, &self.destination.path).map(|()| written)
    }
}

impl Output for Pending<'_> {
    fn put(&mut self, name: &str, rows: &Tensor) -> Result<()> {
        self.layout.put(&self.files, &self.destination.path, name, rows)?;
        self.note_if_whole(name)
    }

    fn has(&self, name: &str) -> bool {
        self.layout.checksum(name).is_some()
    }
}

/// A container whose tensors all come from `source` as they are.
pub struct Rewrite<'a> {
    pub writer: Writer,
    pub source: &'a dyn Source,
    pub dependencies: Dependencies,
    pub destination: &'a Destination,
}

impl Rewrite<'_> {
    /// `finish` judges the files and keeps them.
    pub fn run<T>(self, progress: &dyn Progress, finish: impl FnOnce(Written) -> Result<T>) -> Result<T> {
        let Self { writer, source, dependencies, destination } = self;
        let copy = |tensors: &[TensorInfo], pending: &mut Pending| pending.copy(tensors, source, progress);
        write_container(writer, dependencies, destination, progress, copy, finish)
    }
}

/// `fill` stores the tensors, and `finish` judges the files and keeps them.
pub fn write_container<T>(
    writer: Writer,
    dependencies: Dependencies,
    destination: &Destination,
    progress: &dyn Progress,
    fill: impl FnOnce(&[TensorInfo], &mut Pending) -> Result<()>,
    finish: impl FnOnce(Written) -> Result<T>,
) -> Result<T> {
    let (kind, _, tensors) = writer.contents();
    let dependencies = dependencies.with("the types", (kind, &tensors));
    WorkFolder::check_space(&destination.path, writer.bytes())?;
    WorkFolder::run(&destination.path, progress, |work| {
        let mut pending = Pending::begin(Box::new(writer), &tensors, &dependencies, work, destination)?;
        progress.begin("writing", tensors.iter().map(|info| info.elements() as u64).sum());
        fill(&tensors, &mut pending)?;
        finish(pending.finish()?)
    })
}

/// Writes a large file that is no model, from start to end. It appears only once it is whole.
pub fn write_large(
    target: &Path,
    claims: Claims,
    bytes: u64,
    progress: &dyn Progress,
    write: impl FnOnce(&File) -> Result<()>,
) -> Result<()> {
    // Like a `.den`, it is one file.
    let destination = Destination::claim(target, Format::Den, claims, false)?.sparing_stopped_jobs();
    WorkFolder::check_space(target, bytes)?;
    WorkFolder::run(target, progress, |work| {
        work.take_up_tensors(&Dependencies::new("logits"))?;
        let path = work.path(PENDING);
        let file = File::create(&path).map_err(|error| Error::writing(target, &error))?;
        reserve(&file, bytes, target)?;
        write(&file)?;
        Written::single(path, &destination, work).keep(true, progress).map(drop)
    })
}

/// Writes a small GGUF that is no model. It appears only once it is whole.
pub fn write_tensors(target: &Path, metadata: Metadata, tensors: &[(impl AsRef<str>, Tensor)]) -> Result<()> {
    let infos = tensors.iter().map(|(name, tensor)| tensor.info(name.as_ref()));
    let mut writer = Writer::new(ContainerKind::Gguf, metadata, infos)?;
    write_whole_with(target, |file| {
        let files = std::slice::from_ref(file);
        tensors.iter().try_for_each(|(name, tensor)| writer.put(files, target, name.as_ref(), tensor))?;
        writer.finish(files, target)
    })
}
