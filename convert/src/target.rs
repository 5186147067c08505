//! What a job writes: a GGUF or its shards, a `.den`, one with its companion, or an exported folder. It stays
//! in the workspace until it has been judged.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use denforge_formats::safetensors::SINGLE_FILE;
use denforge_formats::{
    Checksum, CompatWriter, ContainerKind, Error, Result, Source, Tensor, TensorInfo, Writer, companion_path,
    shards,
};
use denforge_quantize::Output;
use denforge_runtime::Progress;

use crate::export::Export;
use crate::output::{check_destination, rename, reserve};
use crate::workspace::Workspace;

pub(crate) const PENDING: &str = "output.partial";
/// A line for each finished tensor.
const RECEIPTS: &str = "receipts";
/// Set while files are moved into place, when some of them may be there already.
const MOVING: &str = "moving";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Container(ContainerKind),
    /// What Den's own loader reads: a `.den` with no extension, and a GGUF of keys beside it.
    DenCompat,
    CompressedTensors,
}

pub(crate) fn rejected_path(output: &Path) -> PathBuf {
    // Going through the components drops a trailing slash.
    let mut name = output.components().collect::<PathBuf>().into_os_string();
    name.push(".rejected");
    name.into()
}

pub(crate) fn was_moving(output: &Path) -> bool {
    Workspace::shelf_for(output).recall(MOVING) == Some(true)
}

/// A planned output.
pub(crate) enum Layout {
    Container(Writer),
    DenCompat(CompatWriter),
    Export(Export),
}

impl Layout {
    fn file_bytes(&self) -> Vec<u64> {
        match self {
            Self::Container(writer) => writer.file_bytes(),
            Self::DenCompat(writer) => writer.file_bytes(),
            Self::Export(export) => vec![export.bytes],
        }
    }

    pub fn bytes(&self) -> u64 {
        self.file_bytes().iter().sum()
    }

    /// What stands on disk for an output of this name. The first is the one to open.
    pub fn paths(&self, output: &Path) -> Vec<PathBuf> {
        match self {
            Self::Container(writer) => shards::paths(output, writer.file_bytes().len()),
            Self::DenCompat(_) => vec![output.to_owned(), companion_path(output)],
            Self::Export(_) => vec![output.to_owned()],
        }
    }

    fn rejected_paths(&self, output: &Path) -> Vec<PathBuf> {
        match self {
            Self::DenCompat(_) => self.paths(&rejected_path(output)),
            _ => self.paths(output).iter().map(|path| rejected_path(path)).collect(),
        }
    }

    /// Shards have names of their own, which only the layout knows.
    pub fn check_shards(&self, output: &Path, inputs: &[&Path], force: bool) -> Result<()> {
        if !matches!(self, Self::Container(_)) {
            return Ok(());
        }
        let force = force || was_moving(output);
        self.paths(output).iter().try_for_each(|path| check_destination(path, inputs, force))?;
        self.rejected_paths(output).iter().try_for_each(|path| check_destination(path, inputs, true))
    }

    /// Takes up whatever tensors an earlier run has left whole.
    pub fn begin<'a>(mut self, workspace: &'a Workspace, output: &'a Path) -> Result<Target<'a>> {
        let failed = |error| Error::writing(output, &error);
        let mut paths = self.paths(&workspace.path(PENDING));
        if let Self::Export(export) = &self {
            export.write_small_files(&paths[0], output)?;
            paths[0].push(SINGLE_FILE);
        }
        let open = |(path, bytes): (&PathBuf, u64)| {
            let file = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)
                .map_err(failed)?;
            reserve(&file, bytes, output).map(|()| file)
        };
        let files: Vec<File> = paths.iter().zip(self.file_bytes()).map(open).collect::<Result<_>>()?;
        let journal = fs::read(workspace.path(RECEIPTS)).unwrap_or_default();
        for line in journal.split(|&byte| byte == b'\n') {
            let Ok((name, data, scales)) = serde_json::from_slice::<(String, _, _)>(line) else { continue };
            match &mut self {
                Self::Container(writer) => writer.recall(&files, &name, Checksum { data, scales }),
                Self::DenCompat(writer) => writer.recall(&files, &name, Checksum { data, scales }),
                Self::Export(export) => export.recall(&files[0], &name, Checksum { data, scales }),
            }
        }
        let receipts =
            File::options().append(true).create(true).open(workspace.path(RECEIPTS)).map_err(failed)?;
        Ok(Target { layout: self, files, receipts, workspace, output })
    }

    fn receipt(&self, name: &str) -> Option<Checksum> {
        match self {
            Self::Container(writer) => writer.receipt(name),
            Self::DenCompat(writer) => writer.receipt(name),
            Self::Export(export) => export.receipt(name),
        }
    }
}

