//! Qwen3.5's hyperparameters, from config.json. Defaults are transformers'.

use denforge_formats::{Result, ensure, invalid};
use denforge_kernels::DeltaShape;

use super::{Qwen35, Sections, recurrent_layers};
use crate::config::{Config, head_shape, layer_count};
use crate::experts::Experts;
use crate::rope::RopeConfig;
use crate::{Checkpoint, multimodal};

fn refuse_other_models(config: Config) -> Result<()> {
    for key in ["hidden_act", "output_gate_type"] {
        config.only(key, &["silu".into(), "swish".into()])?;
    }
    for (key, value) in [("attention_bias", false), ("attn_output_gate", true), ("norm_topk_prob", true)] {
        config.only(key, &[value.into()])?;
    }
    Ok(())
}

fn sections(config: Config) -> Result<Sections> {
    let Some(counts) = RopeConfig::section(config)?.1.list("mrope_section")? else {
        return Ok(Sections::DEFAULT);
    };
    Sections::from_list(counts.iter().map(|count| count.as_u64().map(|count| count as usize)))
        .ok_or_else(|| invalid!("mrope_section must be a list of three whole numbers; correct it"))
}

pub fn from_checkpoint(outer: Config, checkpoint: &Checkpoint) -> Result<Qwen35> {
    let config = multimodal::text_config(outer)?;
    refuse_other_models(config)?;
    let is_sparse = outer.architecture_name()?.is_some_and(|name| name.to_lowercase().contains("moe"));
    let size = |key, default| config.size(key).map(|size| size.unwrap_or(default));
    let (width, layers) =
        (config.required_size("hidden_size")?, layer_count(config.required_size("num_hidden_layers")?)?);
    let heads = head_shape(
        width,
        config.required_size("num_attention_heads")?,
        Some(config.required_size("num_key_value_heads")?),
        Some(size("head_dim", 256)?),
    )?;
    let context = size("max_position_embeddings", 32768)?;
    let rope = RopeConfig::from_partial_config(
        config,
        (heads.head_dim, 0.25),
        context,
        &["mrope_section", "mrope_interleaved"],
    )?;
    ensure!(
        rope.divisors.is_none(),
        "this rope scaling is not implemented for Qwen3.5; use none, linear, or yarn with its default betas"
    );
    let kinds = [("linear_attention", true), ("full_attention", false)];
    let regular = recurrent_layers(layers, size("full_attention_interval", 4)?);
    Ok(Qwen35 {
        width,
        heads,
        delta: DeltaShape {
            key_heads: size("linear_num_key_heads", 16)?,
            value_heads: size("linear_num_value_heads", 32)?,
            key_dim: size("linear_key_head_dim", 128)?,
            value_dim: size("linear_value_head_dim", 128)?,
        },
        taps: size("linear_conv_kernel_dim", 4)?,
        recurrent: config.per_layer("layer_types", layers, &kinds)?.unwrap_or(regular),
        ffn_width: config.required_size(if is_sparse {
            "shared_expert_intermediate_size"
        } else {
            "intermediate_size"
        })?,
        experts: is_sparse.then(|| Experts::from_config(config, "num_experts_per_tok")).transpose()?,
        vocabulary: config.required_size("vocab_size")?,
        context,
        epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
        rope,
        sections: sections(config)?,
        tied: multimodal::is_tied(outer, checkpoint, false)?,
        drafts: checkpoint.has("mtp.fc.weight"),
    })
}
