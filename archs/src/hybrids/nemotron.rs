//! Nemotron-H: each block is one layer, which is Mamba-2, attention, a network or experts.

use denforge_formats::{Result, bail, ensure, invalid};
use denforge_kernels::ExpertGroups;

use super::{check_both_kinds, head_shape, marked_layers, size_where};
use crate::config::{Config, SILU, wrong_length};
use crate::family::Family;
use crate::layers::{
    Activation, AttentionConfig, Block, ExpertsConfig, Layer, MambaConfig, Residual, RouterDefaults,
};
use crate::llama::ATTENTION_STEMS;
use crate::mamba2::{self, projection_biases, step_limits};
use crate::params::*;

const NAMES: &[&str] = &["NemotronHForCausalLM", "nemotron_h"];
pub const DENSE: Family = Family {
    gguf_name: "nemotron_h",
    config_names: NAMES,
    claims_unnamed: |_| false,
    respell: |name| {
        name.strip_prefix("model.").map_or_else(|| name.to_owned(), |rest| format!("backbone.{rest}"))
    },
    ..mamba2::FAMILY
};
pub const SPARSE: Family = Family {
    gguf_name: "nemotron_h_moe",
    config_names: &[],
    claims_unnamed: |config| {
        let is_nemotron = matches!(config.architecture_name(), Ok(Some(name)) if NAMES.contains(&name));
        is_nemotron && kinds_in_config(config).is_ok_and(|kinds| kinds.contains(&Kind::Experts))
    },
    ..DENSE
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Mamba,
    Attention,
    Network,
    Experts,
}

const LISTS: [&str; 2] = ["layers_block_type", "layer_types"];
const LISTED_KINDS: [(&str, Kind); 6] = [
    ("linear_attention", Kind::Mamba),
    ("full_attention", Kind::Attention),
    ("mlp", Kind::Network),
    ("moe", Kind::Experts),
    ("mamba", Kind::Mamba),
    ("attention", Kind::Attention),
];
const EPSILON_IN_CONFIG: &[&str] = &["layer_norm_epsilon"];
const LATENT: Param<usize> = size("moe_latent_size").config(&["moe_latent_size"]);

fn kinds_in_config(config: Config) -> Result<Vec<Kind>> {
    let listed = |config: Config, key: &str| match config.list(key)? {
        Some(list) => config.per_layer(key, list.len(), &LISTED_KINDS),
        None => Ok(None),
    };
    if let Some(kinds) = config.first(&LISTS, listed)? {
        return Ok(kinds);
    }
    let pattern = config.text("hybrid_override_pattern")?;
    let kind = |letter| match letter {
        'M' => Ok(Kind::Mamba),
        '*' => Ok(Kind::Attention),
        '-' => Ok(Kind::Network),
        'E' => Ok(Kind::Experts),
        _ => bail!("hybrid_override_pattern has {letter:?}, which is none of M, *, - and E; correct it"),
    };
    pattern.ok_or_else(|| invalid!("hybrid_override_pattern is missing; add it"))?.chars().map(kind).collect()
}

