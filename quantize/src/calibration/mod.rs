//! `--method best`: the source and each partly quantized model run side by side, one stage at a time.

mod cost;
mod decoder;
mod group;
mod input_range;
mod members;
mod openings;
mod routed;
mod stage;
mod statistics;
mod stream;
mod text;
mod writer;

use std::ops::RangeInclusive;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Result, Tensor};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::{Model, Progress, sweep};

use crate::{Choice, WorkFiles};
pub use cost::estimate_seconds;
pub use group::Coverage;
pub use routed::{ROWS_PER_PRODUCT, VISIT_BYTES};
use stage::{Follower, StageWork};
use stream::ResidualStream;
pub use text::CalibrationText;
pub use writer::{Sampling, SamplingNeeds};

/// Where encoded tensors go.
pub trait Output {
    fn put(&mut self, name: &str, rows: &Tensor) -> Result<()>;
    /// Whether it holds the whole tensor, from this run or an earlier one.
    fn has(&self, name: &str) -> bool;
}

/// Which of its stage's inputs a tensor is calibrated on, if it is.
fn input_of(spec: &TensorSpec, choice: &Choice) -> Option<usize> {
    match spec.role {
        _ if !choice.is_searched() || spec.stage == TensorSpec::DRAFT => None,
        Role::Linear { group } | Role::Experts { group } | Role::Grouped { group, .. } => Some(group),
        Role::Head => Some(usize::MAX),
        _ => None,
    }
}

/// The record of a finished stage: the coverage up to it.
fn record_name(stage: usize) -> String {
    format!("stage-{stage}")
}

/// One output of a calibration.
pub struct CalibratedFile<'a> {
    /// One for each of the model's specs.
    pub choices: &'a [Choice],
    pub work_files: &'a WorkFiles,
    pub output: &'a mut dyn Output,
    /// Filled in as the job goes.
    pub coverage: &'a mut Vec<Coverage>,
}

/// What all the outputs are calibrated on.
pub struct CalibrationJob<'a> {
    pub model: &'a Model,
    pub stages: RangeInclusive<usize>,
    pub windows: &'a [Vec<u32>],
    /// How many experts there is memory to solve side by side.
    pub experts_at_once: usize,
    /// Whether FP4 activations get a static scale, which then comes with each tensor as its mark.
    pub has_static_scales: bool,
}

impl CalibrationJob<'_> {
    /// A file's tensors within the job's stages.
    fn tensors<'c>(&'c self, choices: &'c [Choice]) -> impl Iterator<Item = (&'c TensorSpec, &'c Choice)> {
        self.model.specs.iter().zip(choices).filter(|(spec, _)| self.stages.contains(&spec.stage))
    }

    fn calibrated<'c>(&'c self, choices: &'c [Choice]) -> impl Iterator<Item = (&'c TensorSpec, &'c Choice)> {
        self.tensors(choices).filter(|(spec, choice)| input_of(spec, choice).is_some())
    }

    fn last_stage(&self, file: &CalibratedFile) -> Option<usize> {
        self.calibrated(file.choices).map(|(spec, _)| spec.stage).max()
    }

    /// The coverage up to a stage, if an earlier run has finished it for this file.
    fn recall(&self, file: &CalibratedFile, done: usize) -> Option<Vec<Coverage>> {
        let is_written =
            self.tensors(file.choices).all(|(spec, _)| spec.stage > done || file.output.has(&spec.name));
        file.work_files.recall(&record_name(done)).filter(|_| is_written)
    }
}

/// Puts out each file's tensors of the job's stages, up to the last that calibration bears on. The source
/// runs once for all. It goes on after the last stage that an earlier run finished with the same work files.
pub fn encode_calibrated<B: Backend>(
    backend: &B,
    job: &CalibrationJob,
    files: &mut [CalibratedFile],
    progress: &dyn Progress,
) -> Result<()> {
    let CalibrationJob { model, stages, windows, .. } = job;
    let batches = sweep::batches(windows);
    let fine = backend.with_activations(Activations::Int16);
    // Int8 is what stock runtimes use, so its noise is corrected for too; it is also faster. FP4's noise
    // is left out even where the file is to have it: correcting for that shrinks the weights, and costs KLD.
    let rounding = backend.with_activations(Activations::Int8);
    let source =
        ResidualStream { backend: &fine, work_files: files[0].work_files, batches: &batches, name: "source" };
    let mut followers = Vec::new();
    for file in files {
        let Some(last_stage) = job.last_stage(file) else { continue };
        if let Some(coverage) = job.recall(file, last_stage) {
            *file.coverage = coverage;
            continue;
        }
        let stream =
            ResidualStream { backend: &rounding, work_files: file.work_files, name: "quantized", ..source };
        followers.push(Follower { file, stream, last_stage });
    }
    let Some(last_stage) = followers.iter().map(|follower| follower.last_stage).max() else { return Ok(()) };

    let can_go_on_after = |&done: &usize| {
        let is_ready = |follower: &Follower<B>| {
            job.recall(follower.file, done).is_some() && follower.stream.has(done + 1)
        };
        followers.iter().all(is_ready) && source.has(done + 1)
    };
    let done = (*stages.start()..last_stage).rev().find(can_go_on_after);
    if let Some(done) = done {
        for Follower { file, .. } in &mut followers {
            *file.coverage = job.recall(file, done).unwrap_or_default();
        }
    } else if *stages.start() > 0 {
        // The stages before these are rounded elsewhere, so their error cannot be corrected for.
        progress.begin("running earlier blocks", *stages.start() as u64);
        for index in 0..*stages.start() {
            source.advance(index, &*model.stage(index, &fine)?)?;
            source.discard(index);
            model.release_stage(index);
            progress.step(1)?;
        }
        followers.iter().try_for_each(|follower| follower.stream.copy(&source, *stages.start()))?;
    }
    let first_stage = done.map_or(*stages.start(), |done| done + 1);
    let left = followers.iter().flat_map(|follower| job.calibrated(follower.file.choices));
    let weights =
        left.filter(|(spec, _)| spec.stage >= first_stage).map(|(_, choice)| choice.target.elements());
    progress.begin("quantizing", (weights.sum::<usize>() * batches.len()) as u64);

    for index in first_stage..=last_stage {
        StageWork { job, source: &source, index, progress }.run(&mut followers)?;
        for Follower { file, .. } in &followers {
            file.work_files.remember(&record_name(index), &file.coverage)?;
        }
        source.discard(index);
        for Follower { file, stream, .. } in &followers {
            stream.discard(index);
            index.checked_sub(1).inspect(|&before| file.work_files.discard(&record_name(before)));
        }
        followers.retain(|follower| follower.last_stage > index);
        model.release_stage(index);
    }
    Ok(())
}
