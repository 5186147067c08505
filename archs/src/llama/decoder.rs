//! The decoder that Llama and its variations share.

use denforge_formats::{Result, ValueType, ensure};
use denforge_kernels::Pairing;

use crate::config::{Config, SILU};
use crate::layers::{AttentionConfig, Block, ExpertsConfig, Layer, Residual};
use crate::params::*;

pub const ATTENTION_STEMS: [&str; 4] = ["attn_q", "attn_k", "attn_v", "attn_output"];
pub const FFN_STEMS: [&str; 3] = ["ffn_gate", "ffn_up", "ffn_down"];

/// A file may have any number here, even zero.
const NORM_EPSILON: Param<f32> = EPSILON.default(1e-6).read_from_file_by(|keys, key| keys.get(key));
const TOP_K_NORMALISED: Param<bool> =
    flag("denforge.expert_weights_norm").config(&["norm_topk_prob"]).default(false).usually(true);
/// Zero means no window.
const WINDOWS_KEY: &str = "denforge.sliding_windows";

/// For each layer, how many positions it sees, unless that is all.
pub type Windows = Vec<Option<usize>>;

/// The ways in which a family may differ from Llama.
pub struct Variation {
    /// What transformers takes for an absent `max_position_embeddings`.
    pub context: usize,
    pub head_dim: Param<usize>,
    /// How llama.cpp rotates.
    pub pairing: Pairing,
    pub head_norms: bool,
    /// Whether routed experts take the place of every network.
    pub is_sparse: bool,
    /// The GGUF stems of a checkpoint's linear layers that have a bias.
    pub biased: Vec<&'static str>,
    /// Takes the number of layers.
    pub windows: fn(Config, usize) -> Result<Windows>,
}

pub fn read(params: &mut Params, variation: Variation) -> Result<Vec<Block>> {
    params.config.only("hidden_act", SILU)?;
    params.config.only("rope_interleaved", [false])?;
    params.read_layers(LAYERS)?;
    params.outline.context = params.get(CONTEXT.default(variation.context))?;
    params.outline.width = params.get(WIDTH)?;
    let ffn_width = params.require(if variation.is_sparse { EXPERT_WIDTH } else { FEED_FORWARD })?;
    params.set(FEED_FORWARD, ffn_width);
    params.outline.vocabulary = params.get(VOCABULARY.file_default(params.embedding_rows()))?;
    let heads = params.head_shape(variation.head_dim)?;
    params.outline.epsilon = params.get(NORM_EPSILON)?;
    let mut rope = RopeConfig::read(params, heads.head_dim)?;
    if variation.pairing == Pairing::Halves {
        rope = rope.in_halves(heads.head_dim)?;
    }
    params.outline.stored_rope = Some(rope.clone());
    let windows = windows(params, &variation)?;
    let experts = experts(params, variation.is_sparse)?;
    params.tie_head(params.config.is_set("tie_word_embeddings")?);
    params.outline.biased = if params.is_file() { stored_biases(params) } else { variation.biased };
    params.not_for_gguf(
        rope.divisors.is_some() && params.keys.architecture != "llama",
        "its rope scaling needs a table of frequencies, which llama.cpp would refuse to load",
    );
    params.not_for_gguf(
        params.keys.architecture == "qwen2" && heads.heads * heads.head_dim != params.outline.width,
        "head_dim is not hidden_size over the heads, and llama.cpp would refuse to load it",
    );

    let block = |window| {
        let attention = AttentionConfig {
            rope: Some(rope.clone()),
            window,
            head_norms: variation.head_norms,
            interleaved: variation.pairing == Pairing::Adjacent,
            ..AttentionConfig::new(heads)
        };
        let network = experts.map_or(Layer::FeedForward(ffn_width), Layer::Experts);
        vec![
            Residual::normed("attn_norm", "input_layernorm").plus("self_attn", Layer::Attention(attention)),
            Residual::normed("ffn_norm", "post_attention_layernorm").plus("mlp", network),
        ]
    };
    Ok(windows.into_iter().map(block).collect())
}

fn stored_biases(params: &Params) -> Vec<&'static str> {
    let has_bias = |stem: &&str| params.file_tensor(&format!("blk.0.{stem}.bias")).is_some();
    ATTENTION_STEMS.into_iter().chain(FFN_STEMS).filter(has_bias).collect()
}

fn windows(params: &mut Params, variation: &Variation) -> Result<Windows> {
    let Outline { layers, context, .. } = params.outline;
    let windows: Windows = if params.is_file() {
        let sizes = params.keys.per_layer::<u32>(WINDOWS_KEY, layers)?.unwrap_or_else(|| vec![0; layers]);
        sizes.into_iter().map(|size| (size > 0).then_some(size as usize)).collect()
    } else {
        // A window that holds the whole context hides nothing.
        let declared = (variation.windows)(params.config, layers)?;
        declared.into_iter().map(|window| window.filter(|&size| size < context)).collect()
    };
    params.export.ignored_window = windows.iter().flatten().min().copied();
    if params.export.ignored_window.is_some() {
        let sizes: Vec<_> = windows.iter().map(|window| window.unwrap_or(0) as u32).collect();
        params.write_list(WINDOWS_KEY, ValueType::U32, &sizes, &[]);
    }
    Ok(windows)
}

fn experts(params: &mut Params, is_sparse: bool) -> Result<Option<ExpertsConfig>> {
    if !is_sparse {
        params.config.refuse("num_local_experts")?;
        ensure!(
            params.keys.size(EXPERTS.key)?.is_none(),
            "{} with experts ({}) is not implemented; use a dense model",
            params.keys.architecture,
            params.keys.full(EXPERTS.key)
        );
        return Ok(None);
    }
    let mut experts = ExpertsConfig::read(params, EXPERTS_USED)?;
    experts.normalised = params.get(TOP_K_NORMALISED)?;
    params
        .not_for_gguf(!experts.normalised, "norm_topk_prob is false, and llama.cpp would silently normalise");
    Ok(Some(experts))
}
