//! Finds the static scale of one layer's FP4 activations.

use denforge_formats::{Fp4Scale, InputMark, Result};
use denforge_kernels::Backend;

use crate::encode::power_of_two_above;
use crate::rounding::rows::largest_magnitude;
use crate::tuning::Tuning;

/// What the largest value and the largest group scale of NVFP4 multiply to.
const LARGEST: f32 = 6.0 * 448.0;

/// Of each token's largest input.
#[derive(Default)]
pub struct InputRange {
    peak: f32,
    log_sum: f64,
    tokens: usize,
}

impl InputRange {
    pub fn add<B: Backend>(&mut self, backend: &B, input: &B::Buf) -> Result<()> {
        let width = backend.shape(input).1;
        for row in backend.download(input)?.chunks(width) {
            let peak = largest_magnitude(row);
            if peak.is_normal() {
                self.peak = self.peak.max(peak);
                self.log_sum += f64::from(peak.ln());
                self.tokens += 1;
            }
        }
        Ok(())
    }

    /// Its scale is a power of two, so that its reciprocal is exact.
    pub fn mark(&self) -> InputMark {
        let usual = (self.log_sum / self.tokens.max(1) as f64).exp() as f32;
        let range = (Tuning::HEADROOM * self.peak).min(Tuning::MOST_OVER_USUAL * usual).max(self.peak);
        InputMark::Fp4(Fp4Scale::Static(power_of_two_above((range / LARGEST).max(1e-20))))
    }
}
