//! Llama's hyperparameters, from config.json and to and from GGUF keys.

use denforge_formats::safetensors::Shards;
use denforge_formats::{Container, Metadata, Result, Tensor, ensure};
use denforge_kernels::HeadShape;

use super::Llama;
use super::tensors::{ATTENTION_STEMS, FFN_STEMS, SOURCE_EMBEDDING, SOURCE_HEAD};
use crate::config::{Config, Keys};
use crate::registry::Build;
use crate::rope::{DIVISORS_TENSOR, RopeConfig};

const MAX_LAYERS: usize = 4096;
const MAX_HEAD_DIM: usize = 4096;

fn head_shape(
    width: usize,
    heads: usize,
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
) -> Result<HeadShape> {
    let (kv_heads, head_dim) = (kv_heads.unwrap_or(heads), head_dim.unwrap_or(width / heads));
    ensure!(
        heads.is_multiple_of(kv_heads),
        "{heads} attention heads cannot share {kv_heads} key-value heads evenly"
    );
    ensure!(
        (2..=MAX_HEAD_DIM).contains(&head_dim) && head_dim.is_multiple_of(2),
        "the head size is {head_dim}, but must be even and at most {MAX_HEAD_DIM}"
    );
    Ok(HeadShape { heads, kv_heads, head_dim })
}

fn layer_count(layers: usize) -> Result<usize> {
    ensure!(layers <= MAX_LAYERS, "{layers} layers are over the limit of {MAX_LAYERS}");
    Ok(layers)
}

pub fn from_checkpoint(config: Config, shards: &Shards) -> Result<Llama> {
    config.only("hidden_act", &["silu".into(), "swish".into()])?;
    config.only("rope_interleaved", &[false.into()])?;
    for key in ["sliding_window", "quantization_config", "num_local_experts"] {
        config.only(key, &[])?;
    }
    let width = config.required_size("hidden_size")?;
    let heads = config.required_size("num_attention_heads")?;
    let heads = head_shape(width, heads, config.size("num_key_value_heads")?, config.size("head_dim")?)?;
    let context = config.size("max_position_embeddings")?.unwrap_or(2048);

    // As in transformers, a stored head that differs from the embedding outranks the config.
    let distinct_head = shards.get(SOURCE_HEAD)?.is_some_and(|head| {
        shards.get(SOURCE_EMBEDDING).ok().flatten().is_none_or(|embedding| embedding.data() != head.data())
    });
    let mut biased = Vec::new();
    for (key, stems) in [("attention_bias", ATTENTION_STEMS.as_slice()), ("mlp_bias", &FFN_STEMS)] {
        if config.flag(key)? == Some(true) {
            biased.extend(stems);
        }
    }
    Ok(Llama {
        layers: layer_count(config.required_size("num_hidden_layers")?)?,
        width,
        ffn_width: config.required_size("intermediate_size")?,
        heads,
        vocabulary: config.required_size("vocab_size")?,
        context,
        epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
        rope: RopeConfig::from_config(config, heads.head_dim, context)?,
        tied: config.flag("tie_word_embeddings")? == Some(true) && !distinct_head,
        biased,
    })
}

pub fn from_container(container: &Container) -> Result<Llama> {
    let keys = Keys { metadata: &container.metadata, architecture: Llama::GGUF_NAME };
    let tensor = |name: &str| container.tensors.get(name);
    ensure!(
        keys.size("expert_count")?.is_none(),
        "Llama with experts ({}) is not implemented",
        keys.full("expert_count")
    );
    let width = keys.required_size("embedding_length")?;
    let heads = keys.required_size("attention.head_count")?;
    let heads =
        head_shape(width, heads, keys.size("attention.head_count_kv")?, keys.size("attention.key_length")?)?;
    let value_length = keys.size("attention.value_length")?.unwrap_or(heads.head_dim);
    ensure!(
        value_length == heads.head_dim,
        "{} differs from the key length",
        keys.full("attention.value_length")
    );
    let context = keys.required_size("context_length")?;
    let stems = ATTENTION_STEMS.into_iter().chain(FFN_STEMS);
    Ok(Llama {
        layers: layer_count(keys.required_size("block_count")?)?,
        width,
        ffn_width: keys.required_size("feed_forward_length")?,
        heads,
        vocabulary: keys.size("vocab_size")?.or(tensor("token_embd.weight").map(Tensor::rows)).unwrap_or(1),
        context,
        epsilon: container.metadata.require(&keys.full("attention.layer_norm_rms_epsilon"))?,
        rope: RopeConfig::from_keys(
            keys,
            heads.head_dim,
            context,
            tensor(DIVISORS_TENSOR).map(Tensor::to_f32),
        )?,
        tied: tensor("output.weight").is_none(),
        biased: stems.filter(|stem| tensor(&format!("blk.0.{stem}.bias")).is_some()).collect(),
    })
}

pub fn to_metadata(llama: &Llama) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Llama::GGUF_NAME);
    for (key, size) in [
        ("block_count", llama.layers),
        ("context_length", llama.context),
        ("embedding_length", llama.width),
        ("feed_forward_length", llama.ffn_width),
        ("vocab_size", llama.vocabulary),
        ("attention.head_count", llama.heads.heads),
        ("attention.head_count_kv", llama.heads.kv_heads),
        ("attention.key_length", llama.heads.head_dim),
        ("attention.value_length", llama.heads.head_dim),
    ] {
        metadata.set(format!("llama.{key}"), size as u32);
    }
    metadata.set("llama.attention.layer_norm_rms_epsilon", llama.epsilon);
    llama.rope.write_keys(Llama::GGUF_NAME, &mut metadata);
    metadata
}
