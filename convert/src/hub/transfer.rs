//! Downloads one file, going on from where an earlier try or an earlier run broke off.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use denforge_formats::{Error, Result};
use denforge_runtime::Progress;

use super::client::{Client, Failure, retrying};
use crate::output::{check_space, rename};

/// A commit's file never changes, so its start is all that has to be kept.
pub fn incomplete_path(target: &Path) -> PathBuf {
    let mut name = std::ffi::OsString::from(".");
    name.push(target.file_name().unwrap_or_default());
    name.push(".incomplete");
    target.with_file_name(name)
}

pub fn make_folder_for(target: &Path) -> Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target)).map_err(|error| Error::writing(target, &error))
}

pub fn download(client: &Client, address: &str, target: &Path, progress: &dyn Progress) -> Result<()> {
    if target.exists() {
        return Ok(());
    }
    make_folder_for(target)?;
    let (incomplete, failed) = (incomplete_path(target), |error| Error::writing(target, &error));
    let file = File::options().append(true).create(true).open(&incomplete).map_err(failed)?;
    // The parts of one job may share a cache.
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        progress.begin(&format!("waiting for another download of {}", target.display()), 0);
        file.lock().map_err(failed)?;
    }
    let length = || file.metadata().map_or(0, |status| status.len());
    let outcome = if target.exists() {
        Ok(())
    } else {
        retrying(progress, length, || append(client, address, (&file, target), progress))
            .and_then(|()| rename(&incomplete, target))
    };
    if length() == 0 {
        let _ = fs::remove_file(&incomplete);
    }
    outcome
}

fn append(
    client: &Client,
    address: &str,
    (mut file, target): (&File, &Path),
    progress: &dyn Progress,
) -> Result<(), Failure> {
    let failed = |error| Error::writing(target, &error);
    let had = file.metadata().map_err(failed)?.len();
    let (start, size, mut body) = client.rest_of(address, had)?;
    file.set_len(start).map_err(failed)?;
    let left = size.unwrap_or(0).saturating_sub(start);
    check_space(target, left)?;
    progress.begin(&format!("downloading {}", target.file_name().unwrap_or_default().display()), left);
    let (mut buffer, mut length) = (vec![0; 1 << 20], start);
    loop {
        match body.read(&mut buffer).map_err(Failure::broke_off)? {
            0 if size.is_none_or(|size| size == length) => return Ok(()),
            0 => return Err(Failure::broke_off(format!("after {length} bytes"))),
            count => {
                file.write_all(&buffer[..count]).map_err(failed)?;
                length += count as u64;
                progress.advance(count as u64);
            }
        }
    }
}
