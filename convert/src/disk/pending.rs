//! Output goes to a hidden file beside its target, and is renamed only when it is whole.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use denforge_formats::{Error, Result, file};
use tempfile::TempDir;

use super::folder_of;

/// Every folder that was started, and whether it holds work that the next run can go on from.
/// Those that were finished no longer exist under these names.
pub fn started() -> MutexGuard<'static, BTreeMap<PathBuf, bool>> {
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

pub fn kept_note(folder: &Path) -> String {
    format!("the same command goes on from the work kept in {}", folder.display())
}

/// The target's own name might leave no room for the rest.
fn draft_prefix(target: &Path) -> String {
    format!(".denforge-{:08x}-", crc32fast::hash(target.file_name().unwrap_or_default().as_encoded_bytes()))
}

/// Removes what [`write_whole`] left of this file when it was killed. No other job may be writing it.
pub fn remove_drafts_of(target: &Path) {
    let folder = folder_of(target);
    for name in file::names_in(folder).iter().filter(|name| name.starts_with(&draft_prefix(target))) {
        let _ = std::fs::remove_file(folder.join(name));
    }
}

/// Writes a small file, which appears only once it is whole.
pub fn write_whole(target: &Path, bytes: &[u8]) -> Result<()> {
    write_whole_with(target, |mut file| file.write_all(bytes).map_err(|error| Error::writing(target, &error)))
}

pub fn write_whole_with(target: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    // An interrupt waits for it, and so never leaves it behind.
    let _started = started();
    let file = denforge_platform::files::draft_in(folder_of(target), &draft_prefix(target), ".partial");
    let file = file.map_err(|error| Error::writing(target, &error.kind().into()))?;
    write(file.as_file())?;
    if file::is_present(target) {
        // A power cut must leave the old file or the new one.
        file.as_file().sync_all().map_err(|error| Error::writing(target, &error))?;
    }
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
