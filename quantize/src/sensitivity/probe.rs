//! Takes a model through one stage after another, and changes each stage's units one at a time.

use std::collections::{HashMap, HashSet};

use denforge_archs::{Batch, Disturbance, Pass, Stage, TensorSpec};
use denforge_formats::{InputMark, Result, Source, invalid};
use denforge_kernels::{Backend, cpu};
use denforge_runtime::{Model, Progress, sweep};
use rayon::prelude::*;

use super::gradients::Gradients;
use super::noise::rounded_plainly;
use super::trials::{self, Trials};
use super::{Change, Cost, Costs, PROBED_LATTICE, Windows, probe_type};
use crate::overlay::{Overlay, Replaced};

/// What turns a change of a stage's output into a KLD.
pub enum Judge<'a, B: Backend> {
    /// With the costs that they have given so far.
    Gradients(Gradients, Costs),
    Trials(Trials<'a, B>),
}

pub struct Probe<'a, B: Backend> {
    pub backend: &'a B,
    pub model: &'a Model,
    pub batch: &'a Batch,
    pub change: Change,
    pub units: &'a [Vec<&'a TensorSpec>],
    /// The names of the matrices that are also measured in a lattice type.
    pub doubtful: &'a HashSet<String>,
    pub judge: Judge<'a, B>,
}

/// One stage's matrices.
#[derive(Default)]
pub struct Rounded {
    /// In their [`probe_type`]s.
    pub usual: Replaced,
    pub lattices: Replaced,
}

impl Rounded {
    /// The usual ones, but for this one. `None` unless it is among the lattices.
    fn with_lattice(&self, spec: &TensorSpec) -> Option<Replaced> {
        let mut tensors = self.usual.clone();
        tensors.insert(spec.name.clone(), self.lattices.get(&spec.name)?.clone());
        Some(tensors)
    }
}

