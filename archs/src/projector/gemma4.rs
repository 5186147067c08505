//! Gemma 4's towers, and the single projections that its unified models have in their place.

use denforge_formats::{Context, Result};

use super::{Layout, Precision, Projector, Rule, Tower, rule};
use crate::config::Config;

/// llama.cpp requires the key, but takes each image at its own size.
const IMAGE_SIZE: u32 = 224;
/// What llama.cpp assumes.
const POOLING: usize = 3;
const MEL_BINS: usize = 128;
const EPSILON: f32 = 1e-6;

const VISION: [Rule; 17] = [
    rule("patch_embedder.input_proj", "v.patch_embd").with(Layout::SquarePlanes, Precision::Kernel),
    rule("patch_embedder.position_embedding_table", "v.position_embd.weight").exact(),
    rule("std_bias", "v.std_bias").optional(),
    rule("std_scale", "v.std_scale").optional(),
    rule("encoder.layers.*.input_layernorm", "v.blk.*.ln1"),
    rule("encoder.layers.*.self_attn.q_proj", "v.blk.*.attn_q"),
    rule("encoder.layers.*.self_attn.k_proj", "v.blk.*.attn_k"),
    rule("encoder.layers.*.self_attn.v_proj", "v.blk.*.attn_v"),
    rule("encoder.layers.*.self_attn.o_proj", "v.blk.*.attn_out"),
    rule("encoder.layers.*.self_attn.q_norm", "v.blk.*.attn_q_norm"),
    rule("encoder.layers.*.self_attn.k_norm", "v.blk.*.attn_k_norm"),
    rule("encoder.layers.*.post_attention_layernorm", "v.blk.*.attn_post_norm"),
    rule("encoder.layers.*.pre_feedforward_layernorm", "v.blk.*.ln2"),
    rule("encoder.layers.*.mlp.gate_proj", "v.blk.*.ffn_gate"),
    rule("encoder.layers.*.mlp.up_proj", "v.blk.*.ffn_up"),
    rule("encoder.layers.*.mlp.down_proj", "v.blk.*.ffn_down"),
    rule("encoder.layers.*.post_feedforward_layernorm", "v.blk.*.ffn_post_norm"),
];

const UNIFIED_VISION: [Rule; 5] = [
    rule("patch_ln1", "v.patch_norm.1").with(Layout::Planes, Precision::F32),
    rule("patch_dense", "v.patch_embd").with(Layout::Planes, Precision::Kernel),
    rule("patch_ln2", "v.patch_norm.2"),
    rule("pos_embedding", "v.position_embd.weight").with(Layout::SwappedOuterAxes, Precision::F32),
    rule("pos_norm", "v.patch_norm.3"),
];

const AUDIO: [Rule; 28] = [
    rule("subsample_conv_projection.layer0.conv", "a.conv1d.0").exact(),
    rule("subsample_conv_projection.layer0.norm", "a.conv1d.0.norm"),
    rule("subsample_conv_projection.layer1.conv", "a.conv1d.1").exact(),
    rule("subsample_conv_projection.layer1.norm", "a.conv1d.1.norm"),
    rule("subsample_conv_projection.input_proj_linear", "a.input_projection").exact(),
    rule("layers.*.feed_forward1.pre_layer_norm", "a.blk.*.ffn_norm"),
    rule("layers.*.feed_forward1.ffw_layer_1", "a.blk.*.ffn_up"),
    rule("layers.*.feed_forward1.ffw_layer_2", "a.blk.*.ffn_down"),
    rule("layers.*.feed_forward1.post_layer_norm", "a.blk.*.ffn_post_norm"),
    rule("layers.*.norm_pre_attn", "a.blk.*.attn_pre_norm"),
    rule("layers.*.self_attn.q_proj", "a.blk.*.attn_q"),
    rule("layers.*.self_attn.k_proj", "a.blk.*.attn_k"),
    rule("layers.*.self_attn.v_proj", "a.blk.*.attn_v"),
    rule("layers.*.self_attn.relative_k_proj", "a.blk.*.attn_k_rel"),
    rule("layers.*.self_attn.per_dim_scale", "a.blk.*.per_dim_scale.weight")
        .with(Layout::Softplus, Precision::F32),
    rule("layers.*.self_attn.post", "a.blk.*.attn_out"),
    rule("layers.*.norm_post_attn", "a.blk.*.attn_post_norm"),
    rule("layers.*.lconv1d.pre_layer_norm", "a.blk.*.conv_norm"),
    rule("layers.*.lconv1d.linear_start", "a.blk.*.conv_pw1"),
    rule("layers.*.lconv1d.depthwise_conv1d", "a.blk.*.conv_dw")
        .with(Layout::WithoutMiddleAxis, Precision::F32),
    rule("layers.*.lconv1d.conv_norm", "a.blk.*.norm_conv"),
    rule("layers.*.lconv1d.linear_end", "a.blk.*.conv_pw2"),
    rule("layers.*.feed_forward2.pre_layer_norm", "a.blk.*.ffn_norm_1"),
    rule("layers.*.feed_forward2.ffw_layer_1", "a.blk.*.ffn_up_1"),
    rule("layers.*.feed_forward2.ffw_layer_2", "a.blk.*.ffn_down_1"),
    rule("layers.*.feed_forward2.post_layer_norm", "a.blk.*.ffn_post_norm_1"),
    rule("layers.*.norm_out", "a.blk.*.ln2"),
    rule("output_proj", "a.pre_encode.out"),
];

