//! Picks the next token.

use denforge_formats::{Result, ensure};
use denforge_kernels::Isa;
use denforge_kernels::cpu::lanes;

pub struct Sampler {
    /// Zero takes the most likely token.
    temperature: f32,
    /// Only the likeliest tokens that together reach this probability are drawn.
    top_p: f32,
    random: fastrand::Rng,
    isa: Isa,
    /// Kept so that a draw allocates nothing.
    weights: Vec<f32>,
}

impl Sampler {
    pub fn new(temperature: f32, top_p: f32, seed: u64) -> Self {
        Self {
            temperature,
            top_p,
            random: fastrand::Rng::with_seed(seed),
            isa: Isa::best(),
            weights: Vec::new(),
        }
    }

    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        self.isa.vectorize(
            #[inline(always)]
            || self.draw(logits),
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

    #[inline(always)]
    fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        ensure!(
            lanes::sum_of(logits, |logit| logit * 0.0) == 0.0,
            "the model's logits are not finite; check it with `denforge verify`"
        );
        let top = lanes::max(logits);
        if self.temperature < 1e-6 {
            return Ok(logits.iter().position(|&logit| logit == top).unwrap_or(0) as u32);
        }
        let (weights, gain) = (&mut self.weights, 1.0 / self.temperature);
        weights.resize(logits.len(), 0.0);
        for (weight, logit) in weights.iter_mut().zip(logits) {
            *weight = lanes::exp((logit - top) * gain);
        }
        let total = lanes::sum_of(weights, |weight| weight);
        // Drawing from everything and rejecting what lies outside the nucleus avoids a sort.
        loop {
            let token = locate(weights, self.random.f32() * total);
            let own = weights[token];
            if lanes::sum_of(weights, |weight| if weight > own { weight } else { 0.0 }) <= self.top_p * total
            {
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
    use super::Sampler;

    fn shares(mut sampler: Sampler) -> [f32; 4] {
        let mut logits = vec![-100.0; 700];
        for (token, probability) in [(3, 0.5_f32), (300, 0.3), (600, 0.15), (699, 0.05)] {
            logits[token] = probability.ln();
        }
        let draws: Vec<u32> = (0..4000).map(|_| sampler.sample(&logits).unwrap()).collect();
        [3, 300, 600, 699].map(|token| draws.iter().filter(|&&drawn| drawn == token).count() as f32 / 4000.0)
    }

    #[test]
    fn draws_follow_temperature_and_nucleus() {
        for (temperature, top_p, expected) in [
            (1.0, 1.0, [0.5, 0.3, 0.15, 0.05]),
            (1.0, 0.7, [0.625, 0.375, 0.0, 0.0]),
            (0.5, 1.0, [0.685, 0.247, 0.062, 0.007]),
            (0.0, 1.0, [1.0, 0.0, 0.0, 0.0]),
        ] {
            let found = shares(Sampler::new(temperature, top_p, 1));
            assert!(
                found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 0.025),
                "{found:?}"
            );
        }
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(Sampler::new(1.0, 0.9, 0).sample(&[0.0, bad]).is_err());
        }
    }
}