impl<B: Backend> Probe<'_, B> {
    /// Adds those of `specs` that a pilot has not calibrated.
    fn rounded(&self, mut rounded: Rounded, specs: &[&TensorSpec]) -> Result<Rounded> {
        for spec in specs {
            let name = &spec.name;
            if !rounded.usual.contains_key(name) {
                rounded.usual.insert(name.clone(), rounded_plainly(self.model, spec, probe_type(spec))?);
            }
            if self.doubtful.contains(name) && !rounded.lattices.contains_key(name) {
                rounded.lattices.insert(name.clone(), rounded_plainly(self.model, spec, PROBED_LATTICE)?);
            }
        }
        Ok(rounded)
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

    /// By gradients it is a KLD. For trials it only compares units of one band.
    fn distance(&self, index: usize, found: &B::Buf, expected: &B::Buf) -> Result<f64> {
        let width = self.backend.shape(expected).1;
        let [found, expected] = [self.backend.download(found)?, self.backend.download(expected)?];
        Ok(match &self.judge {
            Judge::Gradients(gradients, _) => gradients.kld(index, &found, &expected),
            Judge::Trials(_) => trials::distance(&found, &expected, width),
        })
    }

    /// Takes the unchanged model's stream through one stage, and measures that stage's units.
    pub fn advance(&mut self, index: usize, x: &B::Buf, calibrated: Rounded) -> Result<B::Buf> {
        let units = Vec::from_iter(self.units.iter().filter(|unit| unit[0].stage == index));
        let specs: Vec<_> = units.iter().copied().flatten().copied().collect();
        let rounded = self.rounded(calibrated, if self.change == Change::Restored { &specs } else { &[] })?;
        let unchanged = &rounded.usual;
        let stage = self.stage(index, unchanged.clone())?;
        let output = self.run(&*stage, x)?;
        if let Judge::Trials(trials) = &mut self.judge {
            trials.pass(index, &*stage)?;
        }
        let mut of_inputs = HashMap::new();
        for spec in specs.iter().filter(|spec| self.change.has_input_noise(spec)) {
            if let Some(input) = spec.input().filter(|input| !of_inputs.contains_key(input)) {
                let found =
                    self.run_with_long_blocks(&*stage, self.batch, self.backend.copy(x)?, &spec.name)?;
                of_inputs.insert(input, self.distance(index, &found, &output)?);
            }
        }
        drop(stage);
        let mut of_units = Vec::new();
        for unit in &units {
            let run = |tensors: Replaced| self.run(&*self.stage(index, tensors)?, x);
            let changed = run(self.changed(unchanged.clone(), unit)?)?;
            let mut cost = Cost { of_change: self.distance(index, &changed, &output)?, ..Cost::default() };
            if let Some(tensors) = rounded.with_lattice(unit[0]) {
                cost.of_lattice = Some(self.distance(index, &changed, &run(tensors)?)?);
            }
            of_units.push((unit[0], cost));
        }
        let mut distances = Costs::new();
        for &(spec, own) in &of_units {
            // Matrices that share an input feel its noise about as they feel their own.
            let sharing = of_units.iter().filter(|(other, _)| other.input() == spec.input());
            let share =
                own.of_change / sharing.map(|(_, cost)| cost.of_change).sum::<f64>().max(f64::MIN_POSITIVE);
            let noise = spec.input().and_then(|input| of_inputs.get(&input)).unwrap_or(&0.0);
            distances.insert(spec.name.clone(), Cost { of_long_blocks: share * noise, ..own });
        }
        let changed = Overlay { model: self.model, finished: self.changed(rounded.usual, &specs)? };
        match &mut self.judge {
            Judge::Gradients(_, costs) => costs.extend(distances),
            Judge::Trials(trials) => {
                trials.change(index, &*self.model.arch.stage(index, self.backend, &changed)?, x, distances)?
            }
        }
        Ok(output)
    }

    /// Scores the head, and any trials, against `x`, the unchanged model's last stream. `calibrated` may have the `head`.
    pub fn finish(
        &self,
        x: &B::Buf,
        head: Option<&TensorSpec>,
        calibrated: Rounded,
        progress: &dyn Progress,
    ) -> Result<Costs> {
        let backend = self.backend;
        let last = sweep::steps_per_token(self.model) as usize;
        let exact = self.stage(last, Replaced::new())?;
        let rounded = self.rounded(calibrated, head.as_slice())?;
        let lattice = head.and_then(|head| rounded.with_lattice(head));
        let lattice = lattice.map(|tensors| self.stage(last, tensors)).transpose()?;
        let rough = self.stage(last, rounded.usual)?;
        let scored = Windows::of(self.model, self.change).scored_rows(self.batch);
        let streams = match &self.judge {
            Judge::Gradients(..) => Vec::new(),
            Judge::Trials(trials) => trials.streams(),
        };
        let mut klds = vec![0.0; streams.len()];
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
            for (sum, &stream) in klds.iter_mut().zip(&streams) {
                *sum += kld(logits(&*exact, stream)?)?;
            }
            of_head.of_change += kld(logits(&*rough, x)?)?;
            if let Some(lattice) = &lattice {
                *of_head.of_lattice.get_or_insert(0.0) += kld(logits(&**lattice, x)?)?;
            }
            if let Some(head) = head.filter(|head| self.change.has_input_noise(head)) {
                let rows = backend.select_rows(x, rows)?;
                of_head.of_long_blocks +=
                    kld(self.run_with_long_blocks(&*exact, no_tokens, rows, &head.name)?)?;
            }
            progress.step(0)?;
        }

        let mut costs = match &self.judge {
            Judge::Gradients(_, costs) => costs.clone(),
            Judge::Trials(trials) => trials.costs(&klds),
        };
        if let Some(head) = head {
            // A head that is the embedding has both costs.
            costs.entry(head.name.clone()).or_default().add(of_head);
        }
        Ok(costs)
    }
}
