//! The vision tower of Qwen3-VL, which later Qwens have without its deep stack.

use denforge_formats::{Context, Result, Value, ValueType, ensure};

use super::{Layout, Precision, Projector, Rule, Tower, rule};
use crate::config::Config;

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
const DEEPSTACK: &str = "deepstack_visual_indexes";
const DEEPSTACK_RULES: [Rule; 3] =
    [rule("norm", "norm"), rule("linear_fc1", "fc1"), rule("linear_fc2", "fc2")];

/// It has no usual colours: transformers' defaults are not those of the releases.
pub fn describe(projector: &mut Projector, config: Config, vision: Config) -> Result<Option<[f32; 2]>> {
    let has_deepstack = projector.checkpoint.family.gguf_name.starts_with("qwen3vl");
    let mut state = || {
        vision.only("hidden_act", ["gelu_pytorch_tanh"])?;
        let tower = Tower { width: 1152, feed_forward: 4304, blocks: 27, heads: 16, epsilon: 1e-6 }
            .updated(vision)?;
        let deepstack = if has_deepstack { deepstack_layers(vision)? } else { vision.numbers(DEEPSTACK)? };
        ensure!(
            deepstack.is_sorted_by(|a, b| a < b)
                && deepstack.iter().all(|&block| has_deepstack && block < tower.blocks),
            "{DEEPSTACK} does not fit the model; correct it"
        );
        projector.state("vision", config, &tower)?;
        let size = |key: &str, default: usize| vision.size(key).map(|size| size.unwrap_or(default));
        let patch = size("patch_size", 16)?;
        projector.state_patches(size("num_position_embeddings", 2304)?.isqrt() * patch, patch);
        let keys = &mut projector.metadata;
        keys.set("clip.projector_type", "qwen3vl_merger");
        keys.set("clip.use_gelu", true);
        keys.set("clip.vision.spatial_merge_size", size("spatial_merge_size", 2)? as u32);
        let is_stacked = (0..tower.blocks).map(|block| deepstack.contains(&block));
        keys.set("clip.vision.is_deepstack_layers", Value::array(ValueType::Bool, is_stacked));
        Ok((tower.blocks, deepstack))
    };
    let (blocks, deepstack) = state().within("vision_config")?;
    projector.take("model.visual.", &RULES, blocks)?;
    for (index, block) in deepstack.into_iter().enumerate() {
        for rule in &DEEPSTACK_RULES {
            let source = format!("model.visual.deepstack_merger_list.{index}.{}", rule.source);
            projector.take_module(&source, &format!("v.deepstack.{block}.{}", rule.name), rule)?;
        }
    }
    Ok(None)
}

/// The blocks whose features also go to the text model's first layers.
pub fn deepstack_layers(vision: Config) -> Result<Vec<usize>> {
    if vision.mentions(DEEPSTACK) { vision.numbers(DEEPSTACK) } else { Ok(vec![8, 16, 24]) }
}
