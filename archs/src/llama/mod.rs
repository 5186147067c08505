//! Llama, with grouped-query attention and a gated network, and the families that differ in a few details.

mod decoder;
pub mod granite;
pub mod minimax;
pub mod mistral3;
pub mod phi3;
pub mod qwen3vl;
pub mod smollm3;

use denforge_formats::Result;

use crate::config::{Config, SLIDING_KINDS};
use crate::family::Family;
use crate::layers::{Block, QkNorms};
use crate::params::*;
pub use decoder::ATTENTION_STEMS;
use decoder::{FFN_STEMS, NORM_EPSILON, Sparsity, Variation, Windows};

pub const LLAMA: Family = Family::new("llama", &["LlamaForCausalLM", "LLaMAForCausalLM", "llama"]);
pub const MISTRAL: Family = Family::new("llama", &["MistralForCausalLM", "mistral"]);
pub const MIXTRAL: Family = Family {
    respell: |name| {
        let name = name.replace(".block_sparse_moe.", ".mlp.");
        name.replace(".w1.", ".gate_proj.").replace(".w3.", ".up_proj.").replace(".w2.", ".down_proj.")
    },
    ..Family::new("llama", &["MixtralForCausalLM", "mixtral"])
};
pub const QWEN2: Family = Family::new("qwen2", &["Qwen2ForCausalLM", "qwen2"]);
pub const QWEN3: Family = Family::new("qwen3", &["Qwen3ForCausalLM", "qwen3"]);
pub const QWEN3MOE: Family = Family::new("qwen3moe", &["Qwen3MoeForCausalLM", "qwen3_moe"]);

const ORIGINAL: Variation = Variation {
    context: 2048,
    ffn_width: FEED_FORWARD,
    head_dim: HEAD_DIM,
    epsilon: NORM_EPSILON,
    rope: |params, head_dim| RopeConfig::read(params, head_dim, RopeSettings::USUAL),
    rotates: |params| Ok(vec![true; params.outline.layers]),
    norms: QkNorms::None,
    fused: false,
    experts: None,
    biased: Vec::new(),
    windows: |_, layers| Ok(vec![None; layers]),
    attention_scale: None,
    residual_scale: 1.0,
};

/// Granite has these too.
const MIXTRAL_EXPERTS: Sparsity = Sparsity {
    count: EXPERTS.default(8),
    used: EXPERTS_USED.default(2),
    width: FEED_FORWARD,
    normalised: None,
    router: |_, experts| Ok(experts),
    shared_width: 0,
};
const QWEN_EXPERTS: Sparsity = Sparsity {
    count: EXPERTS,
    used: EXPERTS_USED,
    width: EXPERT_WIDTH,
    normalised: Some(
        flag("denforge.expert_weights_norm").config(&["norm_topk_prob"]).default(false).usually(true),
    ),
    router: |_, experts| Ok(experts),
    shared_width: 0,
};

/// Reads the files of Mistral and Mixtral too.
pub fn llama(params: &mut Params) -> Result<Vec<Block>> {
    if params.keys.size(EXPERTS.key)?.is_some() {
        return mixtral(params);
    }
    params.config.refuse("sliding_window")?;
    let biased = biases(params.config)?;
    decoder::read(params, Variation { biased, ..ORIGINAL })
}

/// Mistral with experts. Its window is none unless the config gives one.
pub fn mixtral(params: &mut Params) -> Result<Vec<Block>> {
    let variation = Variation {
        context: 131_072,
        epsilon: NORM_EPSILON.default(1e-5),
        rope: |params, head_dim| {
            RopeConfig::read(params, head_dim, RopeSettings::with_base(ROPE_BASE.default(1e6)))
        },
        experts: Some(MIXTRAL_EXPERTS),
        windows: |config, layers| Ok(vec![config.size("sliding_window")?; layers]),
        ..ORIGINAL
    };
    decoder::read(params, variation)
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
    any_qwen3(params, Variation { experts: Some(QWEN_EXPERTS), windows, ..qwen() })
}

/// Has a norm on each head's query and key.
fn any_qwen3(params: &mut Params, variation: Variation) -> Result<Vec<Block>> {
    let biased = attention_biases(params.config)?;
    let blocks = decoder::read(params, Variation { norms: QkNorms::EachHead, biased, ..variation })?;
    params.not_for_gguf(
        params.outline.biased.contains(&"attn_output"),
        "attention_bias is true, and llama.cpp has no place for the output's bias",
    );
    Ok(blocks)
}

fn qwen() -> Variation {
    let rope = |params: &mut Params, head_dim| (ORIGINAL.rope)(params, head_dim)?.in_halves(head_dim);
    Variation { context: 32_768, rope, windows: later_windows, ..ORIGINAL }
}

fn biases(config: Config) -> Result<Vec<&'static str>> {
    let mut biased = attention_biases(config)?;
    if config.is_set("mlp_bias")? {
        biased.extend(FFN_STEMS);
    }
    Ok(biased)
}

pub fn attention_biases(config: Config) -> Result<Vec<&'static str>> {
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
