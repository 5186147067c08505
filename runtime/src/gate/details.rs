//! What a report shows beyond the verdict.

use std::ops::Range;

use denforge_kernels::Divergence;

use super::layers::StageError;
use super::scores::Measured;
use super::{Passage, TensorError};
use crate::tokenizer::Tokenizer;

const WORST_TOKENS: usize = 10;
const CONTEXT_TOKENS: usize = 12;
const POSITION_BINS: usize = 16;

#[derive(Default)]
pub struct Details {
    /// One for each scored token.
    pub klds: Vec<f64>,
    /// The mean KLD within each range of positions that has any.
    pub by_position: Vec<(Range<usize>, f64)>,
    pub stages: Vec<StageError>,
    pub tensors: Vec<TensorError>,
    pub worst_tokens: Vec<WorstToken>,
}

pub struct WorstToken {
    pub kld: f64,
    pub context: String,
    /// What follows in the text.
    pub next: String,
    /// Of that token, by the reference and by the candidate.
    pub probabilities: [f64; 2],
}

impl Details {
    /// The parts that the scored tokens give.
    pub(super) fn of_tokens(tokenizer: &Tokenizer, passages: &[Passage], measured: &[Measured]) -> Self {
        Self {
            klds: measured.iter().flat_map(|passage| &passage.scored).map(|token| token.kld).collect(),
            by_position: by_position(passages, measured),
            worst_tokens: worst_tokens(tokenizer, passages, measured),
            ..Self::default()
        }
    }
}

fn by_position(passages: &[Passage], measured: &[Measured]) -> Vec<(Range<usize>, f64)> {
    let longest = passages.iter().map(|passage| passage.tokens.len()).max().unwrap_or(1);
    let width = longest.div_ceil(POSITION_BINS);
    let mut bins = vec![Vec::new(); POSITION_BINS];
    for (passage, Measured { probed, scored }) in passages.iter().zip(measured) {
        let tokens = passage.positions().zip(probed.iter().chain(scored));
        tokens.for_each(|(position, token)| bins[position / width].push(token.kld));
    }
    let mean = |(bin, klds): (usize, &Vec<f64>)| {
        (bin * width..longest.min((bin + 1) * width), klds.iter().sum::<f64>() / klds.len() as f64)
    };
    bins.iter().enumerate().filter(|(_, klds)| !klds.is_empty()).map(mean).collect()
}

fn worst_tokens(tokenizer: &Tokenizer, passages: &[Passage], measured: &[Measured]) -> Vec<WorstToken> {
    let places = passages.iter().flat_map(|passage| passage.scored.iter().map(|&at| (&passage.tokens, at)));
    let mut tokens: Vec<_> = measured.iter().flat_map(|passage| &passage.scored).zip(places).collect();
    tokens.sort_by(|a, b| b.0.kld.abs().total_cmp(&a.0.kld.abs()));
    let text = |ids: &[u32]| {
        String::from_utf8_lossy(&ids.iter().flat_map(|&id| tokenizer.bytes_of(id)).collect::<Vec<_>>())
            .into_owned()
    };
    let describe = |(token, (window, at)): (&Divergence, (&Vec<u32>, usize))| WorstToken {
        kld: token.kld,
        context: text(&window[(at + 1).saturating_sub(CONTEXT_TOKENS)..=at]),
        next: text(&window[at + 1..at + 2]),
        probabilities: [token.reference_loss, token.candidate_loss].map(|loss| (-loss).exp()),
    };
    tokens.into_iter().filter(|(token, _)| token.kld != 0.0).take(WORST_TOKENS).map(describe).collect()
}
