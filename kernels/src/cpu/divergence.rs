//! KL divergence between rows of logits, over the whole vocabulary and summed in f64.

use rayon::prelude::*;

use super::primitives::lanes::{self, LANES};
use super::{Buffer, Isa};
use crate::Divergence;

pub fn compare(isa: Isa, reference: &Buffer, candidate: &Buffer, next: &[u32]) -> Vec<Divergence> {
    assert!(reference.len() == candidate.len() && next.len() == reference.rows());
    let rows = next.par_iter().enumerate().map(|(row, &next)| {
        isa.vectorize(
            #[inline(always)]
            || compare_row(reference.row(row), candidate.row(row), next as usize),
        )
    });
    rows.collect()
}

#[inline(always)]
fn compare_row(reference: &[f32], candidate: &[f32], next: usize) -> Divergence {
    let reference_top = lanes::max(reference);
    let candidate_top = lanes::max(candidate);
    // Each side's mass, and the gap between them weighted by the reference's.
    let mut sums = [[0.0_f64; LANES]; 3];
    const SPAN: usize = 16 * LANES;
    for (reference, candidate) in reference.chunks(SPAN).zip(candidate.chunks(SPAN)) {
        let mut terms = [[0.0_f32; SPAN]; 3];
        for (index, (r, c)) in reference.iter().zip(candidate).enumerate().take(SPAN) {
            let r = r - reference_top;
            let c = c - candidate_top;
            let mass = lanes::exp(r);
            terms[0][index] = mass;
            terms[1][index] = lanes::exp(c);
            terms[2][index] = mass * (r - c);
        }
        for (sum, terms) in sums.iter_mut().zip(&terms) {
            for chunk in terms.as_chunks::<LANES>().0 {
                for lane in 0..LANES {
                    sum[lane] += f64::from(chunk[lane]);
                }
            }
        }
    }
    let [reference_mass, candidate_mass, gap] = sums.map(|lanes| lanes.iter().sum::<f64>());
    let top_of = |logits: &[f32], top: f32| logits.iter().position(|&logit| logit == top);
    Divergence {
        kld: gap / reference_mass + (candidate_mass / reference_mass).ln(),
        same_top_token: top_of(reference, reference_top) == top_of(candidate, candidate_top),
        reference_loss: reference_mass.ln() - f64::from(reference[next] - reference_top),
        candidate_loss: candidate_mass.ln() - f64::from(candidate[next] - candidate_top),
    }
}
