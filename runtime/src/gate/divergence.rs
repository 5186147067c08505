//! KL divergence of a candidate from its reference, by llama-perplexity's protocol and with no logits file.

use denforge_archs::Batch;
use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, Divergence};
use serde::Serialize;

use crate::sweep::{self, Head};
use crate::{Model, Progress};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Distribution {
    pub mean: f64,
    /// The standard error of the mean.
    pub stderr: f64,
    pub median: f64,
    pub p99: f64,
    pub max: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Perplexity {
    pub reference: f64,
    pub candidate: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Scores {
    pub tokens: usize,
    pub kld: Distribution,
    pub same_top_token: f64,
    pub perplexity: Perplexity,
}

/// The second half of each window, less the last token, which has no successor.
fn scored_rows(batch: &Batch) -> Vec<usize> {
    let mut start = 0;
    let second_half = |&length: &usize| {
        start += length;
        start - length + length / 2..start - 1
    };
    batch.lengths.iter().flat_map(second_half).collect()
}

pub fn measure<B: Backend>(
    reference: (&B, &Model),
    candidate: (&B, &Model),
    windows: &[Vec<u32>],
    progress: &dyn Progress,
) -> Result<Scores> {
    let (backend, model) = candidate;
    let (dimensions, steps) = (model.arch.dimensions(), sweep::steps_per_token(model));
    // The heads' share of the work, in the same steps as the sweeps.
    let head_steps = (2 * steps as usize * dimensions.vocabulary * dimensions.stream_width
        / model.parameters()) as u64
        + 1;
    let all = sweep::batches(windows);
    progress.begin(
        "measuring KLD",
        all.iter()
            .map(|batch| 2 * steps * batch.tokens.len() as u64 + head_steps * scored_rows(batch).len() as u64)
            .sum(),
    );

    let mut tokens = Vec::new();
    for windows in windows.chunks(sweep::windows_per_sweep(model, windows.first().map_or(1, Vec::len))) {
        let batches = sweep::batches(windows);
        let expected = sweep::hidden_states(reference.0, reference.1, &batches, progress)?;
        let found = sweep::hidden_states(backend, model, &batches, progress)?;
        let heads = (Head::load(reference.0, reference.1)?, Head::load(backend, model)?);
        for ((batch, expected), found) in batches.iter().zip(&expected).zip(&found) {
            for rows in scored_rows(batch).chunks(sweep::rows_per_head_call(model)) {
                let next: Vec<u32> = rows.iter().map(|row| batch.tokens[row + 1]).collect();
                tokens.extend(backend.divergence(
                    &heads.0.logits(expected, rows)?,
                    &heads.1.logits(found, rows)?,
                    &next,
                )?);
                progress.advance(head_steps * rows.len() as u64);
            }
        }
    }
    ensure!(!tokens.is_empty(), "no token could be scored; give a longer --text or a larger --ctx");
    Ok(summarise(&tokens))
}

fn summarise(tokens: &[Divergence]) -> Scores {
    let count = tokens.len() as f64;
    let mean_of = |value: &dyn Fn(&Divergence) -> f64| tokens.iter().map(value).sum::<f64>() / count;
    let mean = mean_of(&|token| token.kld);
    let mut sorted: Vec<f64> = tokens.iter().map(|token| token.kld).collect();
    sorted.sort_by(f64::total_cmp);
    let quantile = |fraction: f64| {
        let position = fraction * (count - 1.0);
        let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
        below + (above - below) * position.fract()
    };
    Scores {
        tokens: tokens.len(),
        kld: Distribution {
            mean,
            stderr: (mean_of(&|token| (token.kld - mean).powi(2)) / (count - 1.0).max(1.0)).sqrt(),
            median: quantile(0.5),
            p99: quantile(0.99),
            max: quantile(1.0),
        },
        same_top_token: mean_of(&|token| f64::from(u8::from(token.same_top_token))),
        perplexity: Perplexity {
            reference: mean_of(&|token| token.reference_loss).exp(),
            candidate: mean_of(&|token| token.candidate_loss).exp(),
        },
    }
}
