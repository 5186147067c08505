//! Muse Glimmer's vision tower.

use denforge_formats::{Context, Result};

use super::{Layout, Precision, Projector, Rule, Tower, rule};
use crate::config::Config;

const RULES: [Rule; 13] = [
    rule("vision_tower.patch_embedder.patch_embedding", "v.patch_embd")
        .with(Layout::SummedFrames, Precision::Kernel),
    rule("vision_tower.patch_embedder.position_embedding_table", "v.position_embd").exact(),
    rule("vision_tower.ln_pre", "v.pre_ln"),
    rule("vision_tower.layers.*.norm1", "v.blk.*.ln1"),
    rule("vision_tower.layers.*.attn.v_proj", "v.blk.*.attn_v"),
    rule("vision_tower.layers.*.attn.proj", "v.blk.*.attn_out"),
    rule("vision_tower.layers.*.norm2", "v.blk.*.ln2"),
    rule("vision_tower.layers.*.mlp.fc1", "v.blk.*.ffn_up"),
    rule("vision_tower.layers.*.mlp.fc2", "v.blk.*.ffn_down"),
    rule("vision_tower.ln_post", "v.post_ln"),
    rule("vision_adapter.fc1", "mm.0"),
    rule("vision_adapter.fc2", "mm.1"),
    rule("vision_projection", "mm.2"),
];

const ROTATED: [Rule; 2] = [
    rule("vision_tower.layers.*.attn.q_proj", "v.blk.*.attn_q"),
    rule("vision_tower.layers.*.attn.k_proj", "v.blk.*.attn_k"),
];

pub fn describe(projector: &mut Projector, config: Config, vision: Config) -> Result<Option<[f32; 2]>> {
    config.only("projector_hidden_act", ["gelu"])?;
    let tower = state(projector, config, vision).within("vision_config")?;
    let rotated = ROTATED.map(|rule| rule.with(Layout::InterleavedHeads(tower.heads), Precision::Any));
    projector.take("model.", &RULES, tower.blocks)?;
    projector.take("model.", &rotated, tower.blocks)?;
    Ok(None)
}

fn state(projector: &mut Projector, config: Config, vision: Config) -> Result<Tower> {
    vision.only("hidden_act", ["gelu"])?;
    vision.only("patch_temporal", [2])?;
    let tower =
        Tower { width: 1536, feed_forward: 8960, blocks: 50, heads: 16, epsilon: 1e-5 }.updated(vision)?;
    projector.state("vision", config, &tower)?;
    let size = |key: &str, default: usize| vision.size(key).map(|size| size.unwrap_or(default));
    let patch = size("patch_size", 14)?;
    let merged = size("merge_size", 2)?;
    projector.state_patches((size("pos_emb_height", 32)? * patch).saturating_mul(merged), patch);
    projector.metadata.set("clip.vision.projector_type", "muse-glimmer");
    projector.metadata.set("clip.vision.spatial_merge_size", merged as u32);
    Ok(tower)
}
