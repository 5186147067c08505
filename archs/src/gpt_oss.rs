//! gpt-oss: attention with sinks and a window in every other layer, and experts with biases.

use denforge_formats::{Context, Result};
use denforge_kernels::Swiglu;

use crate::config::SILU;
use crate::family::Family;
use crate::layers::{Activation, AttentionConfig, Block, ExpertsConfig, Layer, Residual};
use crate::llama::ATTENTION_STEMS;
use crate::params::*;
use crate::tensors::Stacking;
use crate::vllm::VllmNeeds;

pub const FAMILY: Family = Family {
    stacking: |_| Ok(Stacking::Interleaved),
    vllm: VllmNeeds { runs_only_the_release: Some("gpt-oss"), ..VllmNeeds::NONE },
    ..Family::new("gpt-oss", &["GptOssForCausalLM", "gpt_oss"])
};

/// llama.cpp has no keys for it.
const SWIGLU: Swiglu = Swiglu { limit: 7.0, sharpness: 1.702, offset: 1.0 };
/// llama.cpp ignores it, and always rounds YaRN's ramp out to whole pairs.
const TRUNCATES: Param<bool> = flag("rope.scaling.yarn_truncate").usually(false);
const RELEASED_YARN: Yarn =
    Yarn { factor: 32.0, original_context: 4096, ramp: Ramp { truncate: false, ..Ramp::STANDARD } };

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    let config = params.config;
    config.only("hidden_act", SILU)?;
    config.only("attention_bias", [true])?;
    config.only("swiglu_limit", [7.0])?;
    config.only("swiglu_alpha", [1.702])?;
    params.read_layers(LAYERS)?;
    params.outline.context = params.get(CONTEXT.default(131_072))?;
    params.outline.width = params.get(WIDTH)?;
    params.outline.vocabulary = params.vocabulary()?;
    params.outline.epsilon = params.get(EPSILON.default(1e-5))?;
    params.outline.activation = Activation::Swiglu(SWIGLU);
    params.outline.biased = [&ATTENTION_STEMS[..], &["ffn_gate_inp"]].concat();
    params.read_head_of_its_own();
    let heads = params.head_shape(HEAD_DIM.default(64))?;
    let rope = rope(params, heads.head_dim)?.in_halves(heads.head_dim)?;
    let windows = required_windows(params, WINDOW.default(128), 2)?;
    let width = EXPERT_WIDTH.config(&["intermediate_size"]);
    let experts = ExpertsConfig::read_as(params, EXPERTS.default(128), EXPERTS_USED.default(4), width)?;
    params.set(FEED_FORWARD, experts.width);

    let experts = ExpertsConfig { router: "router", biased: true, ..experts };
    let block = |window| {
        let attention =
            AttentionConfig { rope: Some(rope.clone()), window, sinks: true, ..AttentionConfig::new(heads) };
        vec![
            Residual::normed("attn_norm", "input_layernorm").plus("self_attn", Layer::Attention(attention)),
            Residual::normed("post_attention_norm", "post_attention_layernorm")
                .plus("mlp", Layer::Experts(experts)),
        ]
    };
    Ok(windows.into_iter().map(block).collect())
}

fn rope(params: &mut Params, head_dim: usize) -> Result<RopeConfig> {
    RopeConfig::check_whole_heads(params, head_dim)?;
    let plain = RopeConfig::read_plain(params, head_dim, ROPE_BASE.default(150_000.0))?;
    let (key, section) = scaling_section(params.config)?;
    let is_unsaid = !params.is_file() && section.keys().next().is_none();
    let said = Yarn::read_with_any_ramp(params, section, &[]).within(key)?;
    let Some(mut yarn) = said.or(is_unsaid.then_some(RELEASED_YARN)) else { return Ok(plain) };
    yarn.write_with_ramp(params);
    yarn.ramp.truncate = params.derive(TRUNCATES, |_| Ok(yarn.ramp.truncate))?;
    Ok(plain.scaled_by_yarn(yarn))
}
