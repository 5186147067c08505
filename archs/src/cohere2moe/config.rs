//! Cohere2-MoE's hyperparameters, from config.json. Defaults are transformers'.

use denforge_formats::{Result, ensure};
use denforge_kernels::Gating;

use super::Cohere2Moe;
use super::tensors::{OPTIONAL_DRAFT, SOURCE_EMBEDDING, SOURCE_HEAD};
use crate::Checkpoint;
use crate::config::{Config, SLIDING_KINDS, head_shape, layer_count};
use crate::rope::RopeConfig;

fn refuse_other_models(config: Config, checkpoint: &Checkpoint) -> Result<()> {
    config.only("hidden_act", &["silu".into(), "swish".into()])?;

    for (key, value) in [("use_parallel_block", true), ("use_gated_activation", true), ("use_qk_norm", false)]
    {
        config.only(key, &[value.into()])?;
    }
    for (name, stored) in checkpoint.names().filter(|(name, _)| name.ends_with(".bias")) {
        let is_zero = checkpoint.load(name)?.to_f32().iter().all(|&value| value == 0.0);
        ensure!(
            is_zero,
            "{stored} is not zero, and attention_bias is not implemented; use a model without it"
        );
    }
    Ok(())
}

fn dense_layers(config: Config, layers: usize) -> Result<usize> {
    let Some(dense) = config.per_layer("mlp_layer_types", layers, &[("dense", true), ("sparse", false)])?
    else {
        return Ok(config.count("first_k_dense_replace")?.unwrap_or(0).min(layers));
    };
    let leading = dense.iter().take_while(|&&dense| dense).count();
    ensure!(
        !dense[leading..].contains(&true),
        "mlp_layer_types has a dense layer after a sparse one, which GGUF's keys cannot express and llama.cpp \
         would not compute; use a model whose dense layers come first"
    );
    Ok(leading)
}

pub fn from_checkpoint(config: Config, checkpoint: &Checkpoint) -> Result<Cohere2Moe> {
    refuse_other_models(config, checkpoint)?;
    let layers = layer_count(config.required_size("num_hidden_layers")?)?;
    let (width, heads) = (config.required_size("hidden_size")?, config.required_size("num_attention_heads")?);
    let head_dim = config.size("head_dim")?.unwrap_or(128);
    let context = config.size("max_position_embeddings")?.unwrap_or(8192);
    let rope = RopeConfig::from_config(config, head_dim, context)?;
    ensure!(rope.is_plain(), "rope_scaling is not implemented for Cohere2-MoE; use a model without it");

    let prefix = config.count("first_k_dense_replace")?.unwrap_or(0);
    let prefix_period = config.size("prefix_dense_sliding_window_pattern")?.unwrap_or(1);
    let period = config.size("sliding_window_pattern")?.unwrap_or(4);
    let derived = |layer: usize| match layer.checked_sub(prefix) {
        None => !(layer + 1).is_multiple_of(prefix_period),
        Some(later) => !(later + 1).is_multiple_of(period),
    };
    let gatings = [("softmax", Gating::Softmax), ("sigmoid", Gating::Sigmoid)];
    let gating = config.choice("expert_selection_fn", &gatings)?.unwrap_or(Gating::Softmax);
    let (expert_width, rms_epsilon) =
        (config.required_size("intermediate_size")?, config.positive("rms_norm_eps")?);

    let has = |layer: usize, stem: &str| checkpoint.has(&format!("model.layers.{layer}.{stem}.weight"));
    let drafts = layers..layer_count(layers + config.count("num_nextn_predict_layers")?.unwrap_or(0))?;
    let drafts = drafts.take_while(|&layer| has(layer, "eh_proj") || has(layer, "input_layernorm"));
    Ok(Cohere2Moe {
        width,
        heads: head_shape(width, heads, config.size("num_key_value_heads")?, Some(head_dim))?,
        vocabulary: config.required_size("vocab_size")?,
        context,
        epsilon: rms_epsilon.or(config.positive("layer_norm_eps")?).unwrap_or(1e-5),
        centred: rms_epsilon.is_none(),
        rope,
        window: config.size("sliding_window")?.unwrap_or(4096),
        sliding: config
            .per_layer("layer_types", layers, &SLIDING_KINDS)?
            .unwrap_or_else(|| (0..layers).map(derived).collect()),
        dense_layers: dense_layers(config, layers)?,
        dense_width: config.size("prefix_dense_intermediate_size")?.unwrap_or(expert_width),
        dense_rope: prefix_period == 1,
        experts: config.size("num_experts")?.unwrap_or(8),
        experts_used: config.size("num_experts_per_tok")?.unwrap_or(2),
        expert_width,
        shared_experts: config.count("num_shared_experts")?.unwrap_or(0),
        averaged: config
            .choice("shared_expert_combination_strategy", &[("average", true), ("sum", false)])?
            .unwrap_or(true),
        gating,
        // transformers takes the softmax over the chosen experts, whatever the flag says.
        normalised: gating == Gating::Softmax || config.flag("norm_topk_prob")?.unwrap_or(true),
        routed_scale: 1.0,
        logit_scale: config.positive("logit_scale")?.unwrap_or(0.0625),
        tied: !checkpoint.has(SOURCE_HEAD)
            || (config.flag("tie_word_embeddings")? != Some(false)
                && checkpoint.repeats(SOURCE_HEAD, SOURCE_EMBEDDING)),
        drafts: drafts.map(|layer| OPTIONAL_DRAFT.map(|(_, source)| has(layer, source))).collect(),
    })
}
