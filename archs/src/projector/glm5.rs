//! GLM-5.3-Flash's vision tower.

use denforge_formats::{Context, Result};

use super::{Layout, Precision, Projector, Rule, Tower, rule};
use crate::config::Config;

const RULES: [Rule; 17] = [
    rule("patch_embed.proj", "v.patch_embd").with(Layout::Frame(0), Precision::Kernel),
    rule("blocks.*.norm1", "v.blk.*.ln1"),
    rule("blocks.*.attn.qkv", "v.blk.*.attn_qkv"),
    rule("blocks.*.attn.q_norm", "v.blk.*.attn_q_norm"),
    rule("blocks.*.attn.k_norm", "v.blk.*.attn_k_norm"),
    rule("blocks.*.attn.proj", "v.blk.*.attn_out"),
    rule("blocks.*.norm2", "v.blk.*.ln2"),
    rule("blocks.*.mlp.gate_proj", "v.blk.*.ffn_gate"),
    rule("blocks.*.mlp.up_proj", "v.blk.*.ffn_up"),
    rule("blocks.*.mlp.down_proj", "v.blk.*.ffn_down"),
    rule("post_layernorm", "v.post_ln"),
    rule("downsample", "mm.patch_merger").with(Layout::Same, Precision::Kernel),
    rule("merger.proj", "mm.model.fc"),
    rule("merger.post_projection_norm", "mm.post_norm"),
    rule("merger.gate_proj", "mm.gate"),
    rule("merger.up_proj", "mm.up"),
    rule("merger.down_proj", "mm.down"),
];

pub fn describe(projector: &mut Projector, config: Config, vision: Config) -> Result<Option<[f32; 2]>> {
    let blocks = state(projector, config, vision).within("vision_config")?;
    let preprocessing = &projector.preprocessing;
    let side =
        preprocessing.size("patch_size")?.unwrap_or(14) * preprocessing.size("merge_size")?.unwrap_or(2);
    for bound in ["min", "max"] {
        if let Some(tokens) = preprocessing.size(&format!("{bound}_image_tokens"))? {
            let pixels = tokens.saturating_mul(side).saturating_mul(side);
            projector.metadata.set(format!("clip.vision.image_{bound}_pixels"), pixels as u32);
        }
    }
    projector.take("model.visual.", &RULES, blocks)?;
    Ok(None)
}

/// Gives the number of blocks.
fn state(projector: &mut Projector, config: Config, vision: Config) -> Result<usize> {
    vision.only("hidden_act", ["silu"])?;
    let tower =
        Tower { width: 1024, feed_forward: 4096, blocks: 24, heads: 16, epsilon: 1e-5 }.updated(vision)?;
    projector.state("vision", config, &tower)?;
    projector
        .state_patches(vision.size("image_size")?.unwrap_or(336), vision.size("patch_size")?.unwrap_or(14));
    let keys = &mut projector.metadata;
    keys.set("clip.projector_type", "glm5v");
    keys.set("clip.use_silu", true);
    keys.set("clip.vision.spatial_merge_size", vision.size("spatial_merge_size")?.unwrap_or(2) as u32);
    keys.set("clip.vision.swiglu_clamp", vision.positive("swiglu_limit")?.unwrap_or(10.0));
    Ok(tower.blocks)
}
