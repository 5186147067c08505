//! Phi-3 and Phi-4: Llama with fused projections, heads that may turn in part, and LongRoPE.

use denforge_formats::Result;

use super::ORIGINAL;
use super::decoder::{self, NORM_EPSILON, Variation};
use crate::family::Family;
use crate::layers::Block;
use crate::params::{self, *};

pub const FAMILY: Family =
    Family { prefers_sentencepiece: true, ..Family::new("phi3", &["Phi3ForCausalLM", "phi3"]) };

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    params.config.only("attention_bias", [false])?;
    params.config.only("mlp_bias", [false])?;
    params.config.only("lm_head_bias", [false])?;
    let variation = Variation {
        context: 4096,
        epsilon: NORM_EPSILON.default(1e-5),
        rope,
        fused: true,
        windows: |config, layers| Ok(vec![config.size("sliding_window")?; layers]),
        ..ORIGINAL
    };
    decoder::read(params, variation)
}

fn rope(params: &mut Params, head_dim: usize) -> Result<RopeConfig> {
    let rotated = rotated_dimensions(params, head_dim, 1.0)?;
    // transformers takes this default even over the value in the rope's own section.
    let original = ORIGINAL_CONTEXT.config(&[params::ORIGINAL]).default(4096).or(params.outline.context);
    let original = params.get(original)?;
    RopeConfig::read_long(params, rotated, original)?.in_halves(head_dim)
}
