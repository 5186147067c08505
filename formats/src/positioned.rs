//! Reads and writes at an offset of a file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

pub use denforge_platform::files::write_at;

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
