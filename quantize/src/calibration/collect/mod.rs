//! Collects statistics of one input, as the source and each partly quantized model give it.

mod firsts;
mod input_range;
mod probes;
mod routed;
mod sums;

use std::sync::Arc;

use denforge_archs::{Place, ProbeKind, Role, Tapped, TensorSpec};
use denforge_formats::Result;
use denforge_kernels::Backend;
use denforge_runtime::{Model, Phase, Progress, sweep};

use super::batches::Batches;
use super::job::{CalibrationJob, Group, input_of, is_tied_head};
use super::runner::Runner;
use super::store::Kept;
use crate::Choice;
use input_range::InputRange;
pub use probes::ProbeSums;
pub use routed::RoutedInputs;
use routed::{RoutedRecorder, Visit};
use sums::RunningSums;
pub use sums::Sums;

/// What one output's group saw.
pub struct Statistics<'a, B: Backend> {
    pub seen: Seen<'a, B>,
    /// Only for a static scale.
    pub range: Option<InputRange<'a, B>>,
}

pub enum Seen<'a, B: Backend> {
    Shared(RunningSums<'a, B>),
    Routed(RoutedRecorder<'a, B>),
}

/// An output's model, and its layers on the input.
pub struct Side<'s, 'a, B: Backend> {
    pub runner: &'s mut Runner<'a, B>,
    pub group: &'s Group<'a>,
}

pub struct Collector<'c, B: Backend> {
    pub backend: &'c B,
    pub job: &'c CalibrationJob<'c>,
    pub batches: &'c Batches,
    pub progress: &'c dyn Progress,
}

impl<'c, B: Backend> Collector<'c, B> {
    /// They follow from the model alone, so that no output's types bear on another's.
    pub fn probes(&self, source: &Runner<B>, group: &Group) -> Result<ProbeSums> {
        let is_probed = |spec: &TensorSpec| {
            spec.probes.is_some() && spec.stage == source.index && spec.input() == group.spec().input()
        };
        let chunks = if self.job.model.specs.iter().any(is_probed) { &self.batches.probed[..] } else { &[] };
        ProbeSums::of(source, chunks)
    }

    /// One for each side. On the stage's last input, the source runs on to the stage's end.
    pub fn statistics<'a>(
        &self,
        source: &mut Runner<'a, B>,
        sides: &mut [Side<'_, 'a, B>],
        is_last: bool,
    ) -> Result<Vec<Statistics<'c, B>>> {
        let corrects = self.job.effort.corrects;
        for Side { runner, group } in sides.iter_mut().filter(|_| corrects) {
            runner.load()?;
            if group.is_last {
                runner.try_as_last_layer(group.members[0].0)?;
            }
        }
        let mut all = sides.iter().map(|side| self.begin(side)).collect::<Result<Vec<_>>>()?;
        let halts = !(is_last && source.goes_on());
        for (number, batch) in self.batches.all.iter().enumerate() {
            let mut expected = source.tap(number, &sides[0].group.spec().name, halts)?;
            all.iter_mut().filter(|_| !corrects).try_for_each(|statistics| statistics.measure(&expected))?;
            expected.apply_gates(self.backend)?;
            for (Side { runner, group }, statistics) in sides.iter_mut().zip(&mut all) {
                if corrects {
                    let mut found = runner.tap(number, &group.spec().name, true)?;
                    statistics.measure(&found)?;
                    found.apply_gates(self.backend)?;
                    self.progress.enter(Phase::Sums);
                    let expected = self.job.effort.corrects_in(group.spec()).then_some(&expected);
                    let kept = statistics.add(&found, expected, &batch.positions)?;
                    runner.wait_at(number, found, kept)?;
                } else {
                    self.progress.enter(Phase::Sums);
                    statistics.add(&expected, None, &batch.positions)?;
                }
                self.progress.enter(Phase::Passes);
                let weights = group.members.iter().map(|(_, choice)| choice.target.elements() as u64);
                self.progress.step(weights.sum())?;
            }
        }
        Ok(all)
    }

    fn begin(&self, Side { runner, group }: &Side<B>) -> Result<Statistics<'c, B>> {
        let (spec, choice) = group.members[0];
        let backend = self.backend;
        let writes_stream = spec.place == Place::WritesStream;
        let seen = if let Role::Experts { .. } | Role::Grouped { .. } = spec.role {
            Seen::Routed(RoutedRecorder::new(backend, runner.store.clone(), group, writes_stream))
        } else {
            let corrected =
                if self.job.effort.corrects { group.weights(self.job.model, 0)? } else { Vec::new() };
            Seen::Shared(RunningSums::new(backend, group.columns(), &corrected, writes_stream)?)
        };
        let range = (self.job.has_static_scales && choice.fp4_inputs).then(|| InputRange::new(backend));
        Ok(Statistics { seen, range })
    }
}

impl<B: Backend> Statistics<'_, B> {
    /// Takes a tap before its gates are applied.
    fn measure(&mut self, found: &Tapped<B>) -> Result<()> {
        self.range.as_mut().map_or(Ok(()), |range| range.add(&found.input))
    }

    /// `expected` is the source's tap, if errors are corrected. It gives the input, if it had to keep it.
    fn add(
        &mut self,
        found: &Tapped<B>,
        expected: Option<&Tapped<B>>,
        positions: &[u32],
    ) -> Result<Option<Arc<Kept<B>>>> {
        match &mut self.seen {
            Seen::Shared(sums) => sums.add(found, expected, positions).map(|()| None),
            Seen::Routed(recorder) => recorder.add(found, expected, positions).map(Some),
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
    /// In the store.
    pub kept_for_each_token: usize,
}

impl CollectingNeeds {
    /// `None` unless it is calibrated.
    pub fn of(model: &Model, spec: &TensorSpec, choice: &Choice) -> Option<Self> {
        let row = size_of::<f32>() * choice.target.columns();
        if choice.is_searched() && is_tied_head(model, spec) {
            let sums = row * choice.target.columns();
            return Some(Self { sums, rows: 0, for_each_token: 0, kept_for_each_token: 0 });
        }
        input_of(spec, choice)?;
        let matrix = size_of::<f32>() * choice.target.elements() / spec.matrices();
        // The Gram matrix, its like for the errors and for any averages, and then the weights and their drift.
        let squares = 2 + usize::from(spec.probes == Some(ProbeKind::Averages));
        let sums = squares * row * choice.target.columns() + 2 * matrix;
        if spec.matrices() == 1 {
            return Some(Self { sums, rows: 0, for_each_token: 0, kept_for_each_token: row });
        }
        let visits = (spec.matrices() as f64 * model.arch.share_of_tokens(spec)).ceil() as usize;
        // An expert's gate and up read the token's own row. Each row is kept with the source's.
        let inputs = if spec.is_routed() && !spec.place.is_last() { 1 } else { visits };
        Some(Self {
            sums,
            rows: size_of::<f32>() * 6 * sweep::CHUNK_TOKENS * model.arch.dimensions().stream_width,
            for_each_token: visits * size_of::<Visit>(),
            kept_for_each_token: 2 * inputs * row,
        })
    }
}
