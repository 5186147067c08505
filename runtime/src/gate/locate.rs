//! Finds the layer where a failed file goes wrong.

use denforge_formats::{Encoding, Result};
use denforge_kernels::Backend;

use crate::{Model, sweep};

/// Gives each of the candidate's stages the reference's input, so that no stage answers for an earlier
/// one, and names the first whose error is more than its types explain.
pub fn first_divergent_stage<B: Backend>(
    backend: &B,
    reference: &Model,
    candidate: &Model,
    window: &[u32],
) -> Result<Option<String>> {
    let batch = &sweep::batches(&[window[..window.len().min(128)].to_vec()])[0];
    let mut x = sweep::no_input(backend)?;
    let mut coarsest = Encoding::F32.bits();
    for (index, name) in reference.arch.stage_names().into_iter().enumerate() {
        let found = sweep::forward(backend, &*candidate.stage(index, backend)?, batch, backend.copy(&x)?)?;
        let expected = sweep::forward(backend, &*reference.stage(index, backend)?, batch, backend.copy(&x)?)?;
        let error = typical_error(
            &backend.download(&x)?,
            &backend.download(&expected)?,
            &backend.download(&found)?,
            batch.tokens.len(),
        );
        for spec in candidate.specs.iter().filter(|spec| spec.stage == index) {
            coarsest = coarsest.min(candidate.info(spec)?.encoding.bits());
        }
        let allowed = match coarsest {
            32.0.. => 1e-4,
            16.0.. => 0.02,
            8.0.. => 0.08,
            4.0.. => 0.6,
            _ => 0.95,
        };
        if error.is_nan() || error > allowed {
            return Ok(Some(name));
        }
        x = expected;
        [reference, candidate].iter().for_each(|model| model.release_stage(index));
    }
    Ok(None)
}

/// The median over tokens of a stage's error, relative to what the stage adds.
fn typical_error(input: &[f32], expected: &[f32], found: &[f32], tokens: usize) -> f64 {
    let width = expected.len() / tokens;
    let distance = |a: &[f32], b: &[f32], token: usize| {
        let at = |values: &[f32], index| {
            if values.len() == expected.len() { f64::from(values[index]) } else { 0.0 }
        };
        (token * width..(token + 1) * width)
            .map(|index| (at(a, index) - at(b, index)).powi(2))
            .sum::<f64>()
            .sqrt()
    };
    let mut errors: Vec<f64> = (0..tokens)
        .map(|token| distance(found, expected, token) / distance(expected, input, token).max(1e-30))
        .collect();
    errors.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
    errors[tokens / 2]
}
