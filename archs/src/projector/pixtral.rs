//! Pixtral, the vision tower of Mistral 3.

use denforge_formats::{Context, Result, invalid};

use super::{Layout, Precision, Projector, Rule, Tower, rule};
use crate::config::Config;

const RULES: [Rule; 13] = [
    rule("vision_tower.patch_conv", "v.patch_embd").with(Layout::Same, Precision::Kernel),
    rule("vision_tower.ln_pre", "v.pre_ln"),
    rule("vision_tower.transformer.layers.*.attention_norm", "v.blk.*.ln1"),
    rule("vision_tower.transformer.layers.*.attention.v_proj", "v.blk.*.attn_v"),
    rule("vision_tower.transformer.layers.*.attention.o_proj", "v.blk.*.attn_out"),
    rule("vision_tower.transformer.layers.*.ffn_norm", "v.blk.*.ln2"),
    rule("vision_tower.transformer.layers.*.feed_forward.gate_proj", "v.blk.*.ffn_gate"),
    rule("vision_tower.transformer.layers.*.feed_forward.up_proj", "v.blk.*.ffn_up"),
    rule("vision_tower.transformer.layers.*.feed_forward.down_proj", "v.blk.*.ffn_down"),
    rule("multi_modal_projector.norm", "mm.input_norm"),
    rule("multi_modal_projector.patch_merger.merging_layer", "mm.patch_merger")
        .with(Layout::Same, Precision::Kernel),
    rule("multi_modal_projector.linear_1", "mm.1"),
    rule("multi_modal_projector.linear_2", "mm.2"),
];

const ROTATED: [Rule; 2] = [
    rule("vision_tower.transformer.layers.*.attention.q_proj", "v.blk.*.attn_q"),
    rule("vision_tower.transformer.layers.*.attention.k_proj", "v.blk.*.attn_k"),
];
/// The token that follows each row of an image's patches.
const ROW_BREAK: &str = "[IMG_BREAK]";

/// llama.cpp takes its embedding from this file, and not from the model's.
pub fn take_row_break(
    projector: &mut Projector,
    token_id: &dyn Fn(&str) -> Result<Option<usize>>,
) -> Result<()> {
    let token = token_id(ROW_BREAK)?
        .ok_or_else(|| invalid!("the tokenizer has no {ROW_BREAK}; use the release's"))?;
    let row = rule("embed_tokens.weight", "v.token_embd.img_break").with(Layout::Row(token), Precision::F32);
    projector.take("model.", &[row], 0)
}

pub fn describe(projector: &mut Projector, config: Config, vision: Config) -> Result<Option<[f32; 2]>> {
    config.only("projector_hidden_act", ["gelu"])?;
    config.only("vision_feature_layer", [-1])?;
    let tower = state(projector, config, vision).within("vision_config")?;
    let merged = config.size("spatial_merge_size")?.unwrap_or(2);
    projector.metadata.set("clip.vision.spatial_merge_size", merged as u32);
    let rotated = ROTATED.map(|rule| rule.with(Layout::InterleavedHeads(tower.heads), Precision::Any));
    projector.take("model.", &RULES, tower.blocks)?;
    projector.take("model.", &rotated, tower.blocks)?;
    Ok(None)
}

fn state(projector: &mut Projector, config: Config, vision: Config) -> Result<Tower> {
    vision.only("model_type", ["pixtral"])?;
    let tower =
        Tower { width: 1024, feed_forward: 4096, blocks: 24, heads: 16, epsilon: 1e-5 }.updated(vision)?;
    projector.state("vision", config, &tower)?;
    projector
        .state_patches(vision.size("image_size")?.unwrap_or(1024), vision.size("patch_size")?.unwrap_or(16));
    let activation = vision.choice("hidden_act", &[("silu", "clip.use_silu"), ("gelu", "clip.use_gelu")])?;
    projector.metadata.set("clip.projector_type", "pixtral");
    projector.metadata.set(activation.unwrap_or("clip.use_gelu"), true);
    Ok(tower)
}
