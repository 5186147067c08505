//! Choosing experts, and joining what they give.

use super::{Buffer, Isa, lanes};
use crate::{ExpertGroups, Gating, Router, Routes};

pub fn route(isa: Isa, logits: &Buffer, router: &Router<Buffer>, fixed: Option<Buffer>) -> Routes<Buffer> {
    let mut scores = Buffer::new(logits.rows(), logits.columns());
    scores.for_each_row(
        isa,
        #[inline(always)]
        |token, scores| router_scores(router.gating, logits.row(token), scores),
    );
    let experts = fixed.unwrap_or_else(|| {
        let mut experts = Buffer::new(logits.rows(), router.top_k);
        experts.for_each_row(isa, |token, chosen| match &router.bias {
            Some(bias) => {
                let mut keys = Buffer::new(1, bias.len());
                keys.copy_from_slice(scores.row(token));
                lanes::add_scaled(&mut keys, 1.0, bias);
                router.groups.into_iter().for_each(|groups| hide_other_groups(&mut keys, groups));
                choose(keys.iter().copied(), chosen);
            }
            None => choose(logits.row(token).iter().copied(), chosen),
        });
        experts
    });
    let mut weights = Buffer::new(logits.rows(), router.top_k);
    weights.for_each_row(isa, |token, weights| {
        let chosen = experts.row(token).iter().map(|&expert| scores.row(token)[expert as usize]);
        let total = if router.normalised { chosen.clone().sum::<f32>() + 1e-20 } else { 1.0 };
        weights.iter_mut().zip(chosen).for_each(|(weight, score)| *weight = score / total * router.scale);
    });
    Routes { experts, weights }
}

/// Of one token.
#[inline(always)]
pub fn router_scores(gating: Gating, logits: &[f32], scores: &mut [f32]) {
    let pairs = scores.iter_mut().zip(logits);
    match gating {
        Gating::Sigmoid => pairs.for_each(|(score, &logit)| *score = lanes::sigmoid(logit)),
        Gating::SqrtSoftplus => pairs.for_each(|(score, &logit)| *score = lanes::softplus(logit).sqrt()),
        Gating::Softmax => {
            let peak = lanes::max(logits);
            pairs.for_each(|(score, logit)| *score = lanes::exp(logit - peak));
            let total = lanes::sum_of(scores, |score| score);
            scores.iter_mut().for_each(|score| *score /= total);
        }
    }
}

fn hide_other_groups(keys: &mut [f32], groups: ExpertGroups) {
    let size = keys.len() / groups.count;
    let mut scratch = Buffer::new(2, groups.count);
    let (sums, kept) = scratch.split_at_mut(groups.count);
    for (sum, keys) in sums.iter_mut().zip(keys.chunks_exact(size)) {
        let mut best = [0.0; 2];
        choose(keys.iter().copied(), &mut best);
        *sum = keys[best[0] as usize] + keys[best[1] as usize];
    }
    let kept = &mut kept[..groups.used];
    choose(sums.iter().copied(), kept);
    for (group, keys) in keys.chunks_exact_mut(size).enumerate() {
        if !kept.contains(&(group as f32)) {
            keys.fill(f32::NEG_INFINITY);
        }
    }
}

/// Fills `chosen` with the places of the largest keys, largest first.
fn choose(keys: impl Iterator<Item = f32> + Clone, chosen: &mut [f32]) {
    // One integer orders by key and then by place, even where keys are NaN.
    let ranks = keys
        .enumerate()
        .map(|(place, key)| i64::from(lanes::ordered(key)) << 32 | i64::from(!(place as u32)));
    let mut ceiling = i64::MAX;
    for chosen in chosen {
        ceiling = ranks.clone().map(|rank| if rank < ceiling { rank } else { i64::MIN }).max().unwrap_or(0);
        *chosen = !(ceiling as u32) as f32;
    }
}

pub fn add_biases(isa: Isa, slots: &mut Buffer, biases: &Buffer, routes: &Routes<Buffer>) {
    assert!(slots.rows() == routes.experts.len() && slots.columns() == biases.columns());
    slots.for_each_row(
        isa,
        #[inline(always)]
        |slot, row| lanes::add_scaled(row, 1.0, biases.row(routes.experts[slot] as usize)),
    );
}

pub fn join_slots(isa: Isa, slots: &Buffer, routes: &Routes<Buffer>) -> Buffer {
    let weights = &routes.weights;
    let top_k = weights.columns();
    assert_eq!(slots.rows(), weights.len());
    let mut out = Buffer::new(weights.rows(), slots.columns());
    out.for_each_row(
        isa,
        #[inline(always)]
        |token, out| {
            out.fill(0.0);
            for (slot, &weight) in (token * top_k..).zip(weights.row(token)) {
                lanes::add_scaled(out, weight, slots.row(slot));
            }
        },
    );
    out
}
