//! What a report shows beyond the verdict.

use denforge_kernels::Divergence;

use super::TensorError;
use super::layers::StageError;
use crate::tokenizer::Tokenizer;

const WORST_TOKENS: usize = 10;
const CONTEXT_TOKENS: usize = 12;

#[derive(Default)]
pub struct Details {
    /// One for each scored token.
    pub klds: Vec<f64>,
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

/// `scored` holds the second half of each window, less its last token.
pub fn worst_tokens(tokenizer: &Tokenizer, windows: &[Vec<u32>], scored: &[Divergence]) -> Vec<WorstToken> {
    let places =
        windows.iter().flat_map(|window| (window.len() / 2..window.len() - 1).map(move |at| (window, at)));
    let mut tokens: Vec<_> = scored.iter().zip(places).collect();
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
