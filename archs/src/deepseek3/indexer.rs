//! The hyperparameters of the lightning indexer, and which layers share an earlier layer's choice.

use denforge_formats::{Result, ValueType, ensure};
use denforge_kernels::Pairing;

use crate::config::{Config, wrong_length};
use crate::layers::{IndexerConfig, PoolShape, Selection};
use crate::params::*;

const TYPES_KEY: &str = "attention.indexer.types";
const TYPES: [(&str, bool); 2] = [("full", true), ("shared", false)];
const PATTERN: &str = "index_topk_pattern";
/// From this context on, llama.cpp takes a file of GLM-5 with no list of indexers to be GLM-5.2.
const SHARING_CONTEXT: usize = 1 << 20;
const BLOCK: Param<usize> = size("attention.indexer.kpool").config(&["index_kpool"]).default(16);
const KEEPS_TAIL: Param<bool> =
    flag("attention.indexer.kpool_select_tail").config(&["index_kpool_always_select_tail"]).or(true);

#[derive(Clone, Copy, PartialEq)]
pub enum IndexerKind {
    DeepSeek,
    /// Layers may share it.
    Glm,
    /// Likewise, and it pools its keys.
    PooledGlm,
}

/// For each layer, and then for any draft block.
pub fn read(params: &mut Params, kind: Option<IndexerKind>) -> Result<Vec<Selection>> {
    let Outline { layers, drafts, .. } = params.outline;
    let Some(kind) = kind else { return Ok(vec![Selection::All; layers + drafts]) };
    let is_glm = kind != IndexerKind::DeepSeek;
    params.config.only("indexer_rope_interleave", [is_glm])?;
    let mut own = own_indexers(params, kind)?;
    if is_glm {
        params.write_list(TYPES_KEY, ValueType::Bool, &own, &[]);
    } else {
        params.config.only("index_topk_freq", [1])?;
        ensure!(
            !own.contains(&false),
            "indexer_types with shared layers is not implemented for DeepSeek; use a model without them"
        );
    }
    for layer in (0..layers).filter(|&layer| !own[layer]) {
        let rule = "this layer uses the choice of an earlier layer's indexer";
        params.extras.leave_out(&format!("model.layers.{layer}.self_attn.indexer.*"), rule);
        params.extras.tolerated.push(format!("blk.{layer}.indexer*"));
    }
    own.resize(layers + drafts, true);

    let heads = params.get(INDEX_HEADS.default(if is_glm { 32 } else { 64 }))?;
    let head_dim = params.get(INDEX_HEAD_DIM)?;
    let top_k = params.get(INDEX_TOP_K.default(2048))?;
    check_limit("the indexer's number of heads", heads, 4096)?;
    check_limit("the indexer's head size", head_dim, MAX_HEAD_DIM)?;
    check_limit("the indexer's top k", top_k, 1 << 16)?;
    let pool = (kind == IndexerKind::PooledGlm).then(|| pool(params, top_k)).transpose()?;
    params.not_for_gguf(
        pool.is_none() && (!head_dim.is_power_of_two() || head_dim < 64),
        "index_head_dim must be a power of two from 64 on, or llama.cpp's rotation of the indexer's keys fails",
    );
    let pairing = if is_glm { Pairing::Adjacent } else { Pairing::Halves };
    let indexer = IndexerConfig { heads, head_dim, top_k, pairing, pool };
    Ok(own.into_iter().map(|own| if own { Selection::Own(indexer) } else { Selection::Borrowed }).collect())
}

/// Takes what the model's latent attentions select, in order.
pub fn check_first(mut selections: impl Iterator<Item = Selection>) -> Result<()> {
    ensure!(
        !matches!(selections.next(), Some(Selection::Borrowed)),
        "the first attention layer shares an indexer, but none comes before it; correct indexer_types"
    );
    Ok(())
}

fn pool(params: &mut Params, budget: usize) -> Result<PoolShape> {
    let block = params.get(BLOCK)?;
    params.not_for_gguf(block == 1, "index_kpool is 1, and llama.cpp would refuse to load it");
    ensure!(
        params.get(KEEPS_TAIL)?,
        "an indexer that drops a token's unfinished block is not implemented; use a model with index_kpool_always_select_tail"
    );
    PoolShape::new(block, budget)
}

/// For each layer, whether it has an indexer of its own.
fn own_indexers(params: &Params, kind: IndexerKind) -> Result<Vec<bool>> {
    let Outline { layers, context, .. } = params.outline;
    if !params.is_file() {
        return in_config(params.config, layers);
    }
    let stored =
        if kind == IndexerKind::DeepSeek { None } else { params.keys.per_layer(TYPES_KEY, layers)? };
    let is_sharing = kind == IndexerKind::Glm && context >= SHARING_CONTEXT;
    Ok(stored.unwrap_or_else(|| at_intervals(layers, if is_sharing { 4 } else { 1 }, 3)))
}

fn in_config(config: Config, layers: usize) -> Result<Vec<bool>> {
    if let Some(listed) = config.per_layer("indexer_types", layers, &TYPES)? {
        return Ok(listed);
    }
    if let Ok(Some(letters)) = config.text(PATTERN) {
        ensure!(
            letters.chars().all(|letter| "FS".contains(letter)),
            "{PATTERN} must have only F and S; correct it"
        );
        let own = Vec::from_iter(letters.chars().map(|letter| letter == 'F'));
        return if own.len() == layers { Ok(own) } else { Err(wrong_length(PATTERN, own.len(), layers)) };
    }
    let interval = config.count("index_topk_freq")?.unwrap_or(1).max(1);
    let leading = config.count("index_skip_topk_offset")?.unwrap_or(2);
    Ok(config.per_layer(PATTERN, layers, &TYPES)?.unwrap_or_else(|| at_intervals(layers, interval, leading)))
}

/// The leading layers have one, and then the last of each `interval`.
fn at_intervals(layers: usize, interval: usize, leading: usize) -> Vec<bool> {
    (1..=layers).map(|number| number.saturating_sub(leading).is_multiple_of(interval)).collect()
}
