//! Llama's hyperparameters, from config.json and to and from GGUF keys.

use denforge_formats::{Container, Metadata, Result, Tensor, ensure};

use super::Llama;
use super::tensors::{ATTENTION_STEMS, FFN_STEMS, SOURCE_EMBEDDING, SOURCE_HEAD};
use crate::Checkpoint;
use crate::config::{Config, head_shape, layer_count};
use crate::keys::{KeyWriter, Keys};
use crate::registry::Build;
use crate::rope::{DIVISORS_TENSOR, RopeConfig};

pub fn from_checkpoint(config: Config, checkpoint: &Checkpoint) -> Result<Llama> {
    config.only("hidden_act", &["silu".into(), "swish".into()])?;
    config.only("rope_interleaved", &[false.into()])?;
    for key in ["sliding_window", "num_local_experts"] {
        config.only(key, &[])?;
    }
    let width = config.required_size("hidden_size")?;
    let heads = config.required_size("num_attention_heads")?;
    let heads = head_shape(width, heads, config.size("num_key_value_heads")?, config.size("head_dim")?)?;
    let context = config.size("max_position_embeddings")?.unwrap_or(2048);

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
        tied: config.flag("tie_word_embeddings")? == Some(true)
            && checkpoint.repeats(SOURCE_HEAD, SOURCE_EMBEDDING),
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
    let heads = keys.head_shape(width)?;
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
    let sizes = [
        ("block_count", llama.layers),
        ("context_length", llama.context),
        ("embedding_length", llama.width),
        ("feed_forward_length", llama.ffn_width),
        ("vocab_size", llama.vocabulary),
    ];
    let mut keys = KeyWriter::new(Llama::GGUF_NAME, &sizes);
    keys.head_shape(llama.heads);
    keys.set("attention.layer_norm_rms_epsilon", llama.epsilon);
    llama.rope.write_keys(Llama::GGUF_NAME, &mut keys.metadata);
    keys.metadata
}
