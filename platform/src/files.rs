//! Reading, writing, linking and replacing files.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

pub use system::{change_time, disk_of, make_sparse, read_at, write_at};

/// A symbolic link, or else a hard one, which Windows allows anyone to make. A relative `original` starts
/// from the link's folder.
pub fn link(original: &Path, link: &Path) -> io::Result<()> {
    // Windows follows a link only if its separators are backslashes.
    let original: PathBuf = original.components().collect();
    // Wine reports success and makes none.
    let symbolic = system::symlink(&original, link).and_then(|()| link.symlink_metadata().map(drop));
    symbolic.or_else(|_| fs::hard_link(link.with_file_name("").join(&original), link))
}

/// Renames, in place of any file at `to`, even one that is mapped. The older file may be left beside `from`.
pub fn replace(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        // Windows lets a mapped file be renamed, but not deleted.
        Err(error) if cfg!(windows) && error.kind() == io::ErrorKind::PermissionDenied && to.is_file() => {
            replace_in_two_steps(from, to)
        }
        outcome => outcome,
    }
}

fn replace_in_two_steps(from: &Path, to: &Path) -> io::Result<()> {
    let mut aside = from.as_os_str().to_owned();
    aside.push(format!(".replaced-{}", std::process::id()));
    fs::rename(to, &aside)?;
    if let Err(error) = fs::rename(from, to) {
        fs::rename(&aside, to)?;
        return Err(error);
    }
    let _ = fs::remove_file(&aside);
    Ok(())
}

/// A file with the permissions of any new one, for a draft that will be renamed.
pub fn draft_in(folder: &Path, prefix: &str, suffix: &str) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    builder.prefix(prefix).suffix(suffix).tempfile_in(folder)
}

#[cfg(unix)]
mod system {
    pub use std::os::unix::fs::symlink;
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::{Debug, File, Path, io};

    pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        file.read_exact_at(bytes, offset)
    }

    pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        file.write_all_at(bytes, offset)
    }

    /// Equal for paths on one disk.
    pub fn disk_of(path: &Path) -> Option<impl PartialEq + use<>> {
        Some(path.metadata().ok()?.dev())
    }

    /// Tools that put the time of modification back leave this one changed.
    pub fn change_time(path: &Path) -> Option<impl Debug + use<>> {
        let status = path.metadata().ok()?;
        Some((status.ctime(), status.ctime_nsec()))
    }

    /// Lets what is never written take no room, as it does here by default.
    pub fn make_sparse(_: &File) {}
}

#[cfg(windows)]
mod system {
    use std::os::windows::fs::FileExt;
    pub use std::os::windows::fs::symlink_file as symlink;
    use std::os::windows::io::AsRawHandle;
    use std::ptr::{null, null_mut};

    use windows_sys::Win32::Storage::FileSystem::{
        FILE_BASIC_INFO, FileBasicInfo, GetFileInformationByHandleEx,
    };
    use windows_sys::Win32::System::IO::DeviceIoControl;
    use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;

    use super::{Debug, File, Path, io};

    pub fn read_at(file: &File, mut bytes: &mut [u8], mut offset: u64) -> io::Result<()> {
        while !bytes.is_empty() {
            let read = file.seek_read(bytes, offset)?;
            if read == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            bytes = &mut bytes[read..];
            offset += read as u64;
        }
        Ok(())
    }

    pub fn write_at(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
        while !bytes.is_empty() {
            let written = file.seek_write(bytes, offset)?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            bytes = &bytes[written..];
            offset += written as u64;
        }
        Ok(())
    }

    pub fn disk_of(path: &Path) -> Option<impl PartialEq + use<>> {
        path.canonicalize().ok()?.ancestors().last().map(Path::to_owned)
    }

    pub fn change_time(path: &Path) -> Option<impl Debug + use<>> {
        let file = File::open(path).ok()?;
        let mut status = FILE_BASIC_INFO::default();
        let size = size_of::<FILE_BASIC_INFO>() as u32;
        // SAFETY: the handle is open, and `status` is the structure of this class, with its size.
        let found = unsafe {
            GetFileInformationByHandleEx(file.as_raw_handle(), FileBasicInfo, (&raw mut status).cast(), size)
        };
        (found != 0).then_some(status.ChangeTime)
    }

    pub fn make_sparse(file: &File) {
        let handle = file.as_raw_handle();
        let mut returned = 0;
        // SAFETY: the handle is open, and this request takes no buffers.
        unsafe {
            DeviceIoControl(handle, FSCTL_SET_SPARSE, null(), 0, null_mut(), 0, &mut returned, null_mut())
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapped_file_is_replaced_and_stays_readable() {
        for replace in [replace, replace_in_two_steps] {
            let folder = tempfile::tempdir().unwrap();
            let [new, old] = ["new", "old"].map(|name| folder.path().join(name));
            fs::write(&new, "second").unwrap();
            fs::write(&old, "first").unwrap();
            // SAFETY: nothing writes to the file.
            let mapping = unsafe { memmap2::Mmap::map(&File::open(&old).unwrap()) }.unwrap();
            replace(&new, &old).unwrap();
            assert_eq!(fs::read(&old).unwrap(), b"second");
            assert_eq!(&*mapping, b"first");
        }
    }

    #[test]
    fn a_replacement_that_fails_leaves_the_older_file() {
        let folder = tempfile::tempdir().unwrap();
        let old = folder.path().join("old");
        fs::write(&old, "first").unwrap();
        replace_in_two_steps(&folder.path().join("absent"), &old).unwrap_err();
        assert_eq!(fs::read(&old).unwrap(), b"first");
    }

    #[test]
    fn writes_land_at_their_offsets_in_any_order() {
        let draft = draft_in(&std::env::temp_dir(), "draft", "").unwrap();
        write_at(draft.as_file(), b"cd", 3).unwrap();
        write_at(draft.as_file(), b"ab", 0).unwrap();
        assert_eq!(fs::read(draft.path()).unwrap(), b"ab\0cd");
    }
}
