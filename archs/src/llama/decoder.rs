//! The decoder that Llama and its variations share.

use denforge_formats::{Result, ValueType, ensure};
use denforge_kernels::Pairing;

use crate::config::{Config, SILU};
use crate::layers::{AttentionConfig, Block, ExpertsConfig, Layer, QkNorms, Residual};
use crate::params::*;

pub const ATTENTION_STEMS: [&str; 4] = ["attn_q", "attn_k", "attn_v", "attn_output"];
pub const FFN_STEMS: [&str; 3] = ["ffn_gate", "ffn_up", "ffn_down"];

/// A file may have any number here, even zero.
pub const NORM_EPSILON: Param<f32> = EPSILON.default(1e-6).read_from_file_by(|keys, key| keys.get(key));
/// Zero means no window.
const WINDOWS_KEY: &str = "denforge.sliding_windows";

/// The architectures for which llama.cpp loads a table of divisors.
const WITH_DIVISORS: [&str; 4] = ["llama", "granite", "granitemoe", "mistral3"];

/// For each layer, how many positions it sees, unless that is all.
pub type Windows = Vec<Option<usize>>;

/// The ways in which a family may differ from Llama. Its [`Param`]s carry transformers' defaults.
pub struct Variation {
    /// What transformers takes for an absent `max_position_embeddings`.
    pub context: usize,
    pub ffn_width: Param<usize>,
    pub head_dim: Param<usize>,
    pub epsilon: Param<f32>,
    /// Takes the size of a head.
    pub rope: fn(&mut Params, usize) -> Result<RopeConfig>,
    /// For each layer, whether it rotates at all.
    pub rotates: fn(&mut Params) -> Result<Vec<bool>>,
    pub norms: QkNorms,
    /// Whether a checkpoint has one matrix for queries, keys and values, and one for gate and up.
    pub fused: bool,
    /// The routed experts that take the place of every network.
    pub experts: Option<Sparsity>,
    /// The GGUF stems of a checkpoint's linear layers that have a bias.
    pub biased: Vec<&'static str>,
    /// Takes the number of layers.
    pub windows: fn(Config, usize) -> Result<Windows>,
    /// Multiplies the attention scores, in place of the usual factor.
    pub attention_scale: Option<f32>,
    /// Multiplies what each layer adds to the stream.
    pub residual_scale: f32,
}

#[derive(Clone, Copy)]
pub struct Sparsity {
    pub count: Param<usize>,
    pub used: Param<usize>,
    pub width: Param<usize>,
    /// Whether the chosen experts' weights sum to one. `None` means always.
    pub normalised: Option<Param<bool>>,
    /// Reads whatever else sets its router apart.
    pub router: fn(&mut Params, ExpertsConfig) -> Result<ExpertsConfig>,
    /// The width of a network beside the experts, or zero.
    pub shared_width: usize,
}

pub fn read(params: &mut Params, variation: Variation) -> Result<Vec<Block>> {
    params.config.only("hidden_act", SILU)?;
    params.config.only("rope_interleaved", [false])?;
    params.read_layers(LAYERS)?;
    params.outline.context = params.get(CONTEXT.default(variation.context))?;
    params.outline.width = params.get(WIDTH)?;
    let ffn_width = params.require(variation.experts.map_or(variation.ffn_width, |experts| experts.width))?;
    params.set(FEED_FORWARD, ffn_width);
    params.outline.vocabulary = params.get(VOCABULARY.file_default(params.embedding_rows()))?;
    let heads = params.head_shape(variation.head_dim)?;
    params.outline.epsilon = params.get(variation.epsilon)?;
    let rope = (variation.rope)(params, heads.head_dim)?;
    let architecture = params.keys.architecture;
    params.store_rope(&rope, WITH_DIVISORS.contains(&architecture));
    let rotates = (variation.rotates)(params)?;
    let windows = windows(params, &variation)?;
    let experts = experts(params, variation.experts)?;
    let shared_width = variation.experts.map_or(0, |experts| experts.shared_width);
    params.tie_head(params.is_tied_in_config);
    let stems = [&ATTENTION_STEMS[..], &FFN_STEMS].concat();
    params.outline.biased = if params.is_file() { params.stored_biases(&stems) } else { variation.biased };
    params.not_for_gguf(
        ["qwen2", "phi3"].contains(&architecture) && heads.heads * heads.head_dim != params.outline.width,
        "head_dim is not hidden_size over the heads, and llama.cpp would refuse to load it",
    );

    let scale = variation.residual_scale;
    let block = |(window, rotates): (Option<usize>, bool)| {
        let mut attention = AttentionConfig {
            rope: rotates.then(|| rope.clone()),
            window,
            norms: variation.norms,
            fused_in_source: variation.fused,
            interleaved: rope.pairing == Pairing::Adjacent,
            ..AttentionConfig::new(heads)
        };
        attention.scale = variation.attention_scale.unwrap_or(attention.scale);
        let mixer = Residual::normed("attn_norm", "input_layernorm");
        let mixer = mixer.plus_scaled("self_attn", Layer::Attention(attention), scale);
        let dense = if variation.fused { Layer::FusedFeedForward } else { Layer::FeedForward };
        let network = experts.map_or(dense(ffn_width), Layer::Experts);
        let mut networks =
            Residual::normed("ffn_norm", "post_attention_layernorm").plus_scaled("mlp", network, scale);
        if shared_width > 0 {
            networks = networks.plus_scaled("shared_mlp", Layer::SharedExperts(shared_width), scale);
        }
        vec![mixer, networks]
    };
    Ok(windows.into_iter().zip(rotates).map(block).collect())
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

fn experts(params: &mut Params, sparsity: Option<Sparsity>) -> Result<Option<ExpertsConfig>> {
    let Some(sparsity) = sparsity else {
        params.config.only("num_local_experts", [0])?;
        ensure!(
            params.keys.size(EXPERTS.key)?.is_none(),
            "{} with experts ({}) is not implemented; use a dense model",
            params.keys.architecture,
            params.keys.full(EXPERTS.key)
        );
        return Ok(None);
    };
    let mut experts = ExpertsConfig::read_as(params, sparsity.count, sparsity.used, sparsity.width)?;
    if let Some(normalised) = sparsity.normalised {
        experts.normalised = params.get(normalised)?;
    }
    params
        .not_for_gguf(!experts.normalised, "norm_topk_prob is false, and llama.cpp would silently normalise");
    (sparsity.router)(params, experts).map(Some)
}
