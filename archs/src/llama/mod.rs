//! Llama, with grouped-query attention and a gated network, and the families that differ in a few details.

mod decoder;

use denforge_formats::Result;
use denforge_kernels::Pairing;

use crate::config::{Config, SLIDING_KINDS};
use crate::family::Family;
use crate::layers::Block;
use crate::params::{HEAD_DIM, Params};
use decoder::{ATTENTION_STEMS, FFN_STEMS, Variation, Windows};

pub const LLAMA: Family = Family::new("llama", &["LlamaForCausalLM", "LLaMAForCausalLM", "llama"]);
pub const MISTRAL: Family = Family::new("llama", &["MistralForCausalLM", "mistral"]);
pub const QWEN2: Family = Family::new("qwen2", &["Qwen2ForCausalLM", "qwen2"]);
pub const QWEN3: Family = Family::new("qwen3", &["Qwen3ForCausalLM", "qwen3"]);
pub const QWEN3MOE: Family = Family::new("qwen3moe", &["Qwen3MoeForCausalLM", "qwen3_moe"]);

const ORIGINAL: Variation = Variation {
    context: 2048,
    head_dim: HEAD_DIM,
    pairing: Pairing::Adjacent,
    head_norms: false,
    is_sparse: false,
    biased: Vec::new(),
    windows: |_, layers| Ok(vec![None; layers]),
};

pub fn llama(params: &mut Params) -> Result<Vec<Block>> {
    params.config.refuse("sliding_window")?;
    let mut biased = attention_biases(params.config)?;
    if params.config.is_set("mlp_bias")? {
        biased.extend(FFN_STEMS);
    }
    decoder::read(params, Variation { biased, ..ORIGINAL })
}

/// Has an optional sliding window.
pub fn mistral(params: &mut Params) -> Result<Vec<Block>> {
    // transformers takes such a config for Ministral, or ignores the key, by how it is loaded.
    params.config.refuse("layer_types")?;
    let windows = |config: Config, layers| Ok(vec![window(config)?; layers]);
    decoder::read(params, Variation { context: 131_072, windows, ..ORIGINAL })
}

/// Has biases on queries, keys and values. Qwen2.5 is the same.
pub fn qwen2(params: &mut Params) -> Result<Vec<Block>> {
    decoder::read(params, Variation { biased: vec!["attn_q", "attn_k", "attn_v"], ..qwen() })
}

pub fn qwen3(params: &mut Params) -> Result<Vec<Block>> {
    any_qwen3(params, Variation { head_dim: HEAD_DIM.default(128), ..qwen() })
}

pub fn qwen3moe(params: &mut Params) -> Result<Vec<Block>> {
    let windows = |config: Config, layers| Ok(vec![qwen_window(config)?; layers]);
    any_qwen3(params, Variation { is_sparse: true, windows, ..qwen() })
}

/// Has a norm on each head's query and key.
fn any_qwen3(params: &mut Params, variation: Variation) -> Result<Vec<Block>> {
    let biased = attention_biases(params.config)?;
    let blocks = decoder::read(params, Variation { head_norms: true, biased, ..variation })?;
    params.not_for_gguf(
        params.outline.biased.contains(&"attn_output"),
        "attention_bias is true, and llama.cpp has no place for the output's bias",
    );
    Ok(blocks)
}

fn qwen() -> Variation {
    Variation { context: 32_768, pairing: Pairing::Halves, windows: later_windows, ..ORIGINAL }
}

fn attention_biases(config: Config) -> Result<Vec<&'static str>> {
    Ok(if config.is_set("attention_bias")? { ATTENTION_STEMS.to_vec() } else { Vec::new() })
}

/// As in transformers, a window that is `null` is none, and one that is absent is 4096.
fn window(config: Config) -> Result<Option<usize>> {
    if config.mentions("sliding_window") { config.size("sliding_window") } else { Ok(Some(4096)) }
}

/// The releases give a size and switch it off.
fn qwen_window(config: Config) -> Result<Option<usize>> {
    if config.is_set("use_sliding_window")? { window(config) } else { Ok(None) }
}

fn later_windows(config: Config, layers: usize) -> Result<Windows> {
    let window = qwen_window(config)?;
    let first = config.count("max_window_layers")?.unwrap_or(28);
    let listed = config.per_layer("layer_types", layers, &SLIDING_KINDS)?;
    let sliding = listed.unwrap_or_else(|| (0..layers).map(|layer| layer >= first).collect());
    Ok(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect())
}