fn kinds(params: &mut Params) -> Result<Vec<Kind>> {
    if !params.is_file() {
        let kinds = kinds_in_config(params.config)?;
        ensure!(!kinds.is_empty(), "hybrid_override_pattern has no layers; correct it");
        // As in transformers, the list outranks the number, but not where the weights side with the number.
        let last_norm = format!("backbone.layers.{}.norm.weight", kinds.len() - 1);
        let next_norm = format!("backbone.layers.{}.norm.weight", kinds.len());
        let has = |name: &str| params.checkpoint().is_some_and(|checkpoint| checkpoint.has(name));
        if let Some(layers) = params.find(LAYERS)?
            && layers != kinds.len()
            && (!has(&last_norm) || has(&next_norm))
        {
            let listed = LISTS.into_iter().find(|key| params.config.mentions(key));
            return Err(wrong_length(listed.unwrap_or("hybrid_override_pattern"), kinds.len(), layers));
        }
        params.outline.layers = params.set(LAYERS, check_layers(kinds.len())?);
        return Ok(kinds);
    }
    params.extras.first_free_block = Some(params.read_layers_before_drafts()?);
    let layers = marked_layers(params, FEED_FORWARD)?.into_iter().zip(marked_layers(params, KV_HEADS)?);
    let kind = |(layer, marks)| match marks {
        (true, _) if params.file_tensor(&format!("blk.{layer}.ffn_gate_inp.weight")).is_some() => {
            Kind::Experts
        }
        (true, _) => Kind::Network,
        (false, true) => Kind::Attention,
        (false, false) => Kind::Mamba,
    };
    Ok(layers.enumerate().map(kind).collect())
}

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    let config = params.config;
    config.only("mlp_hidden_act", ["relu2"])?;
    config.only("mamba_hidden_act", SILU)?;
    // transformers ignores these, and other runtimes do not.
    config.only("attention_bias", [false])?;
    config.only("n_shared_experts", [1])?;
    config.refuse("sliding_window")?;
    params.extras.leave_out("mtp.*", "Nemotron's draft block is not implemented");

    let kinds = kinds(params)?;
    let marks = |wanted: &[Kind]| Vec::from_iter(kinds.iter().map(|kind| wanted.contains(kind)));
    params.outline.context = params.get(CONTEXT.default(4096))?;
    params.outline.width = params.get(WIDTH)?;
    params.outline.vocabulary = params.vocabulary()?;
    params.outline.activation = Activation::SquaredRelu;
    let epsilon = params.get(positive("attention.layer_norm_epsilon").config(EPSILON_IN_CONFIG).or(1e-5))?;
    params.outline.epsilon = params.get(EPSILON.config(EPSILON_IN_CONFIG).or(epsilon))?;
    params.tie_head(params.is_tied_in_config);
    params.outline.biased = params.stored_biases(&[&ATTENTION_STEMS[..], &["ffn_up", "ffn_down"]].concat());
    if config.is_set("mlp_bias")? {
        params.outline.biased.extend(["ffn_up", "ffn_down"]);
    }

    let head_dim = HEAD_DIM.config(&["head_dim", "attention_head_dim"]).default(128);
    let heads = head_shape(params, &marks(&[Kind::Attention]), Some(8), head_dim)?;
    // llama.cpp's converter reorders the rows although nothing is rotated.
    let attention = AttentionConfig { interleaved: true, ..AttentionConfig::new(heads) };
    let mamba = mamba(params)?;
    check_both_kinds(params, kinds.contains(&Kind::Mamba), kinds.contains(&Kind::Attention));
    let sparse = kinds.contains(&Kind::Experts).then(|| experts(params)).transpose()?;
    params.not_for_gguf(
        sparse.is_some() && kinds.contains(&Kind::Network),
        "it has layers with experts and layers with a plain network, and llama.cpp takes only one kind",
    );
    let width = if kinds.contains(&Kind::Network) {
        FEED_FORWARD
    } else {
        FEED_FORWARD.config(&["moe_intermediate_size"]).default(1)
    };
    let width = size_where(params, width, &marks(&[Kind::Network, Kind::Experts]))?;

    let block = |kind| {
        let block = Residual::normed("attn_norm", "norm");
        vec![match (kind, sparse) {
            (Kind::Mamba, _) => block.plus("mixer", Layer::Mamba(mamba)),
            (Kind::Attention, _) => block.plus("mixer", Layer::Attention(attention.clone())),
            (Kind::Experts, Some((experts, shared))) => block
                .plus("mixer", Layer::Experts(experts))
                .plus("mixer.shared_experts", Layer::SharedExperts(shared)),
            _ => block.plus("mixer", Layer::FeedForward(width)),
        }]
    };
    Ok(kinds.into_iter().map(block).collect())
}

fn mamba(params: &mut Params) -> Result<MambaConfig> {
    let config = params.config;
    let taps = params.get(SSM_TAPS.config(&["mamba_d_conv", "conv_kernel"]))?;
    let state_size = params.get(SSM_STATE.config(&["ssm_state_size"]))?;
    let groups = params.get(SSM_GROUPS.config(&["mamba_n_groups", "n_groups"]).default(8))?;
    let heads = params.get(SSM_HEADS.config(&["mamba_num_heads"]).default(128))?;
    // The config has an `expand` too, which nothing reads.
    let inner = params.derive(SSM_INNER, |_| Ok(heads * config.size("mamba_head_dim")?.unwrap_or(64)))?;
    projection_biases(params, config.is_set("use_bias")?, "use_bias");
    let step_limits = step_limits(params, &["mamba_dt_limit", "time_step_limit"])?;
    let convolution_bias = config.first(&["mamba_conv_bias", "use_conv_bias"], Config::flag)? != Some(false);
    MambaConfig { taps, inner, state_size, heads, groups, step_limits, convolution_bias }.checked()
}

/// With the width of the shared expert.
fn experts(params: &mut Params) -> Result<(ExpertsConfig, usize)> {
    params.config.only("mlp_bias", [false])?;
    let count = params.get(EXPERTS.config(&["n_routed_experts", "num_local_experts"]).default(8))?;
    let used = params.get(EXPERTS_USED.default(2))?;
    let experts = ExpertsConfig::new(count, used, params.get(EXPERT_WIDTH)?)?;
    let defaults = RouterDefaults { groups: ExpertGroups { count: 1, used: 1 }, scale: 1.0 };
    let mut experts = experts.with_biased_router(params, defaults)?;
    experts.latent = params.find(LATENT)?.map(|latent| params.set(LATENT, latent));
    params.set(SHARED_EXPERTS, 1);
    Ok((experts, params.get(SHARED_WIDTH.config(&["moe_shared_expert_intermediate_size"]))?))
}
