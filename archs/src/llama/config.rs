//! The hyperparameters of Llama and its variations, from config.json.

use denforge_formats::Result;
use denforge_kernels::Pairing;

use super::tensors::{SOURCE_EMBEDDING, SOURCE_HEAD};
use super::{Decoder, Variation};
use crate::Checkpoint;
use crate::config::{Config, head_shape, layer_count};
use crate::experts::Experts;
use crate::rope::RopeConfig;

fn experts(config: Config, is_sparse: bool) -> Result<Option<Experts>> {
    if !is_sparse {
        return config.only("num_local_experts", &[]).map(|()| None);
    }
    let mut experts = Experts::from_config(config, "num_experts_per_tok")?;
    experts.normalised = config.flag("norm_topk_prob")? == Some(true);
    Ok(Some(experts))
}

pub fn from_checkpoint<V: Variation>(config: Config, checkpoint: &Checkpoint) -> Result<Decoder> {
    config.only("hidden_act", &["silu".into(), "swish".into()])?;
    config.only("rope_interleaved", &[false.into()])?;
    let experts = experts(config, V::SPARSE)?;
    let (width, heads) = (config.required_size("hidden_size")?, config.required_size("num_attention_heads")?);
    let heads = head_shape(
        width,
        heads,
        config.size("num_key_value_heads")?,
        config.size("head_dim")?.or(V::HEAD_DIM),
    )?;
    let context = config.size("max_position_embeddings")?.unwrap_or(V::CONTEXT);
    let windows = V::windows(config, layer_count(config.required_size("num_hidden_layers")?)?)?;
    let rope = RopeConfig::from_config(config, heads.head_dim, context)?;
    Ok(Decoder {
        width,
        heads,
        biased: V::biased(config)?,
        // A window that holds the whole context hides nothing.
        windows: windows.into_iter().map(|window| window.filter(|&window| window < context)).collect(),
        head_norms: V::HEAD_NORMS,
        ffn_width: experts
            .map_or_else(|| config.required_size("intermediate_size"), |experts| Ok(experts.width))?,
        experts,
        vocabulary: config.required_size("vocab_size")?,
        context,
        epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
        rope: if V::PAIRING == Pairing::Halves { rope.in_halves(heads.head_dim)? } else { rope },
        tied: config.flag("tie_word_embeddings")? == Some(true)
            && checkpoint.repeats(SOURCE_HEAD, SOURCE_EMBEDDING),
    })
}
