//! Takes a *trial* for each band through the model: a stream of its own, in which that band alone is changed.
//!
//! A trial's KLD is split among the band's units, by how far each alone moves its stage's output.

use std::collections::BTreeMap;

use denforge_archs::{Batch, Stage};
use denforge_formats::Result;
use denforge_kernels::Backend;
use denforge_runtime::{Model, sweep};

use super::Costs;
use super::bands::bands;
use super::noise::relative_distance;

struct Trial<B: Backend> {
    stream: B::Buf,
    /// How far each of the band's units moves its stage's output.
    distances: Costs,
}

pub struct Trials<'a, B: Backend> {
    backend: &'a B,
    batch: &'a Batch,
    /// Of each stage.
    bands: Vec<usize>,
    /// By band.
    begun: BTreeMap<usize, Trial<B>>,
}

/// Each token counts alike, as it does after the next norm.
pub fn distance(found: &[f32], expected: &[f32], width: usize) -> f64 {
    let rows = found.chunks(width).zip(expected.chunks(width));
    rows.map(|(found, expected)| relative_distance(found, expected)).sum()
}

impl<'a, B: Backend> Trials<'a, B> {
    pub fn new(backend: &'a B, model: &Model, batch: &'a Batch) -> Self {
        Self { backend, batch, bands: bands(model), begun: BTreeMap::new() }
    }

    /// Takes the trials of all other bands through an unchanged stage.
    pub fn pass(&mut self, index: usize, stage: &dyn Stage<B>) -> Result<()> {
        for (_, trial) in self.begun.iter_mut().filter(|(band, _)| **band != self.bands[index]) {
            trial.stream =
                sweep::forward(self.backend, stage, self.batch, self.backend.copy(&trial.stream)?)?;
        }
        Ok(())
    }

    /// Takes a stage's own trial through it, with all its units changed. A new trial begins with `x`.
    pub fn change(
        &mut self,
        index: usize,
        stage: &dyn Stage<B>,
        x: &B::Buf,
        mut distances: Costs,
    ) -> Result<()> {
        let band = self.bands[index];
        let input = match self.begun.remove(&band) {
            Some(trial) => {
                distances.extend(trial.distances);
                trial.stream
            }
            None if distances.is_empty() => return Ok(()),
            None => self.backend.copy(x)?,
        };
        let stream = sweep::forward(self.backend, stage, self.batch, input)?;
        self.begun.insert(band, Trial { stream, distances });
        Ok(())
    }

    pub fn streams(&self) -> Vec<&B::Buf> {
        self.begun.values().map(|trial| &trial.stream).collect()
    }

    /// `klds` has one for each of the [`Self::streams`].
    pub fn costs(&self, klds: &[f64]) -> Costs {
        let mut costs = Costs::new();
        for (kld, Trial { distances, .. }) in klds.iter().zip(self.begun.values()) {
            let total = distances.values().map(|own| own.of_change).sum::<f64>().max(f64::MIN_POSITIVE);
            costs.extend(distances.iter().map(|(name, own)| (name.clone(), own.times(kld / total))));
        }
        costs
    }
}
