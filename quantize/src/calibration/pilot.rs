//! A short calibration that runs the source alone, and gives its tensors to the caller and not to an output.

use denforge_formats::Result;
use denforge_kernels::{Activations, Backend};
use denforge_runtime::{Progress, sweep};

use super::batches::Batches;
use super::collect::{Collector, Side};
use super::job::{CalibrationJob, Chosen, Group};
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
    /// At the first stage. It leaves room on the device for rounding to `choices`, one for each spec.
    pub fn new(
        backend: &B,
        job: &'a CalibrationJob<'a>,
        batches: &'a Batches,
        choices: &[Choice],
        work_files: &'a WorkFiles,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let store = Store::new(backend, room_on(backend, job, &[choices])?, work_files)?;
        let backend = backend.with_activations(Activations::Rough);
        let mut source = Runner::new(backend, Overlay::of(job.model), store, &batches.all);
        source.last_stage = sweep::steps_per_token(job.model) as usize;
        Ok(Self { job, batches, source, work_files, progress: Quiet(progress) })
    }

    fn round(&mut self, group: &Group<'a>) -> Result<Replaced> {
        let Self { job, batches, source, work_files, progress } = self;
        let backend = &source.backend.with_activations(Activations::Rough);
        let collector = Collector { backend, job, batches, progress };
        let probes = &collector.probes(source, group)?;
        // With no correction it never runs.
        let mut idle = Runner::new(
            backend.with_activations(Activations::Rough),
            Overlay::of(job.model),
            source.store.clone(),
            &[],
        );
        let mut collected =
            collector.statistics(source, &mut [Side { runner: &mut idle, group }], group.is_last)?;
        Solver { backend, job, group, probes, progress }.solve(
            collected.remove(0),
            work_files,
            &mut Vec::new(),
        )
    }

    /// The current stage's tensors that calibration bears on.
    pub fn round_stage(&mut self, choices: &'a [Choice]) -> Result<Replaced> {
        let mut rounded = Replaced::new();
        self.source.load()?;
        for group in self.job.groups(choices, self.source.index).values() {
            rounded.extend(self.round(group)?);
        }
        Ok(rounded)
    }

    /// At the last stage, rounds a matrix by what the head is given.
    pub fn round_head(&mut self, head: Chosen<'a>) -> Result<Replaced> {
        self.source.load()?;
        self.round(&Group { members: vec![head], is_last: true })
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
