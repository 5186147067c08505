//! SmolLM3: Llama in which some layers do not rotate.

use denforge_formats::{Result, ValueType};

use super::decoder::{self, Variation};
use super::{ORIGINAL, biases};
use crate::config::wrong_length;
use crate::family::Family;
use crate::layers::Block;
use crate::params::*;

pub const FAMILY: Family = Family {
    ties_head: |config| Ok(config.flag("tie_word_embeddings")?.unwrap_or(true)),
    ..Family::new("smollm3", &["SmolLM3ForCausalLM", "smollm3"])
};

/// llama.cpp has no key for it, and leaves out the last of each four layers.
const ROTATES_KEY: &str = "denforge.rope_layers";
const PERIOD: usize = 4;
/// In spite of its name, it has ones for the layers that rotate.
const IN_CONFIG: &str = "no_rope_layers";

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    params.config.only("use_sliding_window", [false])?;
    let variation = Variation {
        context: 32_768,
        rope: |params, head_dim| {
            RopeConfig::read(params, head_dim, RopeSettings::with_base(ROPE_BASE.default(2e6)))
        },
        rotates,
        biased: biases(params.config)?,
        ..ORIGINAL
    };
    let blocks = decoder::read(params, variation)?;
    params.not_for_gguf(
        params.outline.biased.iter().any(|stem| !["attn_q", "attn_k", "attn_v"].contains(stem)),
        "it has biases for which llama.cpp has no place",
    );
    Ok(blocks)
}

fn rotates(params: &mut Params) -> Result<Vec<bool>> {
    let layers = params.outline.layers;
    let config = params.config;
    let pattern = |period: usize| Vec::from_iter((1..=layers).map(|number| !number.is_multiple_of(period)));
    let listed = config.numbers(IN_CONFIG)?;
    let rotates = match listed.get(..layers) {
        Some(listed) => listed.iter().map(|&number| number != 0).collect(),
        None if !listed.is_empty() => return Err(wrong_length(IN_CONFIG, listed.len(), layers)),
        None => {
            let period = config.size("no_rope_layer_interval")?.unwrap_or(PERIOD);
            params.keys.per_layer(ROTATES_KEY, layers)?.unwrap_or_else(|| pattern(period))
        }
    };
    if rotates != pattern(PERIOD) {
        params.write_list(ROTATES_KEY, ValueType::Bool, &rotates, &[]);
        params.not_for_gguf(
            true,
            "its layers without rope are not every fourth, which llama.cpp would silently take",
        );
    }
    Ok(rotates)
}
