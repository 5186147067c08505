//! Reads and writes at an offset of a file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

#[cfg(unix)]
pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
pub fn write_at(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = std::os::windows::fs::FileExt::seek_write(file, bytes, offset)?;
        if written == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        bytes = &bytes[written..];
        offset += written as u64;
    }
    Ok(())
}

pub fn crc_at(mut file: &File, offset: u64, length: u64) -> io::Result<u32> {
    const PIECE_BYTES: u64 = 256 << 10;
    let mut hasher = crc32fast::Hasher::new();
    let mut buffer = vec![0; length.min(PIECE_BYTES) as usize];
    file.seek(SeekFrom::Start(offset))?;
    for start in (0..length).step_by(PIECE_BYTES as usize) {
        let piece = &mut buffer[..(length - start).min(PIECE_BYTES) as usize];
        file.read_exact(piece)?;
        hasher.update(piece);
    }
    Ok(hasher.finalize())
}
