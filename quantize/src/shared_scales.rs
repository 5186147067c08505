//! One tensor scale for the layers that share an input, as runtimes that fuse them need.

use std::collections::HashMap;

use denforge_archs::Role;
use denforge_formats::Result;
use denforge_runtime::Model;

use crate::Choice;
use crate::encode::peak_of;
use crate::rounding::PEAK_OVER_SCALE;

/// The scales are powers of two, so their reciprocals are exact, and so is every weight in BF16.
pub fn share_scales(model: &Model, choices: &mut [Choice]) -> Result<()> {
    let input = |index: usize| match model.specs[index].role {
        Role::Linear { group } => (model.specs[index].stage, group),
        _ => (usize::MAX, index),
    };
    let scaled: Vec<usize> = (0..choices.len()).filter(|&index| choices[index].target.scaled).collect();
    let mut peaks = HashMap::new();
    for &index in &scaled {
        let shared: &mut f32 = peaks.entry(input(index)).or_insert(1e-12);
        *shared = shared.max(peak_of(model, &model.specs[index], 0)?);
        model.release(&model.specs[index]);
    }
    for index in scaled {
        let power = (peaks[&input(index)] / PEAK_OVER_SCALE).log2().ceil();
        choices[index].shared_peaks = vec![PEAK_OVER_SCALE * 2_f32.powi(power as i32)];
    }
    Ok(())
}
