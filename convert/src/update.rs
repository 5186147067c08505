//! Writes the differential between two files.

use std::path::{Path, PathBuf};

use denforge_formats::differential::{self, Changes};
use denforge_formats::{Container, ContainerKind, Context, Error, Result, Writer, bail, ensure};
use denforge_runtime::Progress;

use crate::check_destination;
use crate::target::rewrite;
use crate::workspace::fingerprint;

/// A differential that is to be written.
pub struct Update<'a> {
    files: [&'a Container; 2],
    output: &'a Path,
    force: bool,
}

impl<'a> Update<'a> {
    /// Refuses what would fail later. `files` are the old one and the new.
    pub fn new(
        files: [&'a Container; 2],
        output: &'a Path,
        force: bool,
        progress: &dyn Progress,
    ) -> Result<Self> {
        ensure!(
            matches!(ContainerKind::for_output(output), Ok(ContainerKind::Den)),
            "{}: a differential is a .den; end the name in .den",
            output.display()
        );
        let update = Self { files, output, force };
        check_destination(output, &update.inputs(), force)?;
        ensure!(
            files[0].files[0].file_name() != output.file_name(),
            "{}: would have its parent's name, and must lie beside it; choose another",
            output.display()
        );
        progress.begin("checking the weights", 0);
        for file in files {
            if let Some(fault) = file.check().first() {
                bail!("{}: {fault}; get an intact copy", file.files[0].display());
            }
        }
        Ok(update)
    }

    fn inputs(&self) -> Vec<&Path> {
        self.files.iter().flat_map(|file| &file.files).map(PathBuf::as_path).collect()
    }

    /// Gives the size of the file.
    pub fn write(&self, changes: &Changes, progress: &dyn Progress) -> Result<u64> {
        let (parent, output) = (&self.files[0].files[0], self.output);
        let name = parent.file_name().unwrap_or_default();
        let contents = changes.differential(&name.to_string_lossy()).within(output.display())?;
        let writer = Writer::new(ContainerKind::Den, contents.metadata.clone(), contents.tensors())?;
        let (bytes, job) = (writer.bytes(), fingerprint(self.files.iter().flat_map(|file| &file.files)));
        rewrite((writer, &contents), (output, &self.inputs(), self.force), job, progress, |written| {
            let whole = differential::resolve(&Container::open_unresolved(written.path())?, self.files[0])?;
            if let Some(fault) = whole.check().first() {
                return Err(Error::environment(format!(
                    "{}: reads back wrong ({fault}); check the disk",
                    output.display()
                )));
            }
            written.keep(true)
        })?;
        if !same_file::is_same_file(parent, output.with_file_name(name)).unwrap_or(false) {
            progress.warn(&format!(
                "{} opens only with {} in the same folder",
                output.display(),
                name.display()
            ));
        }
        Ok(bytes)
    }
}
