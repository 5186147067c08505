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
pub const HAS_ROPE_KEY: &str = "rope.scaling.finetuned";

pub fn dense(params: &mut Params) -> Result<Vec<Block>> {
    let biased = biases(params.config)?;
    read(params, Variation { biased, ..ORIGINAL })
}

/// With a key of its own for the network's width, and no biases there.
pub fn dense_of_width(params: &mut Params, ffn_width: Param<usize>) -> Result<Vec<Block>> {
    let biased = attention_biases(params.config)?;
    read(params, Variation { biased, ffn_width, ..ORIGINAL })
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
    let multipliers = Multipliers::read(params)?;
    variation.attention_scale = multipliers.attention;
    variation.residual_scale = multipliers.residual;
    decoder::read(params, variation)
}

/// The two that the blocks apply. Those of the embedding and the logits go into the outline.
pub struct Multipliers {
    pub attention: Option<f32>,
    pub residual: f32,
}

impl Multipliers {
    pub fn read(params: &mut Params) -> Result<Self> {
        let attention = params.find(ATTENTION_SCALE)?.map(|scale| params.set(ATTENTION_SCALE, scale));
        let residual = params.get(RESIDUAL_SCALE)?;
        params.outline.embedding_scale = params.get(EMBEDDING_SCALE)?;
        params.outline.logit_scale = 1.0 / params.get(LOGIT_DIVISOR)?;
        Ok(Self { attention, residual })
    }
}
