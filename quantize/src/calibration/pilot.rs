//! A short calibration that runs the source alone, and gives its tensors to the caller and not to an output.

use std::collections::BTreeSet;

use denforge_formats::Result;
use denforge_kernels::{Activations, Backend};
use denforge_runtime::{Progress, sweep};

use super::batches::Batches;
use super::collect::{Collector, Side};
use super::job::{CalibrationJob, Group};
use super::room::room_on;
use super::runner::Runner;
use super::solve::Solver;
use super::store::Store;
use crate::overlay::{Overlay, Replaced};
use crate::{Choice, WorkFiles};

/// It tells nothing of its own, since it is a part of a longer step.
struct Quiet<'a>(&'a dyn Progress);

impl Progress for Quiet<'_> {
    fn begin(&self, _: &str, _: u64) {}
    fn advance(&self, _: u64) {}
    fn warn(&self, _: &str) {}

    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

pub struct Pilot<'a, B: Backend> {
    /// Its effort must not correct.
    job: &'a CalibrationJob<'a>,
    batches: &'a Batches,
    source: Runner<'a, B>,
    work_files: &'a WorkFiles,
    progress: Quiet<'a>,
}

impl<'a, B: Backend> Pilot<'a, B> {
    /// At the first stage. It leaves room on the device for rounding to the `choices` of each file.
    pub fn new(
        backend: &B,
        job: &'a CalibrationJob<'a>,
        batches: &'a Batches,
        choices: &[&[Choice]],
        work_files: &'a WorkFiles,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let store = Store::new(backend, room_on(backend, job, choices)?, work_files)?;
        let backend = backend.with_activations(Activations::Rough);
        let mut source = Runner::new(backend, Overlay::of(job.model), store, &batches.all);
        source.last_stage = sweep::steps_per_token(job.model) as usize;
        Ok(Self { job, batches, source, work_files, progress: Quiet(progress) })
    }

    /// Rounds one input's layers, for each file that has a group of them.
    fn round<const N: usize>(
        &mut self,
        groups: [Option<Group<'a>>; N],
        is_last: bool,
    ) -> Result<[Replaced; N]> {
        let Self { job, batches, source, work_files, progress } = self;
        let mut rounded = [(); N].map(|()| Replaced::new());
        let (groups, places): (Vec<_>, Vec<_>) = groups
            .iter()
            .zip(&mut rounded)
            .filter_map(|(group, place)| Some((group.as_ref()?, place)))
            .unzip();
        let Some(first) = groups.first() else { return Ok(rounded) };
        let backend = &source.backend.with_activations(Activations::Rough);
        let collector = Collector { backend, job, batches, progress };
        let probes = &collector.probes(source, first)?;
        // With no correction these never run.
        let idle = |_| {
            let backend = backend.with_activations(Activations::Rough);
            Runner::new(backend, Overlay::of(job.model), source.store.clone(), &[])
        };
        let mut runners = Vec::from_iter(groups.iter().map(idle));
        let mut sides =
            Vec::from_iter(runners.iter_mut().zip(&groups).map(|(runner, group)| Side { runner, group }));
        let collected = collector.statistics(source, &mut sides, is_last)?;
        for ((group, place), statistics) in groups.iter().zip(places).zip(collected) {
            *place = Solver { backend, job, group, probes, progress }.solve(
                statistics,
                work_files,
                &mut Vec::new(),
            )?;
        }
        Ok(rounded)
    }

    /// For each file, the current stage's tensors that calibration bears on.
    pub fn round_stage<const N: usize>(&mut self, choices: [&'a [Choice]; N]) -> Result<[Replaced; N]> {
        let mut rounded = [(); N].map(|()| Replaced::new());
        self.source.load()?;
        let mut groups = choices.map(|choices| self.job.groups(choices, self.source.index));
        let inputs = BTreeSet::from_iter(groups.iter().flat_map(|groups| groups.keys().copied()));
        for input in &inputs {
            let found = self
                .round(groups.each_mut().map(|groups| groups.remove(input)), Some(input) == inputs.last())?;
            rounded.iter_mut().zip(found).for_each(|(rounded, found)| rounded.extend(found));
        }
        Ok(rounded)
    }

    /// At the last stage, rounds the matrix at this place among the specs by what the head is given.
    pub fn round_head<const N: usize>(
        &mut self,
        index: usize,
        choices: [&'a [Choice]; N],
    ) -> Result<[Replaced; N]> {
        self.source.load()?;
        let spec = &self.job.model.specs[index];
        let group = |choice: &'a Choice| {
            choice.is_searched().then(|| Group { members: vec![(spec, choice)], is_last: true })
        };
        self.round(choices.map(|choices| group(&choices[index])), true)
    }

    pub fn advance(&mut self) -> Result<()> {
        self.source.advance()?;
        self.progress.step(0)
    }

    pub fn advance_to_head(&mut self) -> Result<()> {
        while self.source.goes_on() {
            self.advance()?;
            self.job.model.release_stage(self.source.index - 1);
        }
        Ok(())
    }
}
