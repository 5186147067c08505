//! What upstream's header lacks for a file to run alone: metadata, names, every tensor and checksums.

use bytes::Bytes;

use super::{HEADER_BYTES, encoding_at, tier_number};
use crate::entry::Entry;
use crate::integrity::Checksum;
use crate::wire::{Put, Reader};
use crate::{Container, Context, Encoding, Fault, Metadata, Result, Tensor, ensure};

const POINTER_AT: usize = 512;
const MAGIC: &[u8] = b"DENFORGE";
const VERSION: u32 = 1;
const CRC_AT: usize = POINTER_AT + 12;

pub fn is_present(file: &[u8]) -> bool {
    file[POINTER_AT..].starts_with(MAGIC)
}

/// Covers the header, the index and the extension, less the four bytes that hold it.
fn crc(front: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&front[..CRC_AT]);
    hasher.update(&front[CRC_AT + 4..]);
    hasher.finalize()
}

/// Points the header at the extension, which runs from `start` to the end of `front`.
pub fn seal(front: &mut [u8], start: usize) {
    let mut pointer = MAGIC.to_vec();
    pointer.u32(VERSION);
    pointer.u32(0);
    pointer.u64(start as u64);
    pointer.u64((front.len() - start) as u64);
    front[POINTER_AT..][..pointer.len()].copy_from_slice(&pointer);
    let crc = crc(front);
    front[CRC_AT..][..4].copy_from_slice(&crc.to_le_bytes());
}

pub fn write(metadata: &Metadata, entries: &[Entry]) -> Vec<u8> {
    let mut out = Vec::new();
    out.u64(metadata.iter().len() as u64);
    for (key, value) in metadata.iter() {
        let start = out.len();
        out.entry(key, value);
        // A checksum for each key lets a failure name the key.
        out.u32(crc32fast::hash(&out[start..]));
    }
    out.u64(entries.len() as u64);
    for entry in entries {
        out.string(&entry.info.name);
        out.u32(tier_number(entry));
        out.u64(entry.info.shape.len() as u64);
        entry.info.shape.iter().for_each(|&size| out.u64(size as u64));
        for field in [entry.offset, entry.scales_offset, entry.info.scale_count() as u64] {
            out.u64(field);
        }
        out.u32(entry.checksum.data);
        out.u32(entry.checksum.scales);
    }
    out
}

pub fn read(file: &Bytes, data_start: u64, container: &mut Container) -> Result<()> {
    const CHANGED: &str = "changed after the file was written (checksum mismatch)";
    let mut pointer = Reader::at(file, POINTER_AT + MAGIC.len());
    let version = pointer.u32()?;
    let recorded = pointer.u32()?;
    let start = pointer.size()?;
    let length = pointer.size()?;
    ensure!(
        version == VERSION,
        "its extension has version {version}, and this denforge reads {VERSION}; update denforge"
    );
    ensure!(start >= HEADER_BYTES, "its extension starts inside the header");
    let front = Reader::at(file, 0).take(start.saturating_add(length))?;

    let mut reader = Reader::at(front, start);
    for _ in 0..reader.key_count()? {
        let entry_start = reader.position;
        let key = reader.entry(&mut container.metadata)?;
        if crc32fast::hash(&front[entry_start..reader.position]) != reader.u32()? {
            container.header_faults.push(Fault::new(key, CHANGED));
        }
    }
    if container.header_faults.is_empty() && crc(front) != recorded {
        container.header_faults.push(Fault::new("header or index", CHANGED));
    }
    let mut room = file.len();
    for _ in 0..reader.tensor_count()? {
        let name = reader.name()?;
        let tensor = read_tensor(&mut reader, file, data_start, &mut room).within(&name)?;
        container.checksums.insert(name.clone(), Checksum { data: reader.u32()?, scales: reader.u32()? });
        container.insert(name, Ok(tensor))?;
    }
    Ok(())
}

fn read_tensor(reader: &mut Reader, file: &Bytes, data_start: u64, room: &mut usize) -> Result<Tensor> {
    let tier = reader.u32()?;
    let shape = (0..reader.count(8, 4, "dimensions")?).map(|_| reader.size()).collect::<Result<_>>()?;
    let offset = data_start.saturating_add(reader.u64()?);
    let scales_offset = data_start.saturating_add(reader.u64()?);
    let tensor = Tensor::within_file(encoding_at(tier, file, offset)?, shape, file, offset)?;
    match reader.size()? {
        0 => Ok(tensor),
        count => {
            // Tensors may share their data until overlaps are refused, and must not add up to more than the file.
            *room = room.saturating_sub(tensor.data().len());
            ensure!(*room > 0 && count <= tensor.rows(), "it overlaps another, or has too many scales");
            tensor.with_scales(Tensor::within_file(Encoding::F32, vec![count], file, scales_offset)?.to_f32())
        }
    }
}
