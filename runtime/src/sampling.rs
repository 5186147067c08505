//! Picks the next token.

use denforge_formats::{Result, ensure};
use denforge_kernels::Isa;
use denforge_kernels::cpu::lanes;

/// The filters apply in transformers' order: penalty, temperature, top-k, top-p, min-p.
#[derive(Clone, Debug)]
pub struct Sampling {
    /// Zero takes the most likely token.
    pub temperature: f32,
    /// Only so many of the likeliest tokens are drawn. Zero is all.
    pub top_k: usize,
    /// Only the likeliest tokens that together reach this probability are drawn.
    pub top_p: f32,
    /// No token is drawn that has under this share of the likeliest one's probability.
    pub min_p: f32,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones.
    pub repeat_penalty: f32,
    /// How many tokens count as recent.
    pub penalty_window: usize,
    /// Never drawn.
    pub suppressed: Vec<u32>,
}

impl Sampling {
    pub fn nucleus(temperature: f32, top_p: f32) -> Self {
        Self {
            temperature,
            top_k: 0,
            top_p,
            min_p: 0.0,
            repeat_penalty: 1.0,
            penalty_window: 64,
            suppressed: Vec::new(),
        }
    }
}

pub struct Sampler {
    sampling: Sampling,
    random: fastrand::Rng,
    isa: Isa,
    /// These two are kept so that a draw allocates nothing.
    weights: Vec<f32>,
    ranked: Vec<f32>,
}

impl Sampler {
    pub fn new(temperature: f32, top_p: f32, seed: u64) -> Self {
        Self::with(Sampling::nucleus(temperature, top_p), seed)
    }

    pub fn with(sampling: Sampling, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { sampling, random, isa: Isa::best(), weights: Vec::new(), ranked: Vec::new() }
    }

    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        self.sample_after(&[], logits)
    }

    /// `text` is what came before, for the penalty.
    pub fn sample_after(&mut self, text: &[u32], logits: &[f32]) -> Result<u32> {
        self.isa.vectorize(
            #[inline(always)]
            || self.draw(text, logits),
        )
    }

    /// The likeliest token, and its probability.
    pub(crate) fn likeliest(logits: &[f32]) -> Result<(u32, f32)> {
        let mut greedy = Self::new(0.0, 1.0, 0);
        let token = greedy.sample(logits)?;
        let top = logits[token as usize];
        let total = greedy.isa.vectorize(
            #[inline(always)]
            || {
                lanes::sum_of(
                    logits,
                    #[inline(always)]
                    |logit| lanes::exp(logit - top),
                )
            },
        );
        Ok((token, 1.0 / total))
    }

    /// Leaves the logits in `weights`, with the penalty and the suppressions applied.
    #[inline(always)]
    fn adjust(&mut self, text: &[u32], logits: &[f32]) {
        let Sampling { repeat_penalty, penalty_window, suppressed, .. } = &self.sampling;
        self.weights.clear();
        self.weights.extend_from_slice(logits);
        if *repeat_penalty > 0.0 {
            for &token in &text[text.len().saturating_sub(*penalty_window)..] {
                let logit = logits[token as usize];
                let penalised = if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
                self.weights[token as usize] = penalised.clamp(f32::MIN, f32::MAX);
            }
        }
        for &token in suppressed.iter().filter(|&&token| (token as usize) < logits.len()) {
            self.weights[token as usize] = f32::NEG_INFINITY;
        }
    }

    #[inline(always)]
    fn draw(&mut self, text: &[u32], logits: &[f32]) -> Result<u32> {
        ensure!(
            lanes::sum_of(logits, |logit| logit * 0.0) == 0.0,
            "the model's logits are not finite; check it with `denforge verify`"
        );
        self.adjust(text, logits);
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let weights = &mut self.weights;
        let top = lanes::max(weights);
        ensure!(top.is_finite(), "every token is suppressed; remove the list with `denforge edit`");
        if temperature < 1e-6 {
            return Ok(weights.iter().position(|&logit| logit == top).unwrap_or(0) as u32);
        }
        let mut least = f32::MIN;
        if (1..weights.len()).contains(&top_k) {
            self.ranked.clone_from(weights);
            least = least.max(*self.ranked.select_nth_unstable_by(top_k - 1, |a, b| b.total_cmp(a)).1);
        }
        let gain = 1.0 / temperature;
        for weight in weights.iter_mut() {
            *weight = if *weight >= least { lanes::exp((*weight - top) * gain) } else { 0.0 };
        }
        let total = lanes::sum_of(weights, |weight| weight);
        // Drawing from everything and rejecting what lies outside the nucleus avoids a sort.
        loop {
            let token = locate(weights, self.random.f32() * total);
            let own = weights[token];
            let above = lanes::sum_of(weights, |weight| if weight > own { weight } else { 0.0 });
            // The likeliest token has the weight one, and is always allowed.
            if above == 0.0 || (above <= top_p * total && own >= min_p && own > 0.0) {
                return Ok(token as u32);
            }
        }
    }
}

