//! The router's weights, and the sum of a token's slots. The choice of experts has no gradient.

use denforge_kernels::cpu::{lanes, router_scores};
use denforge_kernels::{Gating, Router};

use super::host::{Host, dot, sigmoid_slope};

/// The gradient of the logits.
pub fn route<Buf>(logits: &Host, experts: &Host, d_weights: &Host, router: &Router<Buf>) -> Host<'static> {
    let Router { gating, normalised, scale, .. } = *router;
    logits.each_row(|token, d_logits| {
        let logits = logits.row(token);
        let mut scores = vec![0.0; logits.len()];
        router_scores(gating, logits, &mut scores);
        let slots = || experts.row(token).iter().map(|&expert| expert as usize).zip(d_weights.row(token));
        let (mut total, mut shared) = (1.0, 0.0);
        if normalised {
            total = slots().map(|(expert, _)| scores[expert]).sum::<f32>() + 1e-20;
            shared = slots().map(|(expert, d_weight)| d_weight * scores[expert]).sum::<f32>() / total;
        }
        let mut d_scores = vec![0.0; logits.len()];
        slots().for_each(|(expert, d_weight)| d_scores[expert] += scale * (d_weight - shared) / total);
        let mean = dot(&scores, &d_scores);
        for (expert, d_logit) in d_logits.iter_mut().enumerate() {
            let (logit, score, d_score) = (logits[expert], scores[expert], d_scores[expert]);
            *d_logit = match gating {
                Gating::Softmax => score * (d_score - mean),
                Gating::Sigmoid => d_score * sigmoid_slope(logit),
                Gating::SqrtSoftplus => {
                    d_score * lanes::sigmoid(logit) / (2.0 * score).max(f32::MIN_POSITIVE)
                }
            };
        }
    })
}

/// The gradient of the weights by which the slots were summed.
pub fn slot_weights(slots: &Host, weights: &Host, d_out: &Host) -> Host<'static> {
    weights.each_row(
        #[inline(always)]
        |token, d_weights| {
            for (slot, d_weight) in (token * weights.columns..).zip(d_weights) {
                *d_weight = dot(slots.row(slot), d_out.row(token));
            }
        },
    )
}
