//! Cohere2-MoE: attention and experts side by side under one norm, mostly with a sliding window.

use denforge_formats::{Result, Value, ValueType, ensure};
use denforge_kernels::Gating;

use crate::config::{SILU, SLIDING_KINDS};
use crate::family::{Family, Part};
use crate::layers::{AttentionConfig, Block, ExpertsConfig, Layer, Residual};
use crate::params::*;
use crate::tensors::DraftNames;

pub const FAMILY: Family = Family {
    parts: &[Part::Whole],
    respell: |name| name.replace(".nextn.", ".").replace(".shared_head_", ".shared_head."),
    ties_head: |config| Ok(config.flag("tie_word_embeddings")?.unwrap_or(true)),
    draft_names: Some(DraftNames::TRAILING),
    ..Family::new("cohere2moe", &["Cohere2MoeForCausalLM", "cohere2_moe"])
};

const DENSE_WIDTH: Param<usize> =
    FEED_FORWARD.config(&["prefix_dense_intermediate_size", "intermediate_size"]);
const CENTRED_EPSILON: Param<f32> = positive("attention.layer_norm_epsilon").config(&["layer_norm_eps"]);
const SELECTION: Param<Gating> = GATING.config(&["expert_selection_fn"]).parsed_by(|config, key| {
    config.choice(key, &[("softmax", Gating::Softmax), ("sigmoid", Gating::Sigmoid)])
});
const LOGIT_SCALE: Param<f32> =
    positive("logit_scale").config(&["logit_scale"]).default(0.0625).file_default(1.0);
const SHARED: Param<usize> = count(SHARED_EXPERTS.key).config(&["num_shared_experts"]).usually(0);
/// Whether dense layers have positions even without a window.
const DENSE_ROPE: Param<bool> = flag("denforge.dense_rope")
    .config(&["prefix_dense_sliding_window_pattern"])
    .parsed_by(|config, key| Ok(config.size(key)?.map(|period| period == 1)))
    .usually(true);
