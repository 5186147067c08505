//! Qwen3.5's vision tower.

use denforge_formats::{Context, Result, Value, ValueType};
use serde_json::json;

use super::{Layout, Precision, Projector, Rule, Tower, rule};
use crate::config::Config;
use crate::params::check_layers;

const RULES: [Rule; 11] = [
    rule("patch_embed.proj", "v.patch_embd").with(Layout::Frame(0), Precision::Kernel),
    rule("pos_embed", "v.position_embd").exact(),
    rule("blocks.*.norm1", "v.blk.*.ln1"),
    rule("blocks.*.attn.qkv", "v.blk.*.attn_qkv"),
    rule("blocks.*.attn.proj", "v.blk.*.attn_out"),
    rule("blocks.*.norm2", "v.blk.*.ln2"),
    rule("blocks.*.mlp.linear_fc1", "v.blk.*.ffn_up"),
    rule("blocks.*.mlp.linear_fc2", "v.blk.*.ffn_down"),
    rule("merger.norm", "v.post_ln"),
    rule("merger.linear_fc1", "mm.0"),
    rule("merger.linear_fc2", "mm.2"),
];

/// It has no usual colours: transformers' defaults are not those of the releases.
pub fn describe(projector: &mut Projector, config: Config, vision: Config) -> Result<Option<[f32; 2]>> {
    let mut state = || {
        vision.only("hidden_act", ["gelu_pytorch_tanh"])?;
        vision.only("deepstack_visual_indexes", [json!([])])?;
        let size = |key: &str, default: usize| Ok(vision.size(key)?.unwrap_or(default));
        let tower = Tower {
            width: size("hidden_size", 1152)?,
            feed_forward: size("intermediate_size", 4304)?,
            blocks: check_layers(size("depth", 27)?)?,
            heads: size("num_heads", 16)?,
            epsilon: 1e-6,
        };
        projector.state("vision", config, &tower)?;
        let patch = size("patch_size", 16)?;
        let keys = &mut projector.metadata;
        keys.set("clip.projector_type", "qwen3vl_merger");
        keys.set("clip.use_gelu", true);
        keys.set("clip.vision.image_size", (size("num_position_embeddings", 2304)?.isqrt() * patch) as u32);
        keys.set("clip.vision.patch_size", patch as u32);
        keys.set("clip.vision.spatial_merge_size", size("spatial_merge_size", 2)? as u32);
        keys.set("clip.vision.is_deepstack_layers", Value::array(ValueType::Bool, vec![false; tower.blocks]));
        Ok(tower.blocks)
    };
    let blocks = state().within("vision_config")?;
    projector.take("model.visual.", &RULES, blocks)?;
    Ok(None)
}
