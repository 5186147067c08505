//! How closely one run's logits follow another's.

use denforge_formats::Result;
use denforge_kernels::{Backend, Divergence};
use rayon::prelude::*;
use serde::Serialize;

use crate::gate::{Distribution, Measured, Perplexity, summarise};

#[derive(Clone, Copy)]
pub(super) struct Compared {
    divergence: Divergence,
    cosine: f64,
    correlation: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Similarity {
    pub mean: f64,
    pub min: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Agreement {
    pub scored_tokens: usize,
    pub kld: Distribution,
    /// Of the raw logits.
    pub cosine: Similarity,
    /// Pearson's, which a shift of all logits does not change.
    pub correlation: Similarity,
    pub same_top_token: f64,
    pub perplexity: Perplexity,
}

impl Agreement {
    pub(super) fn of(tokens: &[Compared]) -> Option<Self> {
        let divergences: Vec<Divergence> = tokens.iter().map(|token| token.divergence).collect();
        let scores = summarise(&[Measured { scored: divergences, ..Measured::default() }])?;
        let similarity = |value: fn(&Compared) -> f64| Similarity {
            mean: tokens.iter().map(value).sum::<f64>() / tokens.len() as f64,
            min: tokens.iter().map(value).fold(f64::NAN, f64::min),
        };
        Some(Self {
            scored_tokens: scores.tokens,
            kld: scores.kld,
            cosine: similarity(|token| token.cosine),
            correlation: similarity(|token| token.correlation),
            same_top_token: scores.same_top_token,
            perplexity: scores.perplexity,
        })
    }
}

/// The cosine and the correlation.
fn similarities(left: &[f32], right: &[f32]) -> (f64, f64) {
    let mut sums = [0.0; 5];
    for (&left, &right) in left.iter().zip(right) {
        let x = f64::from(left);
        let y = f64::from(right);
        sums.iter_mut().zip([x, y, x * x, y * y, x * y]).for_each(|(sum, term)| *sum += term);
    }
    let [x, y, xx, yy, xy] = sums.map(|sum| sum / left.len() as f64);
    (xy / (xx * yy).sqrt(), (xy - x * y) / ((xx - x * x) * (yy - y * y)).sqrt())
}

/// Compares the reference's and the candidate's logits. `next` has the token after each row.
pub(super) fn compare<B: Backend>(
    backend: &B,
    expected: &B::Buf,
    found: &B::Buf,
    next: &[u32],
) -> Result<Vec<Compared>> {
    let divergences = backend.divergence(expected, found, next)?;
    let width = backend.shape(found).1;
    let expected = backend.download(expected)?;
    let found = backend.download(found)?;
    let rows = expected.par_chunks(width).zip(found.par_chunks(width));
    let similar = rows.map(|(expected, found)| similarities(expected, found)).zip(divergences);
    Ok(similar
        .map(|((cosine, correlation), divergence)| Compared { divergence, cosine, correlation })
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shift_moves_the_cosine_and_not_the_correlation() {
        let (cosine, correlation) = similarities(&[1.0, 2.0, 3.0], &[-1.0, 0.0, 1.0]);
        assert!((cosine - 2.0 / 28_f64.sqrt()).abs() < 1e-12 && (correlation - 1.0).abs() < 1e-12);
        assert!((similarities(&[1.0, 2.0, 3.0], &[2.0, 1.0, 3.0]).1 - 0.5).abs() < 1e-12);
    }
}