pub(crate) struct Target<'a> {
    layout: Layout,
    files: Vec<File>,
    receipts: File,
    workspace: &'a Workspace,
    /// What errors call it.
    output: &'a Path,
}

impl Output for Target<'_> {
    fn put(&mut self, name: &str, rows: &Tensor) -> Result<()> {
        match &mut self.layout {
            Layout::Container(writer) => writer.put(&self.files, self.output, name, rows),
            Layout::DenCompat(writer) => writer.put(&self.files, self.output, name, rows),
            Layout::Export(export) => export.put(&self.files[0], self.output, name, rows),
        }?;
        let Some(Checksum { data, scales }) = self.layout.receipt(name) else { return Ok(()) };
        // It starts a line of its own even if the one before was cut off.
        let line = format!("\n{}", serde_json::json!([name, data, scales]));
        self.receipts.write_all(line.as_bytes()).map_err(|error| Error::writing(self.output, &error))?;
        self.workspace.keep()
    }

    fn has(&self, name: &str) -> bool {
        self.layout.receipt(name).is_some()
    }
}

impl<'a> Target<'a> {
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
            progress.advance(info.elements() as u64);
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Written<'a>> {
        let Self { layout, files, workspace, output, .. } = self;
        let written = Written {
            pending: layout.paths(&workspace.path(PENDING)),
            destinations: [layout.rejected_paths(output), layout.paths(output)],
            workspace,
        };
        match layout {
            Layout::Container(writer) => writer.finish(&files, output),
            Layout::DenCompat(writer) => writer.finish(&files, output),
            Layout::Export(export) => export.finish(&files[0], output),
        }
        .map(|()| written)
    }
}

/// An output that is whole but still hidden.
pub(crate) struct Written<'a> {
    pub pending: Vec<PathBuf>,
    /// If it fails, and if it passes.
    destinations: [Vec<PathBuf>; 2],
    workspace: &'a Workspace,
}

impl Written<'_> {
    pub fn path(&self) -> &Path {
        &self.pending[0]
    }

    /// Gives the path to open.
    pub fn keep(self, passed: bool) -> Result<PathBuf> {
        let destinations = &self.destinations[usize::from(passed)];
        if self.pending.len() > 1 {
            // Or else an older first file would open with some of the new ones.
            let _ = fs::remove_file(&destinations[0]);
        }
        self.replace(destinations)
    }

    /// Moves each file to its place, the first last.
    pub fn replace(&self, destinations: &[PathBuf]) -> Result<PathBuf> {
        self.workspace.shelf.remember(MOVING, &true)?;
        // An interrupt waits until all are there.
        let mut started = crate::output::started();
        self.pending.iter().zip(destinations).rev().try_for_each(|(from, to)| rename(from, to))?;
        self.workspace.disown(&mut started);
        Ok(destinations[0].clone())
    }
}

/// Writes a container whose tensors all come from `source` as they are. `finish` judges and places it.
pub(crate) fn rewrite<T>(
    (writer, source): (Writer, &dyn Source),
    (output, inputs, force): (&Path, &[&Path], bool),
    mut job: denforge_formats::Digest,
    progress: &dyn Progress,
    finish: impl FnOnce(Written) -> Result<T>,
) -> Result<T> {
    let (_, metadata, tensors) = writer.contents();
    job.metadata(metadata);
    job.debug((&tensors, writer.file_bytes()));
    Workspace::check_space(output, writer.bytes())?;
    Workspace::run(output, job, progress, |workspace| {
        let layout = Layout::Container(writer);
        layout.check_shards(output, inputs, force)?;
        let mut target = layout.begin(workspace, output)?;
        progress.begin("writing", tensors.iter().map(|info| info.elements() as u64).sum());
        target.copy(&tensors, source, progress)?;
        finish(target.finish()?)
    })
}
