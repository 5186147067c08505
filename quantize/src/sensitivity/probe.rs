//! Takes a model, and a trial for each band, through one stage after another.

use std::collections::{BTreeMap, HashMap};

use denforge_archs::{Batch, Disturbance, Pass, Stage, TensorSpec};
use denforge_formats::{InputMark, Result, Source, invalid};
use denforge_kernels::{Backend, cpu};
use denforge_runtime::{Model, Progress, sweep};
use rayon::prelude::*;

use super::noise::{relative_distance, rounded_plainly};
use super::{Change, Cost, probe_type};
use crate::overlay::{Overlay, Replaced};
use crate::tuning::Tuning;

/// The model with one band changed.
pub struct Trial<B: Backend> {
    stream: B::Buf,
    /// How far each of the band's units moves its stage's output.
    distances: Vec<(String, Cost)>,
}

pub struct Probe<'a, B: Backend> {
    pub backend: &'a B,
    pub model: &'a Model,
    pub batch: &'a Batch,
    pub change: Change,
    pub units: &'a [Vec<&'a TensorSpec>],
    /// By band.
    pub trials: BTreeMap<usize, Trial<B>>,
}

impl<B: Backend> Probe<'_, B> {
    /// Adds those of `specs` that a pilot has not calibrated.
    fn rounded(&self, mut calibrated: Replaced, specs: &[&TensorSpec]) -> Result<Replaced> {
        for spec in specs {
            if !calibrated.contains_key(&spec.name) {
                calibrated.insert(spec.name.clone(), rounded_plainly(self.model, spec, probe_type(spec))?);
            }
        }
        Ok(calibrated)
    }

    fn changed(&self, mut tensors: Replaced, specs: &[&TensorSpec]) -> Result<Replaced> {
        for spec in specs {
            if self.change == Change::Restored {
                tensors.remove(&spec.name);
            } else {
                let parts = self.model.matrices(&spec.name)?.into_iter();
                let marked = parts.map(|part| part.with_mark(InputMark::per_token(true)));
                tensors.insert(spec.name.clone(), marked.collect());
            }
        }
        Ok(tensors)
    }

    fn stage(&self, index: usize, finished: Replaced) -> Result<Box<dyn Stage<B>>> {
        self.model.arch.stage(index, self.backend, &Overlay { model: self.model, finished })
    }

    fn run(&self, stage: &dyn Stage<B>, x: &B::Buf) -> Result<B::Buf> {
        sweep::forward(self.backend, stage, self.batch, self.backend.copy(x)?)
    }

    /// Runs a stage with this weight's inputs rounded as for a K type.
    fn run_with_long_blocks(
        &self,
        stage: &dyn Stage<B>,
        batch: &Batch,
        x: B::Buf,
        weight: &str,
    ) -> Result<B::Buf> {
        let change = &|input: &B::Buf| {
            let columns = self.backend.shape(input).1;
            let mut values = self.backend.download(input)?.into_owned();
            values.par_chunks_mut(columns).for_each(cpu::round_to_long_blocks);
            self.backend.upload(&values, columns)
        };
        let mut pass = Pass::new(self.backend, batch);
        pass.disturbance = Some(Disturbance { weight, change });
        pass.run_fresh(stage, x)?.ok_or_else(|| invalid!("a stage halted with no tap set"))
    }

    /// Each token counts alike, as it does after the next norm, apart from the attention sinks.
    fn distance(&self, found: &B::Buf, expected: &B::Buf) -> Result<f64> {
        let width = self.backend.shape(expected).1;
        let [found, expected] = [self.backend.download(found)?, self.backend.download(expected)?];
        let rows = found.chunks(width).zip(expected.chunks(width));
        let distances = Vec::from_iter(rows.map(|(found, expected)| relative_distance(found, expected)));
        let of_sinks: f64 =
            self.batch.runs().map(|run| distances[run.rows.start] * run.rows.len() as f64).sum();
        Ok(distances.iter().sum::<f64>() + Tuning::SINK_SHARE * of_sinks)
    }

    /// Takes the unchanged model's stream and the trials through one stage.
    pub fn advance(&mut self, index: usize, band: usize, x: &B::Buf, calibrated: Replaced) -> Result<B::Buf> {
        let units = Vec::from_iter(self.units.iter().filter(|unit| unit[0].stage == index));
        let specs: Vec<_> = units.iter().copied().flatten().copied().collect();
        // What every trial has outside its own band.
        let unchanged =
            self.rounded(calibrated, if self.change == Change::Restored { &specs } else { &[] })?;
        let stage = self.stage(index, unchanged.clone())?;
        let output = self.run(&*stage, x)?;
        for (_, trial) in self.trials.iter_mut().filter(|(other, _)| **other != band) {
            trial.stream =
                sweep::forward(self.backend, &*stage, self.batch, self.backend.copy(&trial.stream)?)?;
        }
        let mut of_inputs = HashMap::new();
        for spec in specs.iter().filter(|spec| self.change.has_input_noise(spec)) {
            if let Some(input) = spec.input().filter(|input| !of_inputs.contains_key(input)) {
                let found =
                    self.run_with_long_blocks(&*stage, self.batch, self.backend.copy(x)?, &spec.name)?;
                of_inputs.insert(input, self.distance(&found, &output)?);
            }
        }
        drop(stage);
        let begun = self.trials.remove(&band);
        if begun.is_none() && specs.is_empty() {
            return Ok(output);
        }
        let input = begun.as_ref().map_or(x, |trial| &trial.stream);
        let stream = self.run(&*self.stage(index, self.changed(unchanged.clone(), &specs)?)?, input)?;
        let mut of_units = Vec::new();
        for unit in &units {
            let stage = self.stage(index, self.changed(unchanged.clone(), unit)?)?;
            of_units.push((unit[0], self.distance(&self.run(&*stage, x)?, &output)?));
        }
        let mut distances = begun.map_or_else(Vec::new, |trial| trial.distances);
        for &(spec, own) in &of_units {
            // Matrices that share an input feel its noise about as they feel their own.
            let sharing = of_units.iter().filter(|(other, _)| other.input() == spec.input());
            let share = own / sharing.map(|(_, distance)| distance).sum::<f64>().max(f64::MIN_POSITIVE);
            let noise = spec.input().and_then(|input| of_inputs.get(&input)).unwrap_or(&0.0);
            distances.push((spec.name.clone(), Cost { of_change: own, of_long_blocks: share * noise }));
        }
        self.trials.insert(band, Trial { stream, distances });
        Ok(output)
    }

    /// Scores the trials against `x`, the unchanged model's last stream. `calibrated` may have the `head`.
    pub fn finish(
        &self,
        x: &B::Buf,
        head: Option<&TensorSpec>,
        calibrated: Replaced,
        progress: &dyn Progress,
    ) -> Result<HashMap<String, Cost>> {
        let backend = self.backend;
        let last = sweep::steps_per_token(self.model) as usize;
        let exact = self.stage(last, Replaced::new())?;
        let rough = self.stage(last, self.rounded(calibrated, head.as_slice())?)?;
        // Attention counts for more the further it can look. The rows that are left out still act through it.
        let halves = self.batch.runs().map(|run| run.rows.start + run.rows.len() / 2..run.rows.end);
        let scored: Vec<usize> = halves.flatten().collect();
        let mut klds = vec![0.0; self.trials.len()];
        let mut of_head = Cost::default();
        let no_tokens = &Batch::default();
        for rows in scored.chunks(sweep::rows_per_head_call(self.model)) {
            let logits =
                |head, stream| sweep::forward(backend, head, no_tokens, backend.select_rows(stream, rows)?);
            let expected = logits(&*exact, x)?;
            let kld = |found: B::Buf| -> Result<f64> {
                let tokens = backend.divergence(&expected, &found, &vec![0; rows.len()])?;
                Ok(tokens.iter().map(|token| token.kld).sum::<f64>() / scored.len() as f64)
            };
            for (sum, trial) in klds.iter_mut().zip(self.trials.values()) {
                *sum += kld(logits(&*exact, &trial.stream)?)?;
            }
            of_head.of_change += kld(logits(&*rough, x)?)?;
            if let Some(head) = head.filter(|head| self.change.has_input_noise(head)) {
                let rows = backend.select_rows(x, rows)?;
                of_head.of_long_blocks +=
                    kld(self.run_with_long_blocks(&*exact, no_tokens, rows, &head.name)?)?;
            }
            progress.step(0)?;
        }

        let mut costs: HashMap<String, Cost> =
            head.map(|head| (head.name.clone(), of_head)).into_iter().collect();
        for (kld, Trial { distances, .. }) in klds.into_iter().zip(self.trials.values()) {
            let total = distances.iter().map(|(_, own)| own.of_change).sum::<f64>().max(f64::MIN_POSITIVE);
            for (name, own) in distances {
                // A head that is the embedding has both costs.
                let cost = costs.entry(name.clone()).or_default();
                cost.of_change += kld * own.of_change / total;
                cost.of_long_blocks += kld * own.of_long_blocks / total;
            }
        }
        Ok(costs)
    }
}
