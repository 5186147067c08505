//! Kimi K2.5's vision tower.

use denforge_formats::{Context, Result};

use super::{Layout, Precision, Projector, Rule, Tower, rule};
use crate::config::Config;

const RULES: [Rule; 11] = [
    rule("vision_tower.patch_embed.proj", "v.patch_embd").with(Layout::Same, Precision::Kernel),
    rule("vision_tower.patch_embed.pos_emb", "v.position_embd").exact(),
    rule("vision_tower.encoder.blocks.*.norm0", "v.blk.*.ln1"),
    rule("vision_tower.encoder.blocks.*.wo", "v.blk.*.attn_out"),
    rule("vision_tower.encoder.blocks.*.norm1", "v.blk.*.ln2"),
    rule("vision_tower.encoder.blocks.*.mlp.fc0", "v.blk.*.ffn_up"),
    rule("vision_tower.encoder.blocks.*.mlp.fc1", "v.blk.*.ffn_down"),
    rule("vision_tower.encoder.final_layernorm", "v.post_ln"),
    rule("mm_projector.pre_norm", "mm.input_norm"),
    rule("mm_projector.proj.0", "mm.1"),
    rule("mm_projector.proj.2", "mm.2"),
];

/// The fewest patches that llama.cpp makes of an image.
const LEAST_PATCHES: usize = 8;

pub fn describe(projector: &mut Projector, config: Config, vision: Config) -> Result<Option<[f32; 2]>> {
    let most_patches = projector.preprocessing.size("in_patch_limit")?.unwrap_or(16_384);
    let tower = state(projector, config, vision, most_patches).within("vision_config")?;
    let qkv = rule("vision_tower.encoder.blocks.*.wqkv", "v.blk.*.attn_qkv");
    projector.take("model.", &RULES, tower.blocks)?;
    projector.take("model.", &[qkv.with(Layout::SortedPairs(tower.heads), Precision::Any)], tower.blocks)?;
    Ok(None)
}

fn state(projector: &mut Projector, config: Config, vision: Config, most_patches: usize) -> Result<Tower> {
    vision.only("projector_hidden_act", ["gelu"])?;
    vision.only("norm_type", ["layernorm"])?;
    let epsilon = vision.positive("projector_ln_eps")?.unwrap_or(1e-5);
    let tower = Tower { width: 1152, feed_forward: 4304, blocks: 27, heads: 16, epsilon }.updated(vision)?;
    projector.state("vision", config, &tower)?;
    let patch = vision.size("patch_size")?.unwrap_or(14);
    let rows = vision.first(&["init_pos_emb_height", "pos_emb_height"], Config::size)?.unwrap_or(64);
    projector.state_patches(rows * patch, patch);
    let merged = vision.numbers("merge_kernel_size")?.first().copied().unwrap_or(2);
    let keys = &mut projector.metadata;
    keys.set("clip.projector_type", "kimik25");
    keys.set("clip.use_gelu", true);
    keys.set("clip.vision.projector.scale_factor", merged as u32);
    for (bound, patches) in [("min", LEAST_PATCHES), ("max", most_patches)] {
        keys.set(format!("clip.vision.image_{bound}_pixels"), patches.saturating_mul(patch * patch) as u32);
    }
    Ok(tower)
}
