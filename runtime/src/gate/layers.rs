//! Each layer's own error. A layer is given the source's input, so that it never answers for an earlier one.

use denforge_archs::Batch;
use denforge_formats::{Encoding, Result};
use denforge_kernels::Backend;

use crate::Model;
use crate::sweep::{self, Network};

const MAX_TOKENS: usize = 128;

/// Takes the source through its stages, so that others can be tried on each stage's input.
struct Walk<'a, B: Backend> {
    backend: &'a B,
    reference: &'a dyn Network,
    batch: Batch,
    /// The stage that `input` and `output` belong to, once one has run.
    stage: Option<usize>,
    input: B::Buf,
    output: B::Buf,
}

impl<'a, B: Backend> Walk<'a, B> {
    fn new(backend: &'a B, reference: &'a dyn Network, window: &[u32]) -> Result<Self> {
        let mut batch = Batch::default();
        batch.push(&window[..window.len().min(MAX_TOKENS)], 0);
        let input = sweep::no_input(backend)?;
        let output = sweep::no_input(backend)?;
        Ok(Self { backend, reference, batch, stage: None, input, output })
    }

    /// It only goes forward.
    fn go_to(&mut self, stage: usize) -> Result<()> {
        for index in self.stage.map_or(0, |current| current + 1)..=stage {
            std::mem::swap(&mut self.input, &mut self.output);
            self.stage = Some(index);
            self.output = self.run(self.reference)?;
        }
        Ok(())
    }

    fn run(&self, network: &dyn Network) -> Result<B::Buf> {
        let index = self.stage.unwrap_or(0);
        let stage = sweep::load_stage(self.backend, network, index)?;
        let output = sweep::forward(self.backend, &*stage, &self.batch, self.backend.copy(&self.input)?);
        network.release(index);
        output
    }

    /// The median over tokens of this network's error in the current stage, relative to what the stage adds.
    fn error(&self, network: &dyn Network) -> Result<f64> {
        let found = self.run(network)?;
        let found = self.backend.download(&found)?;
        let expected = self.backend.download(&self.output)?;
        let input = self.backend.download(&self.input)?;
        let width = expected.len() / self.batch.tokens.len();
        // The embedding and the head add to nothing.
        let zeros = vec![0.0; width];
        let adds = input.len() == expected.len();
        let error = |(token, (found, expected)): (usize, (&[f32], &[f32]))| {
            let before = if adds { &input[token * width..][..width] } else { &zeros };
            distance(found, expected) / distance(expected, before).max(1e-30)
        };
        let mut errors: Vec<f64> =
            found.chunks(width).zip(expected.chunks(width)).enumerate().map(error).collect();
        errors.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
        Ok(errors[errors.len() / 2])
    }
}

fn distance(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum::<f64>().sqrt()
}

pub struct StageError {
    pub name: String,
    /// The median over tokens, relative to what the stage adds.
    pub error: f64,
    /// Whether that is more than its types explain.
    pub diverges: bool,
}

/// For reports, and to show where a failed file goes wrong.
pub fn stage_errors<B: Backend>(
    backend: &B,
    reference: &dyn Network,
    candidate: &Model,
    window: &[u32],
) -> Result<Vec<StageError>> {
    let mut walk = Walk::new(backend, reference, window)?;
    let mut coarsest = Encoding::F32.bits();
    let mut stages = Vec::new();
    for (index, name) in candidate.arch.stage_names().into_iter().enumerate() {
        walk.go_to(index)?;
        let error = walk.error(candidate)?;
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
    }
    Ok(stages)
}
