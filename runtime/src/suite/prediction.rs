//! How well a model predicts a given text.

use denforge_formats::Result;
use denforge_kernels::Backend;
use serde::{Deserialize, Serialize};

use super::Subject;
use crate::{Progress, Sampler, Session, sweep};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Predictions {
    pub perplexity: f64,
    /// The share of tokens that were the likeliest.
    pub accuracy: f64,
}

/// Scores the tokens from `first` on, of which there is at least one. The very first cannot be scored.
pub(super) fn predict<B: Backend>(
    session: &Session<B>,
    subject: &Subject<B>,
    tokens: &[u32],
    first: usize,
) -> Result<Predictions> {
    let backend = session.backend;
    let fed = &tokens[..tokens.len() - 1];
    let mut sequence = session.sequence(fed.len())?;
    let mut loss = 0.0;
    let mut right = 0;
    for piece in fed.chunks(subject.piece_tokens(fed.len())) {
        let start = sequence.length();
        let hidden = subject.read(session, &mut sequence, piece)?;
        let scored = Vec::from_iter(first.saturating_sub(start + 1)..piece.len());
        for rows in scored.chunks(sweep::rows_per_head_call(subject.model)) {
            let logits = session.head.logits(&hidden, rows)?;
            let next = &tokens[start + rows[0] + 1..][..rows.len()];
            let divergences = backend.divergence(&logits, &logits, next)?;
            loss += divergences.iter().map(|row| row.reference_loss).sum::<f64>();
            for (row, &next) in backend.download(&logits)?.chunks(backend.shape(&logits).1).zip(next) {
                right += usize::from(Sampler::likeliest(row).is_ok_and(|(top, _)| top == next));
            }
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
    predict(&subject.load()?, subject, tokens, tokens.len() / 2 + 1)
}
