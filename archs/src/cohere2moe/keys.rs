//! Cohere2-MoE's hyperparameters, to and from GGUF keys. Defaults are llama.cpp's.

use denforge_formats::{Container, Metadata, Result, Tensor, Value, ValueType, ensure};
use denforge_kernels::Gating;

use super::Cohere2Moe;
use super::tensors::OPTIONAL_DRAFT;
use crate::config::layer_count;
use crate::keys::{KeyWriter, Keys};
use crate::registry::Build;
use crate::rope::RopeConfig;

const PATTERN_KEY: &str = "attention.sliding_window_pattern";
/// What llama.cpp cannot compute has keys of our own, which only a `.den` gets.
const DENSE_ROPE_KEY: &str = "denforge.dense_rope";
const AVERAGED_KEY: &str = "denforge.shared_experts_averaged";

fn sliding_layers(keys: Keys, layers: usize) -> Result<Vec<bool>> {
    if let Some(Value::Array(..)) = keys.metadata.value(&keys.full(PATTERN_KEY)) {
        return keys.per_layer(PATTERN_KEY, layers).map(Option::unwrap_or_default);
    }
    let period = keys.get::<u32>(PATTERN_KEY)?.unwrap_or(4) as usize;
    Ok((0..layers).map(|layer| period == 0 || !layer.is_multiple_of(period)).collect())
}

pub fn from_container(container: &Container) -> Result<Cohere2Moe> {
    let keys = Keys { metadata: &container.metadata, architecture: Cohere2Moe::GGUF_NAME };
    let has = |layer: usize, stem: &str| {
        container.tensors.contains_key(&format!("blk.{layer}.nextn.{stem}.weight"))
    };
    let blocks = layer_count(keys.required_size("block_count")?)?;
    let layers = blocks.saturating_sub(keys.size("nextn_predict_layers")?.unwrap_or(0));
    ensure!(layers > 0, "{} leaves no other layers", keys.full("nextn_predict_layers"));
    let drafts = (layers..blocks).take_while(|&layer| has(layer, "eh_proj"));

    let (width, context) = (keys.required_size("embedding_length")?, keys.required_size("context_length")?);
    let heads = keys.head_shape(width)?;
    let rms_epsilon = keys.positive("attention.layer_norm_rms_epsilon")?;
    let dense_width = keys.required_size("feed_forward_length")?;
    Ok(Cohere2Moe {
        width,
        heads,
        vocabulary: container.tensors.get("token_embd.weight").map_or(1, Tensor::rows),
        context,
        epsilon: rms_epsilon.map_or_else(|| keys.required_positive("attention.layer_norm_epsilon"), Ok)?,
        centred: rms_epsilon.is_none(),
        rope: RopeConfig::from_keys(keys, heads.head_dim, context, None)?,
        window: keys.required_size("attention.sliding_window")?,
        sliding: sliding_layers(keys, layers)?,
        dense_layers: keys.size("leading_dense_block_count")?.unwrap_or(0),
        dense_width,
        dense_rope: keys.get(DENSE_ROPE_KEY)?.unwrap_or(true),
        experts: keys.required_size("expert_count")?,
        experts_used: keys.required_size("expert_used_count")?,
        expert_width: keys.size("expert_feed_forward_length")?.unwrap_or(dense_width),
        shared_experts: keys.size("expert_shared_count")?.unwrap_or(0),
        averaged: keys.get(AVERAGED_KEY)?.unwrap_or(true),
        gating: keys.gating()?.unwrap_or(Gating::Sigmoid),
        normalised: keys.get("expert_weights_norm")?.unwrap_or(false),
        routed_scale: keys.positive("expert_weights_scale")?.unwrap_or(1.0),
        logit_scale: keys.positive("logit_scale")?.unwrap_or(1.0),
        tied: !container.tensors.contains_key("output.weight"),
        drafts: drafts.map(|layer| OPTIONAL_DRAFT.map(|(stem, _)| has(layer, stem))).collect(),
    })
}

pub fn to_metadata(model: &Cohere2Moe, drafts: usize) -> Metadata {
    let sizes = [
        ("block_count", model.layers() + drafts),
        ("context_length", model.context),
        ("embedding_length", model.width),
        ("feed_forward_length", model.dense_width),
        ("vocab_size", model.vocabulary),
        ("attention.sliding_window", model.window),
        ("leading_dense_block_count", model.dense_layers),
        ("expert_count", model.experts),
        ("expert_used_count", model.experts_used),
        ("expert_feed_forward_length", model.expert_width),
    ];
    let mut keys = KeyWriter::new(Cohere2Moe::GGUF_NAME, &sizes);
    keys.head_shape(model.heads);
    keys.set(
        if model.centred { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" },
        model.epsilon,
    );
    let pattern = model.sliding.iter().copied().chain(std::iter::repeat_n(false, drafts));
    keys.set(PATTERN_KEY, Value::array(ValueType::Bool, pattern));
    keys.gating(model.gating);
    keys.set("expert_weights_norm", model.normalised);
    keys.set("logit_scale", model.logit_scale);
    model.rope.write_keys(Cohere2Moe::GGUF_NAME, &mut keys.metadata);
    if model.shared_experts > 0 {
        keys.set("expert_shared_count", model.shared_experts as u32);
        keys.set("expert_shared_feed_forward_length", (model.shared_experts * model.expert_width) as u32);
    }
    if model.routed_scale != 1.0 {
        keys.set("expert_weights_scale", model.routed_scale);
    }
    if drafts > 0 {
        keys.set("nextn_predict_layers", drafts as u32);
    }
    for (key, usual) in [(DENSE_ROPE_KEY, model.dense_rope), (AVERAGED_KEY, model.averaged)] {
        if !usual {
            keys.set(key, false);
        }
    }
    keys.metadata
}
