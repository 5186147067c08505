//! Collects statistics of one input, as the source and each partly quantized model give it.

mod input_range;
mod routed;
mod sums;

use std::collections::BTreeMap;

use denforge_archs::{Place, ProbeKind, Probes, Role, Stage, Tapped, TensorSpec};
use denforge_formats::Result;
use denforge_kernels::Backend;
use denforge_runtime::{Model, Phase, Progress};
use faer::{Mat, MatRef};

use super::job::{CalibrationJob, Group, input_of};
use super::runner::Runner;
use crate::Choice;
use crate::rounding::{Outputs, add_outer};
use crate::tuning::Tuning;
use input_range::InputRange;
pub use routed::RoutedInputs;
use routed::{ROWS_PER_PRODUCT, RoutedRecorder, Visit};
use sums::RunningSums;
pub use sums::Sums;

/// What one output's group saw.
pub struct Statistics<'a, B: Backend> {
    backend: &'a B,
    pub seen: Seen<'a, B>,
    /// Only for a static scale.
    pub range: Option<InputRange>,
}

pub enum Seen<'a, B: Backend> {
    Shared(RunningSums<'a, B>),
    Routed(RoutedRecorder<'a, B>),
}

/// How the source feels errors in the outputs of a group's layers, by weight.
#[derive(Default)]
pub struct ProbeSums {
    pub outputs: BTreeMap<String, Outputs>,
    /// The lower triangle of the Gram matrix of the averaged inputs.
    pub averages: BTreeMap<String, Mat<f32>>,
}

/// An output's model, and its layers on the input.
pub struct Side<'a, B: Backend> {
    pub runner: &'a Runner<'a, B>,
    pub group: &'a Group<'a>,
}

pub struct Collector<'a, B: Backend> {
    pub job: &'a CalibrationJob<'a>,
    pub source: &'a Runner<'a, B>,
    /// The source's current one.
    pub stage: Box<dyn Stage<B>>,
    pub progress: &'a dyn Progress,
}

impl<'a, B: Backend> Collector<'a, B> {
    /// They follow from the model alone, so that no output's types bear on another's.
    pub fn probes(&self, group: &Group) -> Result<ProbeSums> {
        let Self { job, source, stage, .. } = self;
        let mut sums = ProbeSums::default();
        if !job.model.specs.iter().any(|spec| spec.probes.is_some() && spec.input() == group.spec().input()) {
            return Ok(sums);
        }
        let step = source.batches.len().div_ceil(Tuning::PROBED_BATCHES).max(1);
        for (number, batch) in source.batches.iter().enumerate().step_by(step) {
            for probes in stage.probes(&source.backend, batch, &source.input(number)?)? {
                sums.add(probes, group.columns());
            }
        }
        Ok(sums)
    }

    /// One for each side. On the stage's last input, the source runs on to the stage's end.
    pub fn statistics(&self, sides: &[Side<B>], is_last: bool) -> Result<Vec<Statistics<'a, B>>> {
        let Self { source, stage, progress, .. } = self;
        let stages = sides.iter().map(|side| side.runner.stage()).collect::<Result<Vec<_>>>()?;
        let mut all = sides.iter().map(|side| self.begin(side)).collect::<Result<Vec<_>>>()?;
        let halts = !(is_last && source.goes_on());
        for (number, batch) in source.batches.iter().enumerate() {
            let mut expected = source.tap(number, &**stage, &sides[0].group.spec().name, halts)?;
            expected.apply_gates(&source.backend)?;
            for ((Side { runner, group }, stage), statistics) in sides.iter().zip(&stages).zip(&mut all) {
                let weight = &group.spec().name;
                let found = runner.tap(number, &**stage, weight, true)?;
                if group.is_last && runner.goes_on() {
                    runner.keep_last_tap(number, weight, &found)?;
                }
                progress.enter(Phase::Sums);
                statistics.add(&expected, found, &batch.positions)?;
                progress.enter(Phase::Passes);
                let weights = group.members.iter().map(|(_, choice)| choice.target.elements() as u64);
                progress.step(weights.sum())?;
            }
        }
        Ok(all)
    }

    fn begin(&self, Side { runner, group }: &Side<B>) -> Result<Statistics<'a, B>> {
        let (spec, choice) = group.members[0];
        let backend = &self.source.backend;
        let writes_stream = spec.place == Place::WritesStream;
        let seen = if let Role::Experts { .. } | Role::Grouped { .. } = spec.role {
            Seen::Routed(RoutedRecorder::new(backend, runner.work_files, group, writes_stream)?)
        } else {
            Seen::Shared(RunningSums::new(backend, &group.weights(self.job.model, 0)?, writes_stream)?)
        };
        let range = (self.job.has_static_scales && choice.fp4_inputs).then(InputRange::default);
        Ok(Statistics { backend, seen, range })
    }
}

impl<B: Backend> Statistics<'_, B> {
    fn add(&mut self, expected: &Tapped<B>, mut found: Tapped<B>, positions: &[u32]) -> Result<()> {
        if let Some(range) = &mut self.range {
            range.add(self.backend, &found.input)?;
        }
        found.apply_gates(self.backend)?;
        match &mut self.seen {
            Seen::Shared(sums) => sums.add(expected, &found, positions),
            Seen::Routed(recorder) => recorder.add(expected, &found, positions),
        }
    }
}

impl ProbeSums {
    fn add(&mut self, probes: Probes, size: usize) {
        match probes {
            Probes::Directions { weight, block, directions } => {
                let outputs = self.outputs.entry(weight);
                outputs.or_insert_with(|| Outputs::new(directions.len(), block)).add(&directions);
            }
            Probes::Averages { weight, rows } => {
                let gram = self.averages.entry(weight).or_insert_with(|| Mat::zeros(size, size));
                add_outer(
                    gram.as_mut(),
                    MatRef::from_column_major_slice(&rows, size, rows.len() / size),
                    1.0,
                );
            }
        }
    }
}

/// What collecting takes for one tensor, in bytes.
pub struct CollectingNeeds {
    /// One matrix's sums.
    pub sums: usize,
    /// The rows from which an expert's sums are made.
    pub rows: usize,
    pub for_each_token: usize,
    pub disk_for_each_token: usize,
}

impl CollectingNeeds {
    /// `None` unless it is calibrated.
    pub fn of(model: &Model, spec: &TensorSpec, choice: &Choice) -> Option<Self> {
        input_of(spec, choice)?;
        let row = size_of::<f32>() * choice.target.columns();
        let matrix = size_of::<f32>() * choice.target.elements() / spec.matrices();
        // The Gram matrix, its like for the errors and for any averages, and then the weights and their drift.
        let squares = 2 + usize::from(spec.probes == Some(ProbeKind::Averages));
        let sums = squares * row * choice.target.columns() + 2 * matrix;
        if spec.matrices() == 1 {
            return Some(Self { sums, rows: 0, for_each_token: 0, disk_for_each_token: row });
        }
        let visits = (spec.matrices() as f64 * model.arch.share_of_tokens(spec)).ceil() as usize;
        // An expert's gate and up read the token's own row. Each row is kept with the source's.
        let inputs = if spec.is_routed() && !spec.place.is_last() { 1 } else { visits };
        Some(Self {
            sums,
            rows: size_of::<f32>() * 6 * ROWS_PER_PRODUCT * model.arch.dimensions().stream_width,
            for_each_token: visits * size_of::<Visit>(),
            disk_for_each_token: 2 * inputs * row,
        })
    }
}
