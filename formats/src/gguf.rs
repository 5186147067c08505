//! GGUF version 3.

use bytes::Bytes;

use crate::entry::Entry;
use crate::integrity::Checksum;
use crate::tensor::{matrix_count, scale_name};
use crate::wire::{Put, Reader};
use crate::{
    Container, ContainerKind, Context, Encoding, Metadata, Result, Tensor, Value, ValueType, ensure, invalid,
};

pub const MAGIC: &[u8] = b"GGUF";
const VERSION: u32 = 3;
/// One string for each tensor: data CRC, scale CRC, type and name. Other tools copy unknown keys
/// when they requantize, so a line counts only while the type still matches.
const CHECKSUMS_KEY: &str = "denforge.checksums";
/// ggml keeps names in 64 bytes, with a terminator.
const MAX_NAME_BYTES: usize = 63;

pub fn alignment(metadata: &Metadata) -> Result<u64> {
    let alignment = metadata.get::<u32>("general.alignment")?.unwrap_or(32);
    ensure!(
        alignment.is_power_of_two() && alignment <= 1 << 21,
        "general.alignment is {alignment}, not a small power of two"
    );
    Ok(alignment.into())
}

/// Reads up to the list of tensors, and gives their number.
fn read_keys<'a>(file: &'a [u8], metadata: &mut Metadata) -> Result<(Reader<'a>, usize)> {
    ensure!(file.starts_with(MAGIC), "is not a GGUF");
    let mut reader = Reader::at(file, MAGIC.len());
    let version = reader.u32()?;
    // Version 3 only added big-endian files, whose version reads as 0x03000000 here.
    ensure!(
        matches!(version, 2 | VERSION),
        "GGUF version {version} is not supported, only little-endian 2 and 3"
    );
    let tensor_count = reader.tensor_count()?;
    let key_count = reader.key_count()?;
    for _ in 0..key_count {
        reader.entry(metadata)?;
    }
    Ok((reader, tensor_count))
}

pub fn read_metadata(file: &[u8]) -> Result<Metadata> {
    let mut metadata = Metadata::default();
    read_keys(file, &mut metadata).map(|_| metadata)
}

/// The file as it is listed. It is [completed](complete) once it has been joined to its shards, if any.
pub fn read(file: &Bytes) -> Result<Container> {
    let mut container = Container::empty(ContainerKind::Gguf, file);
    let (mut reader, tensor_count) = read_keys(file, &mut container.metadata)?;
    let mut listed = Vec::new();
    for _ in 0..tensor_count {
        let name = reader.name()?;
        listed.push((read_tensor_info(&mut reader).within(&name)?, name));
    }
    let data_start = (reader.position as u64).next_multiple_of(alignment(&container.metadata)?);
    for ((shape, encoding, offset), name) in listed {
        container
            .insert(name, Tensor::within_file(encoding, shape, file, data_start.saturating_add(offset)))?;
    }
    Ok(container)
}

pub fn complete(container: &mut Container) -> Result<()> {
    attach_scales(container)?;
    take_checksums(container)?;
    // Other tools copy the key when they rewrite a file, and may have changed a tensor that kept its type.
    if !container.is_sealed() {
        container.checksums.clear();
    }
    Ok(())
}

fn read_tensor_info(reader: &mut Reader) -> Result<(Vec<usize>, Encoding, u64)> {
    let rank = reader.u32()?;
    ensure!(rank <= 4, "it has {rank} dimensions, not 1 to 4");
    let mut shape = (0..rank).map(|_| reader.size()).collect::<Result<Vec<_>>>()?;
    shape.reverse();
    let id = reader.u32()?;
    let encoding = Encoding::from_ggml_id(id).ok_or_else(|| invalid!("its type {id} is unknown"))?;
    Ok((shape, encoding, reader.u64()?))
}

/// Moves each `X.scale` into `X.weight`.
fn attach_scales(container: &mut Container) -> Result<()> {
    let mut attached = std::collections::HashSet::new();
    for index in 0..container.tensors.len() {
        let Some((name, weight)) = container.tensors.get_index(index) else { break };
        let Some(scale) = container.tensors.get(&scale_name(name)) else { continue };
        let fits = scale.encoding() == Encoding::F32 && scale.shape() == [matrix_count(weight.shape())];
        if name.ends_with(".weight") && fits {
            attached.insert(scale_name(name));
            container.tensors[index] = weight.clone().with_scales(scale.to_f32())?;
        }
    }
    container.tensors.retain(|name, _| !attached.contains(name));
    Ok(())
}

pub fn take_checksums(container: &mut Container) -> Result<()> {
    for line in container.metadata.get::<Vec<&str>>(CHECKSUMS_KEY)?.unwrap_or_default() {
        let damaged = || invalid!("{CHECKSUMS_KEY} has the damaged line {line:?}");
        let [data, scales, encoding, name] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
            return Err(damaged());
        };
        let parse = |hex| u32::from_str_radix(hex, 16).map_err(|_| damaged());
        if container.tensors.get(name).is_some_and(|tensor| tensor.encoding().name() == encoding) {
            let checksum = Checksum { data: parse(data)?, scales: parse(scales)? };
            container.checksums.insert(name.to_owned(), checksum);
        }
    }
    container.metadata.remove(CHECKSUMS_KEY);
    Ok(())
}

/// A GGUF with no tensors, and the checksums of another file's.
pub fn keys_alone(metadata: &Metadata, checksummed: &[Entry]) -> Result<Vec<u8>> {
    header(metadata, checksummed, &[])
}

/// As GGUF counts them, with each scale a tensor of its own.
pub fn tensor_count(entries: &[Entry]) -> usize {
    entries.len() + entries.iter().filter(|entry| entry.info.scaled).count()
}

/// Everything before the data, padded to the alignment.
pub fn header(metadata: &Metadata, checksummed: &[Entry], entries: &[Entry]) -> Result<Vec<u8>> {
    let mut out = MAGIC.to_vec();
    out.u32(VERSION);
    out.u64(tensor_count(entries) as u64);
    out.u64(metadata.iter().len() as u64 + u64::from(!checksummed.is_empty()));
    metadata.iter().for_each(|(key, value)| out.entry(key, value));
    let lines = checksummed.iter().map(|Entry { info, checksum, .. }| {
        format!("{:08x} {:08x} {} {}", checksum.data, checksum.scales, info.encoding, info.name)
    });
    if !checksummed.is_empty() {
        out.entry(CHECKSUMS_KEY, &Value::array(ValueType::String, lines));
    }

    let mut describe = |name: &str, shape: &[usize], encoding: Encoding, offset: u64| -> Result<()> {
        ensure!(name.len() <= MAX_NAME_BYTES, "the name {name} is too long for GGUF; write a .den");
        out.string(name);
        out.u32(shape.len() as u32);
        shape.iter().rev().for_each(|&size| out.u64(size as u64));
        out.u32(encoding.ggml_id());
        out.u64(offset);
        Ok(())
    };
    for Entry { info, offset, scales_offset, .. } in entries {
        describe(&info.name, &info.shape, info.encoding, *offset)?;
        if info.scaled {
            describe(&scale_name(&info.name), &[info.scale_count()], Encoding::F32, *scales_offset)?;
        }
    }
    out.resize(out.len().next_multiple_of(alignment(metadata)? as usize), 0);
    Ok(out)
}
