//! Output goes to a hidden file beside its target, and is renamed only when it is whole.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use denforge_formats::{Error, Result, ensure, file};
use fs4::fs_std::FileExt;
use tempfile::{NamedTempFile, TempDir};

/// Every file that was started. Those that were finished no longer exist under these names.
fn started() -> MutexGuard<'static, Vec<PathBuf>> {
    static STARTED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    STARTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Deletes unfinished files and exits, for a signal handler, which runs no destructors.
pub fn abandon_pending_files(exit_code: i32) -> ! {
    // Held to the end, so that no other thread starts a file in between.
    let started = started();
    started
        .iter()
        .for_each(|path| drop(std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path))));
    std::process::exit(exit_code)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Refuses a target that cannot be written, or that would replace something it should not.
pub fn check_destination(target: &Path, inputs: &[&Path], force: bool) -> Result<()> {
    let (name, folder) = (target.display(), folder_of(target));
    ensure!(folder.is_dir(), "{name}: the folder {} does not exist; create it first", folder.display());
    let is_input = inputs.iter().any(|input| same_file::is_same_file(input, target).unwrap_or(false));
    ensure!(!is_input, "{name}: is an input of this command and is never overwritten; choose another output");
    ensure!(
        !target.exists() || target.is_file(),
        "{name}: exists and is not a regular file; choose another output"
    );
    ensure!(force || !file::is_present(target), "{name}: already exists; add --force to replace it");
    Ok(())
}

/// A folder is never replaced, because it may hold anything.
pub(crate) fn check_folder_destination(target: &Path) -> Result<()> {
    let is_empty = target.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(
        is_empty || !file::is_present(target),
        "{}: already exists; remove it or choose another output",
        target.display()
    );
    if is_empty { Ok(()) } else { check_destination(target, &[], false) }
}

fn check_space(target: &Path, bytes: u64) -> Result<()> {
    match fs4::available_space(folder_of(target)) {
        Ok(free) if free < bytes => Err(Error::environment(format!(
            "{}: needs {bytes} bytes and the disk has {free} free; make room or choose another folder",
            target.display()
        ))),
        _ => Ok(()),
    }
}

/// Writes a small file, which appears only once it is whole.
pub fn write_whole(target: &Path, bytes: &[u8]) -> Result<()> {
    let pending = PendingFile::beside(target, bytes.len() as u64)?;
    pending.file().write_all(bytes).map_err(|error| Error::writing(target, &error))?;
    pending.keep_as(target)
}

/// A folder among the system's temporary ones, which an interrupt removes too.
pub fn scratch_folder() -> Result<PendingFolder> {
    PendingFolder::beside(&std::env::temp_dir().join("denforge"), 0)
}

/// Deleted with its contents when dropped, unless it was kept.
pub struct PendingFolder(TempDir);

impl PendingFolder {
    pub fn beside(target: &Path, bytes: u64) -> Result<Self> {
        check_space(target, bytes)?;
        let mut started = started();
        let folder =
            tempfile::Builder::new().prefix(".denforge-").suffix(".partial").tempdir_in(folder_of(target));
        let folder = folder.map_err(|error| Error::writing(target, &error.kind().into()))?;
        started.push(folder.path().to_owned());
        Ok(Self(folder))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn keep_as(self, target: &Path) -> Result<()> {
        std::fs::rename(self.0.path(), target)
            .map(|()| drop(self.0.keep()))
            .map_err(|error| Error::writing(target, &error))
    }
}

/// Deleted when dropped, unless it was kept.
pub struct PendingFile(NamedTempFile);

impl PendingFile {
    /// Reserves `bytes` at once, so that a full disk shows before the work and not after.
    pub fn beside(target: &Path, bytes: u64) -> Result<Self> {
        check_space(target, bytes)?;
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let mut started = started();
        let file = builder.prefix(".denforge-").suffix(".partial").tempfile_in(folder_of(target));
        let file = file.map_err(|error| Error::writing(target, &error.kind().into()))?;
        started.push(file.path().to_owned());
        // Not every file system can reserve; the writes then report a full disk themselves.
        let _ = file.as_file().allocate(bytes);
        Ok(Self(file))
    }

    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn keep_as(self, target: &Path) -> Result<()> {
        self.0.persist(target).map(drop).map_err(|failure| Error::writing(target, &failure.error))
    }
}
