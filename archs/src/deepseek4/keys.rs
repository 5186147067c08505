//! DeepSeek V4's hyperparameters, to and from GGUF keys.

use denforge_formats::{Container, Metadata, Result, Tensor, Value, ValueType, bail, ensure};
use denforge_kernels::{Gating, HeadShape, STREAMS};

use super::{DeepSeek4, Draft, Layer, Mixer, Yarn};
use crate::config::layer_count;
use crate::keys::{KeyWriter, Keys};
use crate::registry::Build;
use crate::rope::{Ramp, STANDARD_RAMP};

const RATIOS_KEY: &str = "attention.compress_ratios";
const LIMIT_KEYS: [&str; 2] = ["swiglu_clamp_exp", "swiglu_clamp_shexp"];

/// The model's layers, and the first draft block's.
fn layers(container: &Container, keys: Keys) -> Result<(Vec<Layer>, Option<Layer>)> {
    let count = layer_count(keys.required_size("block_count")?)?;
    // ds4's files declare a draft block that they neither hold nor count.
    let main = count.saturating_sub(keys.size("nextn_predict_layers")?.unwrap_or(0));
    let drafts = main < count && container.tensors.contains_key(&format!("blk.{main}.nextn.eh_proj.weight"));
    let ratios = keys.per_layer::<u32>(RATIOS_KEY, count)?.ok_or_else(|| keys.missing(RATIOS_KEY))?;
    let routed = keys.per_layer::<f32>(LIMIT_KEYS[0], count)?.ok_or_else(|| keys.missing(LIMIT_KEYS[0]))?;
    let shared = keys.per_layer(LIMIT_KEYS[1], count)?.unwrap_or_else(|| routed.clone());
    let layer = |index: usize| Layer {
        ratio: ratios[index] as usize,
        limits: [routed[index], shared[index]].map(|limit| if limit > 1e-6 { limit } else { f32::INFINITY }),
    };
    let draft = drafts.then(|| layer(main)).filter(|layer| layer.ratio == 0);
    Ok(((0..if drafts { main } else { count }).map(layer).collect(), draft))
}

fn yarn(keys: Keys, context: usize) -> Result<Option<Yarn>> {
    let factor = keys.positive("rope.scaling.factor")?.unwrap_or(1.0);
    match keys.get("rope.scaling.type")? {
        Some("none") => Ok(None),
        None | Some("linear") if factor == 1.0 => Ok(None),
        // ds4's own reader takes a factor for YaRN without asking the type.
        None | Some("yarn") => Ok(Some(Yarn {
            factor,
            original_context: keys.size("rope.scaling.original_context_length")?.unwrap_or(context),
            ramp: Ramp {
                beta_fast: keys.positive("rope.scaling.yarn_beta_fast")?.unwrap_or(STANDARD_RAMP.beta_fast),
                beta_slow: keys.positive("rope.scaling.yarn_beta_slow")?.unwrap_or(STANDARD_RAMP.beta_slow),
                truncate: true,
            },
        })),
        Some(other) => bail!("{} = {other} is not implemented", keys.full("rope.scaling.type")),
    }
}

