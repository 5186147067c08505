//! How well a model predicts a given text.

use denforge_formats::Result;
use denforge_kernels::Backend;
use serde::{Deserialize, Serialize};

use super::Subject;
use crate::session::PREFILL_TOKENS;
use crate::{Model, Progress, Sampler, Session, sweep};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Predictions {
    pub perplexity: f64,
    /// The share of tokens that were the likeliest.
    pub accuracy: f64,
}

/// Scores the tokens from `first` on, of which there is at least one. The very first cannot be scored.
pub(super) fn predict<B: Backend>(
    session: &Session<B>,
    model: &Model,
    tokens: &[u32],
    first: usize,
) -> Result<Predictions> {
    let (backend, fed) = (session.backend, &tokens[..tokens.len() - 1]);
    let (mut sequence, mut loss, mut right) = (session.sequence(fed.len())?, 0.0, 0);
    for piece in fed.chunks(PREFILL_TOKENS) {
        let (start, hidden) = (sequence.length(), session.read(&mut sequence, piece)?);
        for rows in Vec::from_iter(first.saturating_sub(start + 1)..piece.len())
            .chunks(sweep::rows_per_head_call(model))
        {
            let (logits, next) =
                (session.head.logits(&hidden, rows)?, &tokens[start + rows[0] + 1..][..rows.len()]);
            loss +=
                backend.divergence(&logits, &logits, next)?.iter().map(|row| row.reference_loss).sum::<f64>();
            let is_right =
                |&(row, &next): &(&[f32], &u32)| Sampler::likeliest(row).is_ok_and(|(top, _)| top == next);
            right += backend
                .download(&logits)?
                .chunks(backend.shape(&logits).1)
                .zip(next)
                .filter(is_right)
                .count();
        }
    }
    let count = (tokens.len() - first) as f64;
    Ok(Predictions { perplexity: (loss / count).exp(), accuracy: right as f64 / count })
}

pub fn second_half<B: Backend>(
    subject: &Subject<B>,
    tokens: &[u32],
    progress: &dyn Progress,
) -> Result<Predictions> {
    progress.begin("measuring accuracy", 0);
    predict(&subject.load()?, subject.model, tokens, tokens.len() / 2 + 1)
}
