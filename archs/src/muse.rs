//! Muse Glimmer: gated attention between norms. Layers with a window rotate, and the others do not.

use denforge_formats::{Result, ensure};

use crate::config::{Config, SILU, missing};
use crate::family::Family;
use crate::layers::{AttentionConfig, Block, Layer, OutputGates, QkNorms, Residual};
use crate::multimodal;
use crate::params::*;

pub const FAMILY: Family = Family {
    respell: multimodal::text_name,
    ties_head: multimodal::ties_head_if_told,
    ..Family::new("muse-glimmer", &["MuseGlimmerForConditionalGeneration", "muse_glimmer"])
};

const PERIOD: usize = 4;
const LOGIT_SCALE: Param<f32> = positive("logit_scale").config(&["output_multiplier"]).default(0.196_116_14);
/// llama.cpp has no key for it.
const POST_NORM_EPSILON: f64 = 1e-8;

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    multimodal::enter_text_model(params)?;
    let config = params.config;
    config.only("hidden_activation", SILU)?;
    config.only("attention_bias", [false])?;
    config.only("post_norm_eps", [POST_NORM_EPSILON])?;
    let layers = params.read_layers(LAYERS)?;
    params.outline.context = params.get(CONTEXT.default(131_072))?;
    params.outline.width = params.get(WIDTH)?;
    let ffn_width = params.get(FEED_FORWARD)?;
    params.outline.vocabulary = params.vocabulary()?;
    params.outline.epsilon = params.get(EPSILON.default(1e-5))?;
    params.outline.post_norm_epsilon = Some(POST_NORM_EPSILON as f32);
    params.outline.offset_norms = true;
    params.outline.plain_final_norm = true;
    params.outline.normed_embedding = true;
    params.outline.logit_scale = params.get(LOGIT_SCALE)?;
    // llama.cpp's default for every architecture.
    params.outline.logit_cap = params.get(LOGIT_CAP.default(20.0).file_default(30.0))?;
    params.read_head_of_its_own();
    let heads = params.head_shape(HEAD_DIM.default(128))?;
    let rope = RopeConfig::read(params, heads.head_dim, RopeSettings::USUAL)?;
    params.store_rope(&rope, false);
    // Without the list, transformers counts from the last layer.
    if !params.is_file() && config.list("layer_types")?.is_none() && !layers.is_multiple_of(PERIOD) {
        return Err(missing("layer_types"));
    }
    let windows = required_windows(params, WINDOW.default(2048), PERIOD)?;
    if !params.is_file() {
        check_rotated_layers(config, &windows)?;
    }

    let norms = QkNorms::Constant(config.positive("qk_scale_factor")?.unwrap_or(3.87));
    let block = |window: Option<usize>| {
        let attention = AttentionConfig {
            rope: window.map(|_| rope.clone()),
            window,
            norms,
            gates: OutputGates::Projected,
            interleaved: true,
            ..AttentionConfig::new(heads)
        };
        let mixer = Residual::normed("attn_norm", "input_layernorm")
            .plus("self_attn", Layer::Attention(attention))
            .post_normed("post_attention_norm", "post_attention_layernorm");
        let network = Residual::normed("ffn_norm", "pre_feedforward_layernorm")
            .plus("mlp", Layer::FeedForward(ffn_width))
            .post_normed("post_ffw_norm", "post_feedforward_layernorm");
        vec![mixer, network]
    };
    Ok(windows.into_iter().map(block).collect())
}

/// A config lists them apart, by a base that is not zero.
fn check_rotated_layers(config: Config, windows: &[Option<usize>]) -> Result<()> {
    let usual = (0..windows.len()).rev().map(|from_last| !from_last.is_multiple_of(PERIOD)).collect();
    let listed = config.list("layer_rope_theta")?;
    let rotates: Vec<bool> =
        listed.map_or(usual, |bases| bases.iter().map(|base| base.as_f64() != Some(0.0)).collect());
    ensure!(
        rotates.into_iter().eq(windows.iter().map(Option::is_some)),
        "layer_rope_theta must be zero in the full_attention layers and no others, as llama.cpp has it; correct it"
    );
    Ok(())
}
