//! As much of the zip format as `torch.save` uses: a directory of stored entries, with zip64.

use std::collections::HashMap;
use std::ops::Range;

use crate::wire::Reader;
use crate::{Result, ensure, invalid};

pub const ENTRY_MARK: &[u8] = b"PK\x03\x04";
const DIRECTORY_MARK: &[u8] = b"PK\x01\x02";
const END_MARK: &[u8] = b"PK\x05\x06";
const END_BYTES: usize = 22;
const ZIP64_END_MARK: &[u8] = b"PK\x06\x06";
const ZIP64_LOCATOR_MARK: &[u8] = b"PK\x06\x07";
const ZIP64_LOCATOR_BYTES: usize = 20;
const ZIP64_FIELD: usize = 1;
/// A 32-bit field with this value is in the entry's zip64 field instead.
const SEE_ZIP64: usize = u32::MAX as usize;

pub struct Entry {
    is_stored: bool,
    header_at: usize,
    length: usize,
    pub crc: u32,
}

/// A header of fixed size, whose fields are little-endian.
struct ZipHeader<'a>(&'a [u8]);

impl<'a> ZipHeader<'a> {
    fn read(reader: &mut Reader<'a>, mark: &[u8], length: usize) -> Result<Self> {
        let at = reader.position;
        let bytes = reader.take(length)?;
        ensure!(bytes.starts_with(mark), "its zip record at byte {at} is damaged");
        Ok(Self(bytes))
    }

    fn number(&self, bytes: Range<usize>) -> usize {
        let wide = self.0[bytes].iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
        usize::try_from(wide).unwrap_or(usize::MAX)
    }
}

/// The number of entries, and where their directory starts.
fn find_directory(file: &[u8]) -> Result<(usize, usize)> {
    let mut places = (0..=file.len().saturating_sub(END_BYTES)).rev().take(1 << 16);
    let end_at = places
        .find(|&at| file[at..].starts_with(END_MARK))
        .ok_or_else(|| invalid!("the file is cut short: its zip directory is missing"))?;
    let locator_at = end_at.saturating_sub(ZIP64_LOCATOR_BYTES);
    if let Ok(locator) =
        ZipHeader::read(&mut Reader::at(file, locator_at), ZIP64_LOCATOR_MARK, ZIP64_LOCATOR_BYTES)
    {
        let end = ZipHeader::read(&mut Reader::at(file, locator.number(8..16)), ZIP64_END_MARK, 56)?;
        return Ok((end.number(32..40), end.number(48..56)));
    }
    let end = ZipHeader::read(&mut Reader::at(file, end_at), END_MARK, END_BYTES)?;
    Ok((end.number(10..12), end.number(16..20)))
}

fn zip64_field(extras: &[u8]) -> Result<&[u8]> {
    let mut reader = Reader::at(extras, 0);
    loop {
        let header = ZipHeader(reader.take(4)?);
        let field = reader.take(header.number(2..4))?;
        if header.number(0..2) == ZIP64_FIELD {
            return Ok(field);
        }
    }
}

/// Every entry, by name.
pub fn entries(file: &[u8]) -> Result<HashMap<&[u8], Entry>> {
    let (count, start) = find_directory(file)?;
    let mut reader = Reader::at(file, start);
    let mut entries = HashMap::new();
    for _ in 0..count {
        let record = ZipHeader::read(&mut reader, DIRECTORY_MARK, 46)?;
        let name = reader.take(record.number(28..30))?;
        let extras = reader.take(record.number(30..32))?;
        reader.take(record.number(32..34))?;

        let mut wide = Reader::at(zip64_field(extras).unwrap_or_default(), 0);
        let mut widened = |bytes| match record.number(bytes) {
            SEE_ZIP64 => wide.size().map_err(|_| invalid!("its zip directory lacks a 64-bit size")),
            number => Ok(number),
        };
        let length = widened(24..28)?;
        let packed_length = widened(20..24)?;
        let header_at = widened(42..46)?;
        let is_encrypted = record.number(8..10) & 1 == 1;
        let method = record.number(10..12);
        let is_stored = !is_encrypted && method == 0 && length == packed_length;
        entries.insert(name, Entry { is_stored, header_at, length, crc: record.number(16..20) as u32 });
    }
    Ok(entries)
}

impl Entry {
    /// Where its bytes lie in the file.
    pub fn range(&self, file: &[u8]) -> Result<Range<usize>> {
        ensure!(self.is_stored, "it is compressed or encrypted, which torch.save never does");
        let mut reader = Reader::at(file, self.header_at);
        let header = ZipHeader::read(&mut reader, ENTRY_MARK, 30)?;
        reader.take(header.number(26..28) + header.number(28..30))?;
        let start = reader.position;
        ensure!(self.length <= file.len() - start, "it runs past the end of the file");
        Ok(start..start + self.length)
    }
}
