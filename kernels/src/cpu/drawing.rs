//! Nucleus sampling with no sorting: a draw from all tokens counts if those likelier than it stay under `top_p`.

use denforge_formats::Result;
use rayon::prelude::*;

use super::{Buffer, Isa, lanes};
use crate::calibration::{all_drawn, chances};

/// A draw first finds its run of so many tokens, by sums that vectorise.
const RUN: usize = 256;

pub fn draw_tokens(isa: Isa, logits: &Buffer, top_p: f32, seeds: &[u64]) -> Result<Vec<u32>> {
    assert_eq!(logits.rows(), seeds.len());
    let rows = logits.par_chunks(logits.columns()).zip(seeds);
    let tokens = rows.map_init(
        || Buffer::new(1, logits.columns()),
        |weights, (row, &seed)| {
            isa.vectorize(
                #[inline(always)]
                || draw(row, weights, top_p, seed),
            )
        },
    );
    all_drawn(tokens.collect())
}

#[inline(always)]
fn draw(logits: &[f32], weights: &mut [f32], top_p: f32, seed: u64) -> Option<u32> {
    if lanes::sum_of(logits, |logit| logit * 0.0) != 0.0 {
        return None;
    }
    let top = lanes::max(logits);
    for (weight, logit) in weights.iter_mut().zip(logits) {
        *weight = lanes::exp(logit - top);
    }
    let mut runs = Vec::with_capacity(weights.len().div_ceil(RUN));
    for run in weights.chunks(RUN) {
        runs.push(lanes::sum_of(run, |weight| weight));
    }
    let total: f32 = runs.iter().sum();
    for chance in chances(seed) {
        let mut left = chance * total;
        let first = RUN * reach(&runs, &mut left);
        let token = first + reach(&weights[first..weights.len().min(first + RUN)], &mut left);
        let own = weights[token];
        if lanes::sum_of(weights, |weight| if weight > own { weight } else { 0.0 }) < top_p * total {
            return Some(token as u32);
        }
    }
    logits.iter().position(|&logit| logit == top).map(|token| token as u32)
}

/// The weight within which their running sum passes `left`, or the last. Those before it are taken from `left`.
fn reach(weights: &[f32], left: &mut f32) -> usize {
    for (index, &weight) in weights.iter().enumerate() {
        if *left < weight {
            return index;
        }
        *left -= weight;
    }
    weights.len() - 1
}
