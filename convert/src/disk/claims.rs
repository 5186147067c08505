//! The one rule for every output: never an input or another output, and anything else only with `--force`.

use std::path::{Path, PathBuf};

use denforge_formats::{Result, ensure, file};

use super::folder_of;

/// The paths that one command reads and writes.
#[derive(Clone, Default)]
pub struct Claims {
    inputs: Vec<PathBuf>,
    outputs: Vec<PathBuf>,
    force: bool,
}

/// Holds for two spellings of a path that does not exist yet, too.
fn is_same(a: &Path, b: &Path) -> bool {
    let place = |path: &Path| Some(folder_of(path).canonicalize().ok()?.join(path.file_name()?));
    same_file::is_same_file(a, b).unwrap_or_else(|_| place(a).is_some_and(|a| Some(a) == place(b)))
}

impl Claims {
    pub fn new(force: bool) -> Self {
        Self { force, ..Self::default() }
    }

    pub fn is_forced(&self) -> bool {
        self.force
    }

    pub fn is_input(&self, path: &Path) -> bool {
        self.inputs.iter().any(|input| same_file::is_same_file(input, path).unwrap_or(false))
    }

    pub fn is_output(&self, path: &Path) -> bool {
        self.outputs.iter().any(|output| is_same(output, path))
    }

    /// Inputs may become known after the outputs, as a model's files do when it is opened.
    pub fn read(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        self.inputs.extend(paths.into_iter().map(|path| path.as_ref().to_owned()));
        self.outputs.iter().try_for_each(|output| self.refuse_input(output))
    }

    pub fn write(&mut self, path: &Path) -> Result<()> {
        self.write_over(path)?;
        ensure!(
            self.force || !file::is_present(path),
            "{}: already exists; add --force to replace it",
            path.display()
        );
        Ok(())
    }

    /// For a file that this command may replace without `--force`.
    pub fn write_over(&mut self, path: &Path) -> Result<()> {
        self.add(path)?;
        ensure!(
            !path.exists() || path.is_file(),
            "{}: exists and is not a regular file; choose another output",
            path.display()
        );
        Ok(())
    }

    /// A folder is never replaced, because it may hold anything.
    pub fn write_folder(&mut self, path: &Path) -> Result<()> {
        ensure!(
            self.is_vacant(path),
            "{}: already exists and is no empty folder; remove it or choose another output",
            path.display()
        );
        self.add(path)
    }

    /// Whether an export can go here. It replaces nothing that is hidden, or that a new volume has.
    pub fn is_vacant(&self, folder: &Path) -> bool {
        let is_harmless = |name: &String| {
            name.starts_with('.') || name == "lost+found" || self.is_output(&folder.join(name))
        };
        !file::is_present(folder) || (folder.is_dir() && file::names_in(folder).iter().all(is_harmless))
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let name = path.display();
        let folder = folder_of(path);
        ensure!(folder.is_dir(), "{name}: the folder {} does not exist; create it first", folder.display());
        self.refuse_input(path)?;
        ensure!(!self.is_output(path), "{name}: is named for two outputs of this command; choose another");
        self.outputs.push(path.to_owned());
        Ok(())
    }

    fn refuse_input(&self, path: &Path) -> Result<()> {
        ensure!(
            !self.is_input(path),
            "{}: is an input of this command and is never overwritten; choose another output",
            path.display()
        );
        Ok(())
    }
}
