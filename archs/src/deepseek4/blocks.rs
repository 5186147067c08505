//! What differs from one DeepSeek V4 block to the next.

use denforge_formats::{Context, Result, ValueType, bail};

use super::Version;
use crate::config::{Config, wrong_length};
use crate::params::{DRAFT_LAYERS, LAYERS, Params};
use crate::tensors::Checkpoint;

/// Layers at this ratio overlap their groups and have an indexer.
pub const SPARSE_RATIO: usize = 4;
pub const HEAVY_RATIO: usize = 128;
const LAYER_KINDS: [(&str, usize); 3] = [
    ("sliding_attention", 0),
    ("compressed_sparse_attention", SPARSE_RATIO),
    ("heavily_compressed_attention", HEAVY_RATIO),
];

const RATIOS_KEY: &str = "attention.compress_ratios";
const ROUTED_LIMITS_KEY: &str = "swiglu_clamp_exp";
const SHARED_LIMITS_KEY: &str = "swiglu_clamp_shexp";

pub struct Block {
    /// Tokens to a compressed entry, or zero for a window alone.
    pub ratio: usize,
    /// SwiGLU's clamps; they may be infinite.
    pub routed_limit: f32,
    pub shared_limit: f32,
}

/// The layers, and then the draft block if there is one.
pub fn read(params: &mut Params, version: Version) -> Result<Vec<Block>> {
    let mut layers = params.read_layers(LAYERS)?;
    let mut blocks = match params.checkpoint() {
        Some(checkpoint) => from_checkpoint(params.config, checkpoint, layers)?,
        None => from_keys(params, layers)?,
    };
    // ds4's files declare a draft block that they neither hold nor count.
    let before_drafts = layers.saturating_sub(params.keys.size(DRAFT_LAYERS.key)?.unwrap_or(0));
    if before_drafts < layers && params.has_draft(before_drafts, "") {
        layers = params.set(LAYERS, before_drafts);
        blocks.truncate(if blocks[layers].ratio == 0 { layers + 1 } else { layers });
    }
    if !version.has_drafts {
        blocks.truncate(layers);
    }
    let [sparse, other] = version.ratios;
    if let Some(block) = blocks.iter().find(|block| ![0, sparse, other].contains(&block.ratio)) {
        bail!(
            "the compression ratio {} is not implemented; use a model with 0, {sparse} and {other}",
            block.ratio
        );
    }
    params.outline.layers = layers;
    params.outline.drafts = blocks.len() - layers;
    Ok(blocks)
}

fn from_checkpoint(config: Config, checkpoint: &Checkpoint, layers: usize) -> Result<Vec<Block>> {
    config.only("compress_rate_csa", [SPARSE_RATIO])?;
    config.only("compress_rate_hca", [HEAVY_RATIO])?;
    for (kind, ratio) in LAYER_KINDS {
        config.section_or_empty("compress_rates")?.only(kind, [ratio]).within("compress_rates")?;
    }
    let mut ratios = ratios(config, layers)?;
    // Later releases have another kind of drafter under the same prefix.
    if checkpoint.has("mtp.0.e_proj.weight") && !checkpoint.has("mtp.0.attn.compressor.ape") {
        ratios.push(0);
    }
    let limit = config.positive("swiglu_limit")?.unwrap_or(10.0);
    Ok(ratios.into_iter().map(|ratio| Block { ratio, routed_limit: limit, shared_limit: limit }).collect())
}

fn ratios(config: Config, layers: usize) -> Result<Vec<usize>> {
    if let Some(ratios) = config.per_layer("layer_types", layers, &LAYER_KINDS)? {
        return Ok(ratios);
    }
    const KEY: &str = "compress_ratios";
    let mut ratios = config.numbers(KEY)?;
    // Entries past the layers belong to the draft blocks, which never compress.
    match ratios.get(layers..) {
        Some(drafts) if drafts.iter().all(|&ratio| ratio == 0) => ratios.truncate(layers),
        _ => return Err(wrong_length(KEY, ratios.len(), layers)),
    }
    Ok(ratios)
}

fn from_keys(params: &Params, count: usize) -> Result<Vec<Block>> {
    let ratios = params.keys.required_per_layer::<u32>(RATIOS_KEY, count)?;
    let routed = params.keys.required_per_layer::<f32>(ROUTED_LIMITS_KEY, count)?;
    let shared = params.keys.per_layer(SHARED_LIMITS_KEY, count)?.unwrap_or_else(|| routed.clone());
    let limit = |stored: f32| if stored > 1e-6 { stored } else { f32::INFINITY };
    let block = |index: usize| Block {
        ratio: ratios[index] as usize,
        routed_limit: limit(routed[index]),
        shared_limit: limit(shared[index]),
    };
    Ok((0..count).map(block).collect())
}

pub fn write(params: &mut Params, blocks: &[Block]) {
    let layers = params.outline.layers;
    let stored = |limit: f32| if limit.is_finite() { limit } else { 0.0 };
    let ratios: Vec<_> = blocks.iter().map(|block| block.ratio as i32).collect();
    let routed: Vec<_> = blocks.iter().map(|block| stored(block.routed_limit)).collect();
    let shared: Vec<_> = blocks.iter().map(|block| stored(block.shared_limit)).collect();
    params.write_list(RATIOS_KEY, ValueType::I32, &ratios[..layers], &ratios[layers..]);
    params.write_list(ROUTED_LIMITS_KEY, ValueType::F32, &routed[..layers], &routed[layers..]);
    params.write_list(SHARED_LIMITS_KEY, ValueType::F32, &shared[..layers], &shared[layers..]);
}