/// The index at which the running sum passes `point`.
#[inline(always)]
fn locate(weights: &[f32], mut point: f32) -> usize {
    const RUN: usize = 256;
    for (run, weights) in weights.chunks(RUN).enumerate() {
        let sum = lanes::sum_of(weights, |weight| weight);
        if point < sum {
            let passed = weights.iter().position(|weight| {
                point -= weight;
                point < 0.0
            });
            return run * RUN + passed.unwrap_or(weights.len() - 1);
        }
        point -= sum;
    }
    weights.len() - 1
}

#[cfg(test)]
mod tests {
    use super::{Sampler, Sampling};

    fn assert_shares(mut sampler: Sampler, expected: [f32; 4]) {
        let mut logits = vec![-100.0; 700];
        for (token, probability) in [(3, 0.5_f32), (300, 0.3), (600, 0.15), (699, 0.05)] {
            logits[token] = probability.ln();
        }
        let draws: Vec<u32> = (0..4000).map(|_| sampler.sample(&logits).unwrap()).collect();
        for (token, expected) in [3, 300, 600, 699].into_iter().zip(expected) {
            let share = draws.iter().filter(|&&drawn| drawn == token).count() as f32 / 4000.0;
            assert!((share - expected).abs() < 0.025, "{token}: {share} for {expected}");
        }
    }

    #[test]
    fn draws_follow_temperature_and_nucleus() {
        for (temperature, top_p, expected) in [
            (1.0, 1.0, [0.5, 0.3, 0.15, 0.05]),
            (1.0, 0.7, [0.625, 0.375, 0.0, 0.0]),
            (0.5, 1.0, [0.685, 0.247, 0.062, 0.007]),
            (0.0, 1.0, [1.0, 0.0, 0.0, 0.0]),
        ] {
            assert_shares(Sampler::new(temperature, top_p, 1), expected);
        }
    }

    #[test]
    fn draws_follow_top_k_min_p_and_suppression() {
        let all = || Sampling::nucleus(1.0, 1.0);
        for (sampling, expected) in [
            (Sampling { top_k: 2, ..all() }, [0.625, 0.375, 0.0, 0.0]),
            (Sampling { min_p: 0.2, ..all() }, [0.526, 0.316, 0.158, 0.0]),
            (Sampling { suppressed: vec![3, 9999], ..all() }, [0.0, 0.6, 0.3, 0.1]),
        ] {
            assert_shares(Sampler::with(sampling, 1), expected);
        }
    }

    #[test]
    fn a_recent_token_is_penalised_once() {
        let sampling = Sampling { repeat_penalty: 2.0, penalty_window: 2, ..Sampling::nucleus(0.0, 1.0) };
        let mut sampler = Sampler::with(sampling, 0);
        assert_eq!(sampler.sample_after(&[0, 2], &[4.0, 3.0, 0.0]).unwrap(), 1);
        assert_eq!(sampler.sample_after(&[0, 2, 2], &[4.0, 3.0, 0.0]).unwrap(), 0);
        assert_eq!(sampler.sample_after(&[0, 0], &[4.0, 1.5, 0.0]).unwrap(), 0);
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(Sampler::new(1.0, 0.9, 0).sample(&[0.0, bad]).is_err());
        }
    }
}