fn without_blocks(width: usize) -> Tower {
    Tower { width, feed_forward: 0, blocks: 0, heads: 0, epsilon: EPSILON }
}

pub fn describe(projector: &mut Projector, config: Config, vision: Config) -> Result<Option<[f32; 2]>> {
    let is_unified = config.architecture_name()?.is_some_and(|name| name.to_lowercase().contains("unified"));
    describe_vision(projector, config, vision, is_unified).within("vision_config")?;
    if let Some(audio) = config.section("audio_config")? {
        describe_audio(projector, config, audio, is_unified).within("audio_config")?;
    }
    Ok(Some([0.0, 1.0]))
}

fn describe_vision(
    projector: &mut Projector,
    config: Config,
    vision: Config,
    is_unified: bool,
) -> Result<()> {
    vision.only("hidden_activation", ["gelu_pytorch_tanh"])?;
    if is_unified {
        projector.state("vision", config, &without_blocks(vision.size("mm_embed_dim")?.unwrap_or(3840)))?;
        projector.take("model.embed_vision.", &UNIFIED_VISION, 0)?;
    } else {
        let tower = Tower { width: 768, feed_forward: 3072, blocks: 16, heads: 12, epsilon: EPSILON }
            .updated(vision)?;
        projector.state("vision", config, &tower)?;
        projector.take("model.vision_tower.", &VISION, tower.blocks)?;
    }
    let keys = &mut projector.metadata;
    keys.set("clip.vision.projector_type", if is_unified { "gemma4uv" } else { "gemma4v" });
    keys.set("clip.use_gelu", true);
    if let Some(pooling) = vision.size("pooling_kernel_size")?.filter(|&pooling| pooling != POOLING) {
        keys.set("clip.vision.projector.scale_factor", pooling as u32);
    }
    keys.set("clip.vision.image_size", IMAGE_SIZE);
    keys.set("clip.vision.patch_size", vision.size("patch_size")?.unwrap_or(16) as u32);
    projector.take("model.embed_vision.", &[rule("embedding_projection", "mm.input_projection")], 0)
}

fn describe_audio(projector: &mut Projector, config: Config, audio: Config, is_unified: bool) -> Result<()> {
    if is_unified {
        projector.state("audio", config, &without_blocks(audio.size("audio_embed_dim")?.unwrap_or(640)))?;
    } else {
        let mut tower =
            Tower { width: 1024, feed_forward: 0, blocks: 12, heads: 8, epsilon: EPSILON }.updated(audio)?;
        tower.feed_forward = 4 * tower.width;
        projector.state("audio", config, &tower)?;
        projector.take("model.audio_tower.", &AUDIO, tower.blocks)?;
    }
    let keys = &mut projector.metadata;
    keys.set("clip.audio.projector_type", if is_unified { "gemma4ua" } else { "gemma4a" });
    keys.set("clip.audio.num_mel_bins", audio.size("input_feat_size")?.unwrap_or(MEL_BINS) as u32);
    projector.take("model.embed_audio.", &[rule("embedding_projection", "mm.a.input_projection")], 0)
}
