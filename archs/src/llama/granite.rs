//! Granite: Llama or Mixtral with four multipliers, and perhaps a shared expert.

use denforge_formats::Result;

use super::decoder::{self, Sparsity, Variation};
use super::{MIXTRAL_EXPERTS, ORIGINAL, attention_biases, biases};
use crate::family::Family;
use crate::layers::Block;
use crate::params::*;

pub const DENSE: Family = Family::new("granite", &["GraniteForCausalLM", "granite"]);
pub const SPARSE: Family = Family {
    respell: |name| {
        let name = name.replace(".block_sparse_moe.", ".mlp.").replace(".output_linear.", ".down_proj.");
        name.replace(".router.layer.", ".gate.").replace(".router.", ".gate.")
    },
    ..Family::new(
        "granitemoe",
        &["GraniteMoeForCausalLM", "granitemoe", "GraniteMoeSharedForCausalLM", "granitemoeshared"],
    )
};

/// For an absent value, transformers takes one, and llama.cpp the usual factor.
const ATTENTION_SCALE: Param<f32> =
    positive("attention.scale").config(&["attention_multiplier"]).default(1.0);
const EMBEDDING_SCALE: Param<f32> = positive("embedding_scale").config(&["embedding_multiplier"]).or(1.0);
const RESIDUAL_SCALE: Param<f32> = positive("residual_scale").config(&["residual_multiplier"]).or(1.0);
const LOGIT_DIVISOR: Param<f32> = positive("logit_scale").config(&["logits_scaling"]).default(1.0);
const SHARED: Param<usize> = count(SHARED_WIDTH.key).config(&["shared_intermediate_size"]).usually(0);
/// llama.cpp takes this key as the switch for rope.
const HAS_ROPE_KEY: &str = "rope.scaling.finetuned";

pub fn dense(params: &mut Params) -> Result<Vec<Block>> {
    let biased = biases(params.config)?;
    read(params, Variation { biased, ..ORIGINAL })
}

pub fn sparse(params: &mut Params) -> Result<Vec<Block>> {
    let experts = Some(Sparsity { shared_width: params.get(SHARED)?, ..MIXTRAL_EXPERTS });
    let biased = attention_biases(params.config)?;
    read(params, Variation { experts, biased, ..ORIGINAL })
}

fn read(params: &mut Params, mut variation: Variation) -> Result<Vec<Block>> {
    if params.keys.get(HAS_ROPE_KEY)? == Some(false) {
        return Err(params.keys.not_implemented(HAS_ROPE_KEY, false));
    }
    variation.attention_scale = params.find(ATTENTION_SCALE)?.map(|scale| params.set(ATTENTION_SCALE, scale));
    variation.residual_scale = params.get(RESIDUAL_SCALE)?;
    params.outline.embedding_scale = params.get(EMBEDDING_SCALE)?;
    params.outline.logit_scale = 1.0 / params.get(LOGIT_DIVISOR)?;
    decoder::read(params, variation)
}
