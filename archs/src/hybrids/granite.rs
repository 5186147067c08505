//! Granite 4: each block has Mamba-2 or attention, and then a network, perhaps beside experts.

use denforge_formats::{Result, ensure};

use super::{check_both_kinds, head_shape, marked_layers};
use crate::config::{Config, SILU};
use crate::family::Family;
use crate::layers::{AttentionConfig, Block, ExpertsConfig, Layer, MambaConfig, Residual};
use crate::llama::granite::{self, HAS_ROPE_KEY, Multipliers, SPARSE};
use crate::llama::{ATTENTION_STEMS, attention_biases};
use crate::mamba2::{projection_biases, step_limits};
use crate::params::*;
use crate::vllm::VllmNeeds;

const NAMES: &[&str] = &["GraniteMoeHybridForCausalLM", "granitemoehybrid"];
pub const FAMILY: Family = Family {
    gguf_name: "granitehybrid",
    config_names: NAMES,
    vllm: VllmNeeds {
        alias: Some([".mamba.", ".mixer."]),
        loads_expert_input_scales: false,
        ..VllmNeeds::NONE
    },
    ..SPARSE
};

// Releases with attention in every layer have the same class, but llama.cpp runs them as the older Granites.
pub const PLAIN_DENSE: Family = Family {
    gguf_name: granite::DENSE.gguf_name,
    config_names: &[],
    claims_unnamed: |config| is_plain(config).unwrap_or(false) && has_no_experts(config),
    respell: |name| name.replace(".shared_mlp.", ".mlp.").replace(".output_linear.", ".down_proj."),
    ..FAMILY
};
pub const PLAIN_SPARSE: Family = Family {
    gguf_name: SPARSE.gguf_name,
    config_names: &[],
    claims_unnamed: |config| is_plain(config).unwrap_or(false),
    ..FAMILY
};

/// Whether each attends.
const KINDS: [(&str, bool); 4] =
    [("mamba", false), ("attention", true), ("linear_attention", false), ("full_attention", true)];

/// The config has one key for the network, which a file names by whether experts run beside it.
const fn network_width(in_file: Param<usize>) -> Param<usize> {
    in_file.config(&["shared_intermediate_size"]).default(1024)
}

fn attending_layers(config: Config, layers: usize) -> Result<Vec<bool>> {
    let listed = config
        .first(&["layer_types", "layers_block_type"], |config, key| config.per_layer(key, layers, &KINDS))?;
    Ok(listed.unwrap_or(vec![false; layers]))
}

fn has_rope(config: Config) -> Result<bool> {
    Ok(config.choice("position_embedding_type", &[("rope", true), ("nope", false)])? == Some(true))
}

fn has_no_experts(config: Config) -> bool {
    matches!(config.count("num_local_experts"), Ok(Some(0)))
}

fn is_plain(config: Config) -> Result<bool> {
    if !config.architecture_name()?.is_some_and(|name| NAMES.contains(&name)) {
        return Ok(false);
    }
    let layers = check_layers(config.size("num_hidden_layers")?.unwrap_or(1))?;
    Ok(has_rope(config)? && !attending_layers(config, layers)?.contains(&false))
}

pub fn plain_dense(params: &mut Params) -> Result<Vec<Block>> {
    granite::dense_of_width(params, network_width(FEED_FORWARD))
}

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    let config = params.config;
    config.only("hidden_act", SILU)?;
    let layers = params.read_layers(LAYERS)?;
    let attends =
        if params.is_file() { marked_layers(params, KV_HEADS)? } else { attending_layers(config, layers)? };
    params.outline.context = params.get(CONTEXT.default(2048))?;
    params.outline.width = params.get(WIDTH)?;
    params.outline.vocabulary = params.vocabulary()?;
    params.outline.epsilon = params.get(EPSILON.default(1e-6))?;
    params.tie_head(params.is_tied_in_config);
    params.outline.biased = [attention_biases(config)?, params.stored_biases(&ATTENTION_STEMS)].concat();
    let Multipliers { attention: scores, residual: scale } = Multipliers::read(params)?;
    let mut attention = attention(params, &attends)?;
    attention.scale = scores.unwrap_or(attention.scale);
    let mamba = mamba(params)?;
    check_both_kinds(params, attends.contains(&false), attends.contains(&true));

    let is_dense = has_no_experts(config) || (params.is_file() && params.keys.size(EXPERTS.key)?.is_none());
    let mut experts = None;
    let width = if is_dense {
        params.get(network_width(FEED_FORWARD))?
    } else {
        experts =
            Some(ExpertsConfig::read_as(params, EXPERTS.default(8), EXPERTS_USED.default(2), FEED_FORWARD)?);
        params.get(network_width(SHARED_WIDTH))?
    };

    let block = |attends| {
        let mixer = Residual::normed("attn_norm", "input_layernorm");
        let mixer = match attends {
            true => mixer.plus_scaled("self_attn", Layer::Attention(attention.clone()), scale),
            false => mixer.plus_scaled("mamba", Layer::Mamba(mamba), scale),
        };
        let network = Residual::normed("ffn_norm", "post_attention_layernorm");
        let network = match experts {
            None => network.plus_scaled("shared_mlp", Layer::FeedForward(width), scale),
            Some(experts) => {
                let routed = network.plus_scaled("mlp", Layer::Experts(experts), scale);
                routed.plus_scaled("shared_mlp", Layer::SharedExperts(width), scale)
            }
        };
        vec![mixer, network]
    };
    Ok(attends.into_iter().map(block).collect())
}

fn attention(params: &mut Params, attends: &[bool]) -> Result<AttentionConfig> {
    let heads = head_shape(params, attends, None, HEAD_DIM)?;
    let rotates = params.derive(flag(HAS_ROPE_KEY).file_default(true), |params| has_rope(params.config))?;
    let rope = rotates.then(|| RopeConfig::read(params, heads.head_dim, RopeSettings::USUAL)).transpose()?;
    params.outline.stored_rope = rope.clone();
    // llama.cpp's converter reorders the rows even where nothing is rotated.
    Ok(AttentionConfig { rope, interleaved: true, ..AttentionConfig::new(heads) })
}

fn mamba(params: &mut Params) -> Result<MambaConfig> {
    let config = params.config;
    let width = params.outline.width;
    let taps = params.get(SSM_TAPS.config(&["mamba_d_conv"]))?;
    let state_size = params.get(SSM_STATE.config(&["mamba_d_state"]).default(256))?;
    let groups = params.get(SSM_GROUPS.config(&["mamba_n_groups"]).default(1))?;
    let inner = params.derive(SSM_INNER, |_| Ok(config.size("mamba_expand")?.unwrap_or(2) * width))?;
    let heads = params.get(SSM_HEADS.config(&["mamba_n_heads"]).default(128))?;
    ensure!(
        config.only("mamba_d_head", ["auto"]).is_ok() || config.size("mamba_d_head")? == Some(inner / heads),
        "mamba_n_heads times mamba_d_head must be the inner size, {inner}; correct them"
    );
    params.not_for_gguf(
        inner != 2 * width,
        "mamba_expand is not 2, the only value that llama.cpp loads for Granite",
    );
    projection_biases(params, config.is_set("mamba_proj_bias")?, "mamba_proj_bias");
    let step_limits = step_limits(params, &["time_step_limit"])?;
    let convolution_bias = config.flag("mamba_conv_bias")? != Some(false);
    MambaConfig { taps, inner, state_size, heads, groups, step_limits, convolution_bias }.checked()
}
