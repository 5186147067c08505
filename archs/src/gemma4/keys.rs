//! Gemma 4's hyperparameters, to and from GGUF keys. Defaults are llama.cpp's.

use denforge_formats::{Container, Metadata, Result, Tensor, Value, ValueType, ensure};

use super::{Gemma4, Kind, Layer};
use crate::config::{MAX_SIZE, head_shape, layer_count};
use crate::experts::Experts;
use crate::keys::{KeyWriter, Keys};
use crate::registry::Build;
use crate::rope::{DIVISORS_TENSOR, RopeConfig};

const PATTERN_KEY: &str = "attention.sliding_window_pattern";
const KV_HEADS_KEY: &str = "attention.head_count_kv";
const SHARERS_KEY: &str = "attention.shared_kv_layers";
const LAYER_INPUT_KEY: &str = "embedding_length_per_layer_input";
const CAP_KEY: &str = "final_logit_softcapping";
const DEFAULT_CAP: f32 = 30.0;

/// What follows the keys that sliding layers have their own values for.
fn suffix(slides: bool) -> &'static str {
    if slides { "_swa" } else { "" }
}

fn sizes(keys: Keys, key: &str, layers: usize) -> Result<Vec<usize>> {
    let sizes = keys.per_layer::<u32>(key, layers)?.ok_or_else(|| keys.missing(key))?;
    ensure!(
        sizes.iter().all(|&size| (1..=MAX_SIZE).contains(&(size as usize))),
        "{} has an impossible size",
        keys.full(key)
    );
    Ok(sizes.into_iter().map(|size| size as usize).collect())
}

fn kind(container: &Container, keys: Keys, pattern: &[bool], slides: bool) -> Result<Kind> {
    let own = |key: &str| format!("{key}{}", suffix(slides));
    let (kv_heads, first) =
        (sizes(keys, KV_HEADS_KEY, pattern.len())?, pattern.iter().position(|&kind| kind == slides));
    let shared = kv_heads[first.unwrap_or(0)];
    let is_even = kv_heads.iter().zip(pattern).all(|(&heads, &kind)| kind != slides || heads == shared);
    ensure!(
        is_even,
        "{} differs between layers of one kind, which is not implemented",
        keys.full(KV_HEADS_KEY)
    );
    let head_dim = keys.required_size(&own("attention.key_length"))?;
    for key in ["attention.value_length", "rope.dimension_count"].map(own) {
        ensure!(
            keys.size(&key)?.is_none_or(|size| size == head_dim),
            "{} differs from the key length",
            keys.full(&key)
        );
    }
    let mut rope = RopeConfig::plain(head_dim, keys.positive(&own("rope.freq_base"))?.unwrap_or(1e4));
    rope.divisors = container.tensors.get(DIVISORS_TENSOR).filter(|_| !slides).map(Tensor::to_f32);
    Ok(Kind {
        heads: head_shape(0, keys.required_size("attention.head_count")?, Some(shared), Some(head_dim))?,
        rope: rope.in_halves(head_dim)?,
        window: slides.then(|| keys.required_size("attention.sliding_window")).transpose()?,
        keys_are_values: first
            .is_some_and(|layer| !container.tensors.contains_key(&format!("blk.{layer}.attn_v.weight"))),
    })
}

pub fn from_container(container: &Container) -> Result<Gemma4> {
    let keys = Keys { metadata: &container.metadata, architecture: Gemma4::GGUF_NAME };
    keys.only("rope.scaling.factor", 1.0)?;
    let count = layer_count(keys.required_size("block_count")?)?;
    let pattern = keys.per_layer(PATTERN_KEY, count)?.ok_or_else(|| keys.missing(PATTERN_KEY))?;
    let layers = pattern.iter().zip(sizes(keys, "feed_forward_length", count)?);
    let is_sparse = container.tensors.contains_key("blk.0.ffn_gate_inp.weight");
    Ok(Gemma4 {
        width: keys.required_size("embedding_length")?,
        layers: layers.map(|(&slides, ffn_width)| Layer { slides, ffn_width }).collect(),
        full: kind(container, keys, &pattern, false)?,
        sliding: kind(container, keys, &pattern, true)?,
        first_sharer: count.saturating_sub(keys.size(SHARERS_KEY)?.unwrap_or(0)),
        layer_input: keys.size(LAYER_INPUT_KEY)?.unwrap_or(0),
        experts: is_sparse.then(|| Experts::from_keys(keys)).transpose()?,
        vocabulary: container.tensors.get("token_embd.weight").map_or(1, Tensor::rows),
        context: keys.required_size("context_length")?,
        epsilon: keys.required_positive("attention.layer_norm_rms_epsilon")?,
        logit_cap: if keys.get::<f32>(CAP_KEY)?.is_some() {
            keys.positive(CAP_KEY)?
        } else {
            Some(DEFAULT_CAP)
        },
        tied: !container.tensors.contains_key("output.weight"),
    })
}

/// One number, if it serves every layer.
fn per_layer(sizes: impl Iterator<Item = usize>) -> Value {
    let sizes: Vec<u32> = sizes.map(|size| size as u32).collect();
    if sizes.iter().all(|&size| size == sizes[0]) {
        sizes[0].into()
    } else {
        Value::array(ValueType::U32, sizes)
    }
}

pub fn to_metadata(model: &Gemma4) -> Metadata {
    let sizes = [
        ("block_count", model.layers.len()),
        ("context_length", model.context),
        ("embedding_length", model.width),
        (LAYER_INPUT_KEY, model.layer_input),
        ("vocab_size", model.vocabulary),
        ("attention.head_count", model.full.heads.heads),
        ("attention.sliding_window", model.sliding.window.unwrap_or(0)),
        (SHARERS_KEY, model.sharers().len()),
    ];
    let mut keys = KeyWriter::new(Gemma4::GGUF_NAME, &sizes);
    keys.set("feed_forward_length", per_layer(model.layers.iter().map(|layer| layer.ffn_width)));
    keys.set(KV_HEADS_KEY, per_layer((0..model.layers.len()).map(|layer| model.kind(layer).heads.kv_heads)));
    keys.set(PATTERN_KEY, Value::array(ValueType::Bool, model.layers.iter().map(|layer| layer.slides)));
    for (kind, suffix) in [(&model.full, suffix(false)), (&model.sliding, suffix(true))] {
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            keys.set(&format!("{key}{suffix}"), kind.heads.head_dim as u32);
        }
        keys.set(&format!("rope.freq_base{suffix}"), kind.rope.base);
    }
    keys.set("attention.layer_norm_rms_epsilon", model.epsilon);
    keys.set(CAP_KEY, model.logit_cap.unwrap_or(0.0));
    if let Some(experts) = model.experts {
        experts.write_keys(&mut keys);
    }
    keys.metadata
}
