//! The `.den` container: upstream's header and index, and an extension in bytes that upstream ignores.
//! `docs/formats.md` gives the layout.

pub mod bare;
mod extension;
pub mod index;
pub mod slots;
mod tile;

use bytes::Bytes;

use crate::entry::Entry;
use crate::wire::{Put, Reader};
use crate::{Container, ContainerKind, Encoding, Metadata, Result, ensure, invalid};

pub const MAGIC: &[u8] = b"\0DEN";
pub const TENSOR_ALIGNMENT: u64 = 64;
const VERSION: u32 = 0x0005_0000;
const HEADER_BYTES: usize = 4096;
const ARCH_QWEN35: u32 = 1;
const ARCH_QWEN35_MOE: u32 = 2;
const ARCH_CUSTOM: u32 = 255;
const TENSOR_COUNT_AT: usize = 104;

/// Upstream's hyperparameters: offset, and GGUF key after the architecture's name.
const COUNT_FIELDS: [(usize, &str); 17] = [
    (16, "block_count"),
    (20, "attention.head_count"),
    (24, "attention.head_count_kv"),
    (28, "embedding_length"),
    (32, "feed_forward_length"),
    (36, "vocab_size"),
    (40, "context_length"),
    (44, "rope.dimension_count"),
    (48, "expert_count"),
    (52, "expert_used_count"),
    (64, "ssm.state_size"),
    (68, "ssm.conv_kernel"),
    (72, "ssm.inner_size"),
    (76, "ssm.group_count"),
    (80, "ssm.time_step_rank"),
    (84, "full_attention_interval"),
    (88, "nextn_predict_layers"),
];
const FLOAT_FIELDS: [(usize, &str); 2] = [(56, "rope.freq_base"), (60, "attention.layer_norm_rms_epsilon")];

/// Upstream's tiers, numbered from 1.
const TIERS: [Encoding; 5] = [Encoding::NVFP4, Encoding::Bf16, Encoding::F32, Encoding::F16, Encoding::Q8_0];

/// Other ggml types have this plus their number as their tier, and only the extension lists them.
const FIRST_GGML_TIER: u32 = 256;

fn tier_number(entry: &Entry) -> u32 {
    let encoding = entry.info.encoding;
    let index = TIERS.iter().position(|&tier| tier == encoding.canonical());
    index.map_or_else(|| FIRST_GGML_TIER.saturating_add(encoding.ggml_id()), |index| index as u32 + 1)
}

/// The encoding of a tensor with this tier number whose data starts at `offset`.
fn encoding_at(tier: u32, file: &[u8], offset: u64) -> Result<Encoding> {
    match TIERS.get((tier as usize).wrapping_sub(1)) {
        Some(Encoding::Nvfp4(_)) => tile::layout_at(file, offset).map(Encoding::Nvfp4),
        Some(&encoding) => Ok(encoding),
        None => tier
            .checked_sub(FIRST_GGML_TIER)
            .and_then(Encoding::from_ggml_id)
            .ok_or_else(|| invalid!("its type {tier} is unknown")),
    }
}

pub fn read(file: &Bytes) -> Result<Container> {
    let version = Reader::at(file, MAGIC.len()).u32()?;
    ensure!(version == VERSION, ".den version {version:#x} is not supported, only {VERSION:#x}");
    Reader::at(file, 0).take(HEADER_BYTES)?;
    let mut fields = Reader::at(file, TENSOR_COUNT_AT);
    let tensor_count = fields.u32()?;
    let index_offset = fields.u32()?;
    let data_start = fields.u64()?;
    ensure!(index_offset as usize == HEADER_BYTES, "its index is at {index_offset}, not at {HEADER_BYTES}");

    let mut container = Container::empty(ContainerKind::Den, file);
    if extension::is_present(file) {
        extension::read(file, data_start, &mut container)?;
    } else {
        container.is_bare = true;
        index::read(file, tensor_count as usize, data_start, &mut container)?;
        bare::derive_metadata(file, &mut container)?;
    }
    Ok(container)
}

/// Everything before the data: header, index, the extension unless it is to be `bare`, and padding.
pub fn header(metadata: &Metadata, entries: &[Entry], data_length: u64, bare: bool) -> Result<Vec<u8>> {
    let architecture = metadata.get::<&str>("general.architecture")?.unwrap_or_default();
    // Some architectures give a list where the header has room for one number; the extension keeps it.
    let count = |key| metadata.get::<u32>(&format!("{architecture}.{key}")).ok().flatten().unwrap_or(0);
    let float = |key| metadata.get::<f32>(&format!("{architecture}.{key}")).ok().flatten().unwrap_or(0.0);

    let index = index::write(entries, count("block_count"));
    let extension = if bare { Vec::new() } else { extension::write(metadata, entries) };
    let extension_start = HEADER_BYTES + index.len();
    let data_start = (extension_start + extension.len()).next_multiple_of(HEADER_BYTES);

    let mut out = MAGIC.to_vec();
    out.u32(VERSION);
    out.u32(match bare {
        false => ARCH_CUSTOM,
        true if count("expert_count") > 0 => ARCH_QWEN35_MOE,
        true => ARCH_QWEN35,
    });
    out.resize(TENSOR_COUNT_AT, 0);
    COUNT_FIELDS.iter().for_each(|&(at, key)| out[at..at + 4].copy_from_slice(&count(key).to_le_bytes()));
    FLOAT_FIELDS.iter().for_each(|&(at, key)| out[at..at + 4].copy_from_slice(&float(key).to_le_bytes()));
    out.u32((index.len() / index::ENTRY_BYTES) as u32);
    out.u32(HEADER_BYTES as u32);
    out.u64(data_start as u64);
    out.u64(data_length);
    out.resize(HEADER_BYTES, 0);
    out.extend(index);
    out.extend(&extension);
    if !bare {
        extension::seal(&mut out, extension_start);
    }
    out.resize(data_start, 0);
    Ok(out)
}
