//! Each layer's own error, which shows where a failed file goes wrong.

use denforge_formats::{Encoding, Result};
use denforge_kernels::Backend;

use crate::{Model, sweep};

pub struct StageError {
    pub name: String,
    /// The median over tokens, relative to what the stage adds.
    pub error: f64,
    /// Whether that is more than its types explain.
    pub diverges: bool,
}

/// Gives each of the candidate's stages the reference's input, so that no stage answers for an earlier one.
pub fn stage_errors<B: Backend>(
    backend: &B,
    reference: &Model,
    candidate: &Model,
    window: &[u32],
) -> Result<Vec<StageError>> {
    let batch = &sweep::batches(&[window[..window.len().min(128)].to_vec()])[0];
    let mut x = sweep::no_input(backend)?;
    let (mut coarsest, mut stages) = (Encoding::F32.bits(), Vec::new());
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
        stages.push(StageError { name, error, diverges: error.is_nan() || error > allowed });
        x = expected;
        [reference, candidate].iter().for_each(|model| model.release_stage(index));
    }
    Ok(stages)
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
