//! One tensor scale for the layers that share an input, as runtimes that fuse them need.

use std::collections::HashMap;

use denforge_formats::{Encoding, Result};
use denforge_runtime::Model;

use crate::Choice;
use crate::encode::{peak_of, power_of_two_above};
use crate::rounding::PEAK_OVER_SCALE;

/// Each expert has its own. The scales are powers of two, so their reciprocals are exact, and so is every
/// weight in BF16.
pub fn share_scales(model: &Model, choices: &mut [Choice]) -> Result<()> {
    let pairs = model.specs.iter().zip(choices);
    let scaled: Vec<_> = pairs.filter(|(_, choice)| choice.target.encoding == Encoding::NVFP4).collect();
    let mut peaks = HashMap::new();
    for (spec, _) in &scaled {
        for part in 0..spec.parts() {
            let shared: &mut f32 = peaks.entry((spec.input(), part)).or_insert(1e-12);
            *shared = shared.max(peak_of(model, spec, part)?);
        }
        model.release(spec);
    }
    for (spec, choice) in scaled {
        let scale = |part| power_of_two_above(peaks[&(spec.input(), part)] / PEAK_OVER_SCALE);
        choice.shared_peaks = (0..spec.parts()).map(|part| PEAK_OVER_SCALE * scale(part)).collect();
    }
    Ok(())
}