pub fn from_container(container: &Container) -> Result<DeepSeek4> {
    let keys = Keys { metadata: &container.metadata, architecture: DeepSeek4::GGUF_NAME };
    let size = |key| keys.required_size(key);
    for (key, only) in [("hyper_connection.count", STREAMS), ("attention.head_count_kv", 1)] {
        ensure!(
            keys.size(key)?.is_none_or(|size| size == only),
            "{} other than {only} is not implemented",
            keys.full(key)
        );
    }
    let (context, width) = (size("context_length")?, size("embedding_length")?);
    let ((layers, draft), mixer) = (layers(container, keys)?, Mixer::from_keys(keys, width)?);
    Ok(DeepSeek4 {
        layers,
        draft: draft.map(|layer| Draft { layer, mixer }),
        width,
        vocabulary: container.tensors.get("token_embd.weight").map_or(1, Tensor::rows),
        context,
        epsilon: keys.required_positive("attention.layer_norm_rms_epsilon")?,
        heads: size("attention.head_count")?,
        head_dim: size("attention.key_length")?,
        rope_dim: size("rope.dimension_count")?,
        query_rank: size("attention.q_lora_rank")?,
        output_groups: size("attention.output_group_count")?,
        output_rank: size("attention.output_lora_rank")?,
        window: size("attention.sliding_window")?,
        rope_base: keys.positive("rope.freq_base")?.unwrap_or(10_000.0),
        compressed_rope_base: keys.required_positive("attention.compress_rope_freq_base")?,
        yarn: yarn(keys, context)?,
        index_heads: size("attention.indexer.head_count")?,
        index_head_dim: size("attention.indexer.key_length")?,
        index_top_k: size("attention.indexer.top_k")?,
        experts: size("expert_count")?,
        experts_used: size("expert_used_count")?,
        expert_width: size("expert_feed_forward_length")?,
        shared_experts: size("expert_shared_count")?,
        hash_layers: keys.size("hash_layer_count")?.unwrap_or(0),
        gating: keys.gating()?.unwrap_or(Gating::SqrtSoftplus),
        normalised: keys.get("expert_weights_norm")?.unwrap_or(true),
        routed_scale: keys.positive("expert_weights_scale")?.unwrap_or(1.0),
        sinkhorn_iterations: size("hyper_connection.sinkhorn_iterations")?,
        sinkhorn_epsilon: keys.positive("hyper_connection.epsilon")?.unwrap_or(0.0),
    })
}

pub fn to_metadata(model: &DeepSeek4, draft: Option<&Draft>) -> Metadata {
    let blocks = || model.layers.iter().chain(draft.map(|draft| &draft.layer));
    let sizes = [
        ("block_count", blocks().count()),
        ("context_length", model.context),
        ("embedding_length", model.width),
        ("embedding_length_out", STREAMS * model.width),
        ("vocab_size", model.vocabulary),
        ("hash_layer_count", model.hash_layers),
        ("attention.q_lora_rank", model.query_rank),
        ("attention.sliding_window", model.window),
        ("attention.output_group_count", model.output_groups),
        ("attention.output_lora_rank", model.output_rank),
        ("attention.indexer.head_count", model.index_heads),
        ("attention.indexer.key_length", model.index_head_dim),
        ("attention.indexer.top_k", model.index_top_k),
        ("rope.dimension_count", model.rope_dim),
        ("expert_count", model.experts),
        ("expert_used_count", model.experts_used),
        ("expert_shared_count", model.shared_experts),
        ("expert_feed_forward_length", model.expert_width),
        ("hyper_connection.count", STREAMS),
        ("hyper_connection.sinkhorn_iterations", model.sinkhorn_iterations),
    ];
    let mut keys = KeyWriter::new(DeepSeek4::GGUF_NAME, &sizes);
    keys.head_shape(HeadShape { heads: model.heads, kv_heads: 1, head_dim: model.head_dim });
    keys.gating(model.gating);
    keys.set("expert_weights_norm", model.normalised);
    keys.set("expert_weights_scale", model.routed_scale);
    keys.set("attention.layer_norm_rms_epsilon", model.epsilon);
    keys.set("hyper_connection.epsilon", model.sinkhorn_epsilon);
    keys.set("rope.freq_base", model.rope_base);
    keys.set("attention.compress_rope_freq_base", model.compressed_rope_base);
    keys.set(RATIOS_KEY, Value::array(ValueType::I32, blocks().map(|layer| layer.ratio as i32)));
    for (index, key) in LIMIT_KEYS.into_iter().enumerate() {
        let limits = blocks().map(|layer| layer.limits[index]);
        keys.set(
            key,
            Value::array(ValueType::F32, limits.map(|limit| if limit.is_finite() { limit } else { 0.0 })),
        );
    }
    if let Some(Yarn { factor, original_context, ramp }) = model.yarn {
        keys.set("rope.scaling.type", "yarn");
        keys.set("rope.scaling.factor", factor);
        keys.set("rope.scaling.original_context_length", original_context as u32);
        keys.set("rope.scaling.yarn_beta_fast", ramp.beta_fast);
        keys.set("rope.scaling.yarn_beta_slow", ramp.beta_slow);
    }
    if let Some(draft) = draft {
        keys.set("nextn_predict_layers", 1_u32);
        draft.mixer.iter().for_each(|mixer| mixer.write_keys(&mut keys));
    }
    keys.metadata
}
