//! A next-token distribution in a few hundred bytes, from which the KLD follows with no bias.
//!
//! The likeliest tokens are kept as they are. The others would hide a tenth of the KLD if they were lumped
//! together, so a sample of them is kept too, drawn by their probabilities.

use denforge_kernels::Divergence;

/// The ids that a pack keeps in all, unless it has too many or too few positions for that.
const ALL_IDS: usize = 1 << 20;
/// Stands for no probability, since a file holds only finite values.
const NEVER: f32 = -1e4;
/// Under this KLD of the top tokens, the two distributions are near.
const NEAR: f64 = 0.05;

pub struct Likeliest {
    /// The likeliest tokens, and as many samples of the others.
    pub ids: Vec<u32>,
    /// Those of the ids, then that of all but the likeliest together, then that of the text's next token.
    pub log_probabilities: Vec<f32>,
}

/// How many of the likeliest tokens to keep. A short text needs more, since its samples have less to average over.
pub fn top_count(positions: usize) -> usize {
    (ALL_IDS / 2 / positions.max(1)).clamp(24, 256)
}

/// A row of logits, as probabilities that are not yet divided by their sum.
struct Masses {
    each: Vec<f32>,
    /// What turns a logit into a log probability.
    shift: f64,
    all: f64,
}

impl Masses {
    fn of(logits: &[f32]) -> Self {
        let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let each: Vec<f32> = logits.iter().map(|logit| (logit - top).exp()).collect();
        let all: f64 = each.iter().copied().map(f64::from).sum();
        Self { each, shift: f64::from(top) + all.ln(), all }
    }

    /// Takes these tokens out, and gives the mass of the others.
    fn rest(&mut self, ids: &[u32]) -> f64 {
        ids.iter().for_each(|&id| self.each[id as usize] = 0.0);
        self.each.iter().copied().map(f64::from).sum()
    }
}

/// Summed over all tokens and weighted by the reference, it is the KLD. It is never negative.
fn excess(log_ratio: f64) -> f64 {
    log_ratio.exp_m1() - log_ratio
}

/// One token's part of that sum, from its log probabilities.
fn term(reference: f64, candidate: f64) -> f64 {
    candidate.exp() - reference.exp() * (1.0 + candidate - reference)
}

impl Likeliest {
    /// `seed` differs from token to token.
    pub fn of(logits: &[f32], next: u32, top: usize, seed: u64) -> Self {
        let mut order: Vec<u32> = (0..logits.len() as u32).collect();
        let by_logit = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
        let kept = top.min(order.len());
        order.select_nth_unstable_by(kept - 1, by_logit);
        order.truncate(kept);
        order.sort_by(by_logit);
        let mut masses = Masses::of(logits);
        let rest = masses.rest(&order);
        let log_probability = |id: u32| ((f64::from(logits[id as usize]) - masses.shift) as f32).max(NEVER);

        let mut kept = Self { ids: vec![order[0]; 2 * top], log_probabilities: vec![NEVER; 2 * top + 2] };
        let mut keep = |slot: usize, id: u32| {
            kept.ids[slot] = id;
            kept.log_probabilities[slot] = log_probability(id);
        };
        order.iter().enumerate().for_each(|(slot, &id)| keep(slot, id));
        // Evenly spaced draws spread less than independent ones.
        let offset = fastrand::Rng::with_seed(seed).f64();
        let mut passed = 0.0;
        let mut drawn = 0;
        for (id, &mass) in masses.each.iter().enumerate() {
            passed += f64::from(mass);
            while drawn < top && passed * top as f64 > rest * (drawn as f64 + offset) {
                keep(top + drawn, id as u32);
                drawn += 1;
            }
        }
        kept.log_probabilities[2 * top] = ((rest / masses.all).ln() as f32).max(NEVER);
        kept.log_probabilities[2 * top + 1] = log_probability(next);
        kept
    }

    /// Every id must lie within the logits.
    pub fn compare(&self, logits: &[f32], next: u32) -> Divergence {
        let top = self.ids.len() / 2;
        let mut masses = Masses::of(logits);
        let found_rest = (masses.rest(&self.ids[..top]) / masses.all).ln().max(f64::from(NEVER));
        let found = |id: u32| f64::from(logits[id as usize]) - masses.shift;
        let expected = |slot: usize| f64::from(self.log_probabilities[slot]);
        let is_used = |slot: &usize| self.log_probabilities[*slot] > NEVER;
        let rest = expected(2 * top);
        let of_top: f64 =
            (0..top).filter(is_used).map(|slot| term(expected(slot), found(self.ids[slot]))).sum();
        let lumped = of_top + term(rest, found_rest);
        // Both means are the KLD within the rest. The first spreads less near the reference, the second far away.
        let within_rest = |slot: usize| {
            let log_ratio = (found(self.ids[slot]) - found_rest) - (expected(slot) - rest);
            if lumped < NEAR { excess(log_ratio) } else { -log_ratio }
        };
        let sampled = (top..2 * top).filter(is_used).map(within_rest).sum::<f64>() / top as f64;
        Divergence {
            kld: lumped + rest.exp() * sampled,
            same_top_token: logits.iter().all(|&logit| logit <= logits[self.ids[0] as usize]),
            reference_loss: -expected(2 * top + 1),
            candidate_loss: -found(next),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Likeliest;

    fn exact(reference: &[f32], candidate: &[f32]) -> f64 {
        let shift = |logits: &[f32]| logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let [ours, theirs] = [reference, candidate].map(shift);
        let term = |(&r, &c): (&f32, &f32)| (f64::from(r) - ours).exp() * (f64::from(r - c) - ours + theirs);
        reference.iter().zip(candidate).map(term).sum()
    }

    #[test]
    fn twenty_thousand_tokens_take_under_nine_megabytes() {
        let kept = Likeliest::of(&[0.0; 600], 0, super::top_count(20_000), 0);
        assert!(20_000 * 4 * (kept.ids.len() + kept.log_probabilities.len()) < 9_000_000);
    }

    #[test]
    fn the_mean_is_that_of_the_whole_vocabulary_for_flat_and_for_peaked_distributions() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut normal = || (0..12).map(|_| random.f32()).sum::<f32>() - 6.0;
        for (vocabulary, spread) in [(5, 1.0), (30, 1.0), (600, 0.3), (600, 3.0)] {
            for noise in [0.02, 0.3, 1.2] {
                let mut sums = [0.0; 2];
                for seed in 0..2000 {
                    let reference: Vec<f32> = (0..vocabulary).map(|_| spread * normal()).collect();
                    let candidate: Vec<f32> =
                        reference.iter().map(|logit| logit + noise * normal()).collect();
                    sums[0] += Likeliest::of(&reference, 0, 24, seed).compare(&candidate, 0).kld;
                    sums[1] += exact(&reference, &candidate);
                }
                assert!((sums[0] / sums[1] - 1.0).abs() < 0.03, "{vocabulary} {spread} {noise}: {sums:?}");
            }
        }
    }
}
