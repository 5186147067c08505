//! How closely one run's logits follow another's.

use denforge_formats::Result;
use denforge_kernels::{Backend, Divergence};
use rayon::prelude::*;
use serde::Serialize;

use crate::gate::{Distribution, Perplexity, summarise};
use crate::sweep::Head;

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
        let scores = (!tokens.is_empty()).then(|| summarise(&divergences))?;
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
        let (x, y) = (f64::from(left), f64::from(right));
        sums.iter_mut().zip([x, y, x * x, y * y, x * y]).for_each(|(sum, term)| *sum += term);
    }
    let [x, y, xx, yy, xy] = sums.map(|sum| sum / left.len() as f64);
    (xy / (xx * yy).sqrt(), (xy - x * y) / ((xx - x * x) * (yy - y * y)).sqrt())
}

/// Compares some rows of the reference's and the candidate's head inputs. `next` has the token after each.
pub(super) fn compare<B: Backend>(
    backend: &B,
    sides: [(&Head<B>, &B::Buf); 2],
    rows: &[usize],
    next: &[u32],
) -> Result<Vec<Compared>> {
    let [expected, found] = sides.map(|(head, hidden)| head.logits(hidden, rows));
    let (expected, found) = (expected?, found?);
    let (divergences, width) = (backend.divergence(&expected, &found, next)?, backend.shape(&found).1);
    let (expected, found) = (backend.download(&expected)?, backend.download(&found)?);
    let compare = |((expected, found), divergence)| {
        let (cosine, correlation) = similarities(expected, found);
        Compared { divergence, cosine, correlation }
    };
    Ok(expected.par_chunks(width).zip(found.par_chunks(width)).zip(divergences).map(compare).collect())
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
