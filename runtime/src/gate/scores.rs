//! The figures that sum up a file's scored tokens.

use denforge_kernels::Divergence;
use serde::Serialize;

use super::Passage;
use super::uncertainty::{Mean, Subtotal};

/// A single passage has no others to be resampled with, so it is cut into so many runs.
const RUNS_OF_ONE: usize = 8;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Distribution {
    pub mean: f64,
    /// The standard error of the mean, by whole windows or answers.
    pub stderr: f64,
    /// Where the mean of more such text lies, with 95% confidence.
    pub interval: [f64; 2],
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
    /// As if tokens were independent. The limit uses it, since damage to one window would widen the other.
    pub token_stderr: f64,
    pub same_top_token: f64,
    pub perplexity: Perplexity,
}

/// What one passage gave at its probed and its scored positions.
#[derive(Clone, Default)]
pub struct Measured {
    pub probed: Vec<Divergence>,
    pub scored: Vec<Divergence>,
}

impl Measured {
    /// `tokens` has those of each passage's positions, in order.
    pub(super) fn split(passages: &[Passage], tokens: Vec<Divergence>) -> Vec<Self> {
        let mut tokens = tokens.into_iter();
        let mut take = |positions: &[usize]| tokens.by_ref().take(positions.len()).collect();
        passages
            .iter()
            .map(|passage| Self { probed: take(&passage.probed), scored: take(&passage.scored) })
            .collect()
    }
}

pub(super) fn subtotals(passages: &[Measured]) -> Vec<Subtotal> {
    let of = |tokens: &[Divergence]| Subtotal {
        sum: tokens.iter().map(|token| token.kld).sum(),
        count: tokens.len(),
    };
    match passages {
        [only] => only.scored.chunks(only.scored.len().div_ceil(RUNS_OF_ONE).max(1)).map(of).collect(),
        _ => passages.iter().map(|passage| of(&passage.scored)).collect(),
    }
}

/// `None` if no token was scored.
pub fn summarise(passages: &[Measured]) -> Option<Scores> {
    let tokens = || passages.iter().flat_map(|passage| &passage.scored);
    tokens().next()?;
    let count = tokens().count() as f64;
    let mean_of = |value: &dyn Fn(&Divergence) -> f64| tokens().map(value).sum::<f64>() / count;
    let mean = mean_of(&|token| token.kld);
    let Mean { stderr, interval, .. } = Mean::of_positive(&subtotals(passages));
    let mut sorted: Vec<f64> = tokens().map(|token| token.kld).collect();
    sorted.sort_by(f64::total_cmp);
    let quantile = |fraction: f64| {
        let position = fraction * (count - 1.0);
        let below = sorted[position.floor() as usize];
        let above = sorted[position.ceil() as usize];
        below + (above - below) * position.fract()
    };
    Some(Scores {
        tokens: sorted.len(),
        kld: Distribution {
            mean,
            stderr,
            interval,
            median: quantile(0.5),
            p99: quantile(0.99),
            max: quantile(1.0),
        },
        token_stderr: (mean_of(&|token| (token.kld - mean).powi(2)) / (count - 1.0).max(1.0)).sqrt(),
        same_top_token: mean_of(&|token| f64::from(u8::from(token.same_top_token))),
        perplexity: Perplexity {
            reference: mean_of(&|token| token.reference_loss).exp(),
            candidate: mean_of(&|token| token.candidate_loss).exp(),
        },
    })
}
