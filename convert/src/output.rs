//! Output goes to a hidden file beside its target, and is renamed only when it is whole.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use denforge_formats::{Error, Result, ensure, file};
use fs4::fs_std::FileExt;
use tempfile::TempDir;

/// Every folder that was started, and whether it holds work that the next run can go on from.
/// Those that were finished no longer exist under these names.
pub(crate) fn started() -> MutexGuard<'static, BTreeMap<PathBuf, bool>> {
    static STARTED: Mutex<BTreeMap<PathBuf, bool>> = Mutex::new(BTreeMap::new());
    STARTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Deletes what is of no use to the next run, tells of the rest, and exits. For a signal handler, which runs
/// no destructors.
pub fn abandon_pending_files(exit_code: i32, tell: impl Fn(&str)) -> ! {
    // Held to the end, so that no other thread starts a file in between.
    let started = started();
    for (path, &is_kept) in started.iter() {
        if is_kept {
            tell(&kept_note(path));
        } else {
            // Other threads may still add files, until the folder is gone.
            (0..8).any(|_| std::fs::remove_dir_all(path).is_ok());
        }
    }
    std::process::exit(exit_code)
}

pub(crate) fn kept_note(folder: &Path) -> String {
    format!("the same command goes on from the work kept in {}", folder.display())
}

pub(crate) fn folder_of(path: &Path) -> &Path {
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

pub(crate) fn check_space(target: &Path, bytes: u64) -> Result<()> {
    match fs4::available_space(folder_of(target)) {
        Ok(free) if free < bytes => Err(Error::environment(format!(
            "{}: needs {bytes} bytes and the disk has {free} free; make room or choose another folder",
            target.display()
        ))),
        _ => Ok(()),
    }
}

/// Takes the room at once, so that a full disk shows before the work and not after.
pub(crate) fn reserve(file: &File, bytes: u64, target: &Path) -> Result<()> {
    match file.allocate(bytes) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
            ) =>
        {
            Err(Error::writing(target, &error))
        }
        // Not every file system can reserve; the writes then report a full disk themselves.
        _ => Ok(()),
    }
}

pub(crate) fn rename(from: &Path, to: &Path) -> Result<()> {
    std::fs::rename(from, to).map_err(|error| Error::writing(to, &error))
}

/// Writes a small file, which appears only once it is whole.
pub fn write_whole(target: &Path, bytes: &[u8]) -> Result<()> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    // An interrupt waits for it, and so never leaves it behind.
    let _started = started();
    let file = builder.prefix(".denforge-").suffix(".partial").tempfile_in(folder_of(target));
    let mut file = file.map_err(|error| Error::writing(target, &error.kind().into()))?;
    file.as_file_mut().write_all(bytes).map_err(|error| Error::writing(target, &error))?;
    file.persist(target).map(drop).map_err(|failure| Error::writing(target, &failure.error))
}

/// A folder among the system's temporary ones, or else in `fallback`. An interrupt removes it too.
pub fn scratch_folder(fallback: &Path) -> Result<TempDir> {
    let mut started = started();
    let make =
        |parent: &Path| tempfile::Builder::new().prefix(".denforge-").suffix(".partial").tempdir_in(parent);
    let folder = make(&std::env::temp_dir())
        .or_else(|_| std::fs::create_dir_all(fallback).and_then(|()| make(fallback)))
        .map_err(|error| Error::writing(&std::env::temp_dir(), &error.kind().into()))?;
    started.insert(folder.path().to_owned(), false);
    Ok(folder)
}
