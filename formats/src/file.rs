//! Opening input files: mapped bytes, text and JSON.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use bytes::Bytes;
use serde_json::Value;

use crate::{Context, Error, Result, ensure, invalid};

fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "{}: this is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository",
        path.display()
    );
    Ok(())
}

/// Maps a regular file into memory.
pub fn map(path: &Path) -> Result<Bytes> {
    let failed = |error: io::Error| Error::reading(path, &error);
    let status = path.metadata().map_err(failed)?;
    ensure!(status.is_file(), "{}: is not a regular file; name a file on disk", path.display());
    ensure!(status.len() > 0, "{}: the file is empty; download or write it again", path.display());
    let file = File::open(path).map_err(failed)?;
    let bytes = crate::mapping::map(&file, path).map_err(failed)?;
    refuse_lfs_pointer(path, &bytes)?;
    Ok(bytes)
}

/// Reads a file or a pipe to its end.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    const LIMIT: u64 = 1 << 30;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LIMIT + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::reading(path, &error))?;
    ensure!(
        bytes.len() as u64 <= LIMIT,
        "{}: is over 1 GiB, too large for this input; check the path",
        path.display()
    );
    refuse_lfs_pointer(path, &bytes)?;
    Ok(bytes)
}

/// Reads UTF-8, or UTF-16 with a byte-order mark. The mark is dropped and every line ends in LF.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read(path)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{}: is not UTF-8 text; save it as UTF-8", path.display());
    ensure!(
        !text.contains('\0'),
        "{}: has NUL bytes, so it is not plain text; save it as UTF-8 without them",
        path.display()
    );
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() })
}

/// Reads a file that holds one JSON object. Python's `Infinity`, `-Infinity` and `NaN` become strings.
pub fn read_json(path: &Path) -> Result<Value> {
    let parsed = match crate::json::parse(&read_text(path)?) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(invalid!("is not a JSON object")),
        Err(error) => Err(invalid!("is not valid JSON ({error})")),
    };
    parsed.within(path.display()).remedy("fix it or download it again")
}

/// As [`read_json`], with `null` for a file that is not there.
pub fn read_optional_json(path: &Path) -> Result<Value> {
    if is_present(path) { read_json(path) } else { Ok(Value::Null) }
}

/// True for a dangling link too, so that reading it reports the damage.
pub fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// In order. A folder that cannot be read has none.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names: Vec<String> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}
