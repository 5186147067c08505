//! Writes the differential between two files.

use std::path::Path;

use denforge_formats::differential::{self, Changes};
use denforge_formats::{Container, ContainerKind, Context, Error, Result, Writer, bail, ensure, file};
use denforge_runtime::Progress;

use crate::disk::{Claims, folder_of};
use crate::output::{Destination, Format, Rewrite};
use crate::work::Dependencies;

/// A differential that is to be written.
pub struct Update<'a> {
    old: &'a Container,
    new: &'a Container,
    destination: Destination,
    /// Keys that it holds although the parent has them too.
    held_keys: &'a [String],
}

impl<'a> Update<'a> {
    /// Refuses what would fail later.
    pub fn new(
        old: &'a Container,
        new: &'a Container,
        output: &Path,
        mut claims: Claims,
        progress: &dyn Progress,
    ) -> Result<Self> {
        ensure!(
            matches!(ContainerKind::for_output(output), Ok(ContainerKind::Den)),
            "{}: a differential is a .den; end the name in .den",
            output.display()
        );
        claims.read(old.files.iter().chain(&new.files))?;
        let destination = Destination::claim(output, Format::Den, claims, false)?.sparing_stopped_jobs();
        ensure!(
            old.files[0].file_name() != output.file_name(),
            "{}: would have its parent's name, and must lie beside it; choose another",
            output.display()
        );
        progress.begin("checking the weights", 0);
        for file in [old, new] {
            if let Some(fault) = file.check().first() {
                bail!("{}: {fault}; get an intact copy", file.files[0].display());
            }
        }
        Ok(Self { old, new, destination, held_keys: &[] })
    }

    /// Gives the size of the file.
    pub fn write(&self, changes: &Changes, progress: &dyn Progress) -> Result<u64> {
        let parent = &self.old.files[0];
        let output = &self.destination.path;
        let name = parent.file_name().unwrap_or_default();
        let contents =
            changes.differential(&name.to_string_lossy(), self.held_keys).within(output.display())?;
        let writer = Writer::new(ContainerKind::Den, contents.metadata.clone(), contents.tensors())?;
        let bytes = writer.bytes();
        let dependencies =
            Dependencies::new("diff").with_status_of(&[&self.old.files[..], &self.new.files].concat());
        let rewrite = Rewrite { writer, source: &contents, dependencies, destination: &self.destination };
        rewrite.run(progress, |written| {
            let whole = differential::resolve(&Container::open_unresolved(written.path())?, self.old)?;
            if let Some(fault) = whole.check().first() {
                let output = output.display();
                return Err(Error::environment(format!(
                    "{output}: reads back wrong ({fault}); check the disk"
                )));
            }
            written.keep(true, progress)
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

/// Writes anew each differential beside `parent` that would not open once that has become `edited`.
pub fn keep_children_opening(
    parent: &Container,
    edited: &Container,
    changed_keys: &[String],
    progress: &dyn Progress,
) -> Result<()> {
    let beside = &parent.files[0];
    for name in file::names_in(folder_of(beside)) {
        let path = beside.with_file_name(name);
        let is_den = matches!(ContainerKind::for_output(&path), Ok(ContainerKind::Den));
        let child = is_den.then(|| Container::open_unresolved(&path).ok()).flatten();
        let Some(child) = child.filter(differential::is_differential) else { continue };
        if !differential::is_parent(parent, &child) || differential::is_parent(edited, &child) {
            continue;
        }
        let new = differential::resolve(&child, parent).within(path.display())?;
        let destination = Destination::in_place_of(&child.files);
        let update = Update { old: parent, new: &new, destination, held_keys: changed_keys };
        update.write(&Changes::between(parent, &new, |_| ()), progress)?;
        progress.warn(&format!(
            "{} depended on the keys that change, so it is replaced by one that holds them and opens as before",
            path.display()
        ));
    }
    Ok(())
}
