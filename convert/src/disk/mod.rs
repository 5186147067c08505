//! Putting files on disk safely: which paths may be written, room for them, and what an interrupt leaves.

mod claims;
mod pending;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use denforge_formats::{Error, Result, file};
use fs4::fs_std::FileExt;

pub use claims::Claims;
pub use pending::{
    abandon_pending_files, kept_note, remove_drafts_of, scratch_folder, started, write_whole,
    write_whole_with,
};

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn check_space(target: &Path, bytes: u64) -> Result<()> {
    // A folder may be a volume of its own.
    match fs4::available_space(if target.is_dir() { target } else { folder_of(target) }) {
        Ok(free) if free < bytes => Err(Error::environment(format!(
            "{}: needs {bytes} bytes and the disk has {free} free; make room or choose another folder",
            target.display()
        ))),
        _ => Ok(()),
    }
}

/// Takes the room at once, so that a full disk shows before the work and not after.
pub fn reserve(file: &File, bytes: u64, target: &Path) -> Result<()> {
    use ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    match file.allocate(bytes) {
        Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) => {
            Err(Error::writing(target, &error))
        }
        // Not every file system can reserve; the writes then report a full disk themselves.
        _ => Ok(()),
    }
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    denforge_platform::files::replace(from, to).map_err(|error| Error::writing(to, &error))
}

/// Moves what one folder holds into another. config.json comes last, and only then is it a model.
pub fn move_contents(from: &Path, to: &Path) -> Result<()> {
    let mut names = file::names_in(from);
    names.sort_by_key(|name| name == "config.json");
    for name in names {
        let [from, to] = [from, to].map(|folder| folder.join(&name));
        if to.is_dir() { move_contents(&from, &to) } else { rename(&from, &to) }?;
    }
    Ok(())
}

/// Waits until a file, or a folder with all that it holds, is on the disk.
pub fn flush(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        return File::options().write(true).open(path)?.sync_all();
    }
    path.read_dir()?.try_for_each(|entry| flush(&entry?.path()))?;
    flush_names(path);
    Ok(())
}

/// Makes a folder's renames last. Not every system can.
pub fn flush_names(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
