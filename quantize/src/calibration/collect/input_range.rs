//! Finds the static scale of one layer's FP4 activations.

use denforge_formats::{Fp4Scale, InputMark, Result};
use denforge_kernels::Backend;

use crate::encode::power_of_two_above;
use crate::tuning::Tuning;

/// What the largest value and the largest group scale of NVFP4 multiply to.
const LARGEST: f32 = 6.0 * 448.0;

pub struct InputRange<'a, B: Backend> {
    backend: &'a B,
    /// For each batch, each token's largest input.
    peaks: Vec<B::Buf>,
}

impl<'a, B: Backend> InputRange<'a, B> {
    pub fn new(backend: &'a B) -> Self {
        Self { backend, peaks: Vec::new() }
    }

    pub fn add(&mut self, input: &B::Buf) -> Result<()> {
        self.peaks.push(self.backend.row_peaks(input)?);
        Ok(())
    }

    /// Its scale is a power of two, so that its reciprocal is exact.
    pub fn mark(&self) -> Result<InputMark> {
        let mut peaks = Vec::new();
        for batch in &self.peaks {
            peaks.extend(self.backend.download(batch)?.iter().filter(|peak| peak.is_normal()));
        }
        let peak = peaks.iter().copied().fold(0.0, f32::max);
        let log_sum: f64 = peaks.iter().map(|peak: &f32| f64::from(peak.ln())).sum();
        let usual = (log_sum / peaks.len().max(1) as f64).exp() as f32;
        let range = (Tuning::HEADROOM * peak).min(Tuning::MOST_OVER_USUAL * usual).max(peak);
        Ok(InputMark::Fp4(Fp4Scale::Static(power_of_two_above((range / LARGEST).max(1e-20)))))
    }
}