const AVERAGED: Param<bool> = flag("denforge.shared_experts_averaged")
    .config(&["shared_expert_combination_strategy"])
    .parsed_by(|config, key| config.choice(key, &[("average", true), ("sum", false)]))
    .usually(true);

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    refuse_other_models(params)?;
    params.extras.leave_out("*.bias", "the bias is all zeros");
    let layers = params.read_layers_before_drafts()?;
    let drafts = params.trailing_drafts()?;
    params.outline.drafts = drafts;
    params.outline.context = params.get(CONTEXT.default(8192))?;
    params.outline.width = params.get(WIDTH)?;
    let dense_width = params.get(DENSE_WIDTH)?;
    params.outline.vocabulary = params.vocabulary()?;
    let window = params.get(WINDOW.default(4096))?;
    let dense_layers = params.derive(DENSE_LAYERS, |params| {
        let listed = params.config.leading_layers("mlp_layer_types", layers, "dense", "sparse")?;
        Ok(listed.unwrap_or(params.require(DENSE_LAYERS)?).min(layers))
    })?;
    ensure!(dense_layers <= layers, "there are more dense layers than layers; correct their number");

    let mut experts = ExpertsConfig::new(
        params.get(EXPERTS.config(&["num_experts"]).default(8))?,
        params.get(EXPERTS_USED.default(2))?,
        params.get(EXPERT_WIDTH.config(&["intermediate_size"]).file_default(dense_width))?,
    )?;
    let heads = params.head_shape(HEAD_DIM.default(128))?;
    let is_centred = params.find(EPSILON)?.is_none();
    params.outline.centred_norms = is_centred;
    params.outline.epsilon = params.get(if is_centred { CENTRED_EPSILON.default(1e-5) } else { EPSILON })?;
    let sliding = sliding_layers(params, layers)?;
    params.write_list(WINDOW_PATTERN_KEY, ValueType::Bool, &sliding, &vec![false; drafts]);

    experts.gating = params.get(SELECTION.default(Gating::Softmax).file_default(Gating::Sigmoid))?;
    // transformers takes the softmax over the chosen experts, whatever the flag says.
    experts.normalised = params.derive(NORMALISED.file_default(false), |params| {
        Ok(experts.gating == Gating::Softmax || params.require(NORMALISED.default(true))?)
    })?;
    params.outline.logit_scale = params.get(LOGIT_SCALE)?;
    let rope = RopeConfig::read(params, heads.head_dim, RopeSettings::USUAL)?;
    ensure!(
        params.is_file() || rope.is_plain(),
        "rope_scaling is not implemented for Cohere2-MoE; use a model without it"
    );
    let shared_width = params.get(SHARED)? * experts.width;
    params.set(SHARED_WIDTH.usually(0), shared_width);
    experts.scale = params.get(ROUTED_SCALE.usually(1.0))?;
    params.write_drafts();
    params.tie_head(!params.has_head() || params.is_tied_in_config);

    // Settings that change nothing take one value, so that equal models have equal keys.
    params.set(DENSE_WIDTH, if dense_layers == 0 { experts.width } else { dense_width });
    let dense_rope = params.require(DENSE_ROPE)? || !sliding[..dense_layers].contains(&false);
    let averaged = params.require(AVERAGED)? || shared_width == 0;
    params.set(DENSE_ROPE, dense_rope);
    params.set(AVERAGED, averaged);
    params.not_for_gguf(
        !dense_rope,
        "prefix_dense_sliding_window_pattern is not 1, so full dense layers have no positions, and llama.cpp \
         would silently give them some",
    );
    params.not_for_gguf(
        !averaged,
        "shared_expert_combination_strategy is \"sum\", and llama.cpp would silently average",
    );

    let block = |layer: usize| {
        let is_draft = layer >= layers;
        let is_dense = layer < dense_layers;
        let slides = !is_draft && sliding[layer];
        let mut attention = AttentionConfig::new(heads);
        attention.window = slides.then_some(window);
        attention.rope = (slides || is_draft || (is_dense && dense_rope)).then(|| rope.clone());
        let stage =
            Residual::normed("attn_norm", "input_layernorm").plus("self_attn", Layer::Attention(attention));
        if is_dense {
            return stage.plus("mlp", Layer::FeedForward(dense_width));
        }
        if shared_width == 0 {
            return stage.plus("mlp", Layer::Experts(experts));
        }
        let share = if averaged { 0.5 } else { 1.0 };
        let stage = stage.plus_scaled("mlp", Layer::Experts(experts), share);
        stage.plus_scaled("mlp.shared_experts", Layer::SharedExperts(shared_width), share)
    };
    Ok((0..layers + drafts).map(|layer| vec![block(layer)]).collect())
}

fn refuse_other_models(params: &Params) -> Result<()> {
    params.config.only("hidden_act", SILU)?;
    params.config.only("use_parallel_block", [true])?;
    params.config.only("use_gated_activation", [true])?;
    params.config.only("use_qk_norm", [false])?;
    let Some(checkpoint) = params.checkpoint() else { return Ok(()) };
    for (name, stored) in checkpoint.names().filter(|(name, _)| name.ends_with(".bias")) {
        ensure!(
            checkpoint.load(name)?.to_f32().iter().all(|&value| value == 0.0),
            "{stored} is not zero, and attention_bias is not implemented; use a model without it"
        );
    }
    Ok(())
}

fn sliding_layers(params: &Params, layers: usize) -> Result<Vec<bool>> {
    let Params { config, keys, .. } = *params;
    if let Some(Value::Array(..)) = keys.value(WINDOW_PATTERN_KEY) {
        return keys.required_per_layer(WINDOW_PATTERN_KEY, layers);
    }
    if params.is_file() {
        let period = keys.get::<u32>(WINDOW_PATTERN_KEY)?.unwrap_or(4) as usize;
        return Ok((0..layers).map(|layer| period == 0 || !layer.is_multiple_of(period)).collect());
    }
    let prefix = params.require(DENSE_LAYERS)?;
    let prefix_period = config.size("prefix_dense_sliding_window_pattern")?.unwrap_or(1);
    let period = config.size("sliding_window_pattern")?.unwrap_or(4);
    let slides = |layer: usize| match layer.checked_sub(prefix) {
        None => !(layer + 1).is_multiple_of(prefix_period),
        Some(later) => !(later + 1).is_multiple_of(period),
    };
    let listed = config.per_layer("layer_types", layers, &SLIDING_KINDS)?;
    Ok(listed.unwrap_or_else(|| (0..layers).map(slides).collect()))
}
