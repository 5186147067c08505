//! Keeps each finished stage, so that a run that is stopped goes on where it was.
//!
//! A stage leaves its tensors in the output, each model's stream after it, and a record of the coverage so
//! far. Those of the stage before are discarded only once all of these are on disk.

use std::cell::Cell;

use denforge_archs::Batch;
use denforge_formats::Result;
use denforge_kernels::{Activations, Backend};
use denforge_runtime::Progress;

use super::job::{CalibratedFile, CalibrationJob, Coverage};
use super::runner::Runner;
use crate::overlay::Overlay;

/// The streams on disk for one output: both models' before and after a stage, and one from its last tap.
pub const KEPT_STREAMS: usize = 5;

/// An output, and its partly quantized model.
pub struct Follower<'a, B: Backend> {
    pub file: CalibratedFile<'a>,
    pub runner: Runner<'a, B>,
}

/// All its runners stand at the same stage.
pub struct Work<'a, B: Backend> {
    pub source: Runner<'a, B>,
    /// Those that are unfinished.
    pub followers: Vec<Follower<'a, B>>,
}

fn record_name(stage: usize) -> String {
    format!("stage-{stage}")
}

/// The coverage up to a stage, if an earlier run has finished it for this file.
fn recall(job: &CalibrationJob, file: &CalibratedFile, done: usize) -> Option<Vec<Coverage>> {
    let is_written =
        job.tensors(file.choices).all(|(spec, _)| spec.stage > done || file.output.has(&spec.name));
    file.work_files.recall(&record_name(done)).filter(|_| is_written)
}

impl<'a, B: Backend> Work<'a, B> {
    /// At the first stage that some file still needs.
    pub fn resume(
        backend: &B,
        job: &CalibrationJob<'a>,
        batches: &'a [Batch],
        files: &'a mut [CalibratedFile],
        progress: &dyn Progress,
    ) -> Result<Self> {
        let runner = |name, activations, work_files| Runner {
            name,
            backend: backend.with_activations(activations),
            weights: Overlay::of(job.model),
            work_files,
            batches,
            index: 0,
            last_stage: 0,
            shortcut: Cell::new(None),
        };
        let mut source = runner("source", Activations::Int16, files[0].work_files);
        let mut followers = Vec::new();
        for file in files {
            let stages = job.calibrated(file.choices).map(|(spec, _)| spec.stage);
            let Some(last_stage) = stages.max() else { continue };
            if let Some(coverage) = recall(job, file, last_stage) {
                *file.coverage = coverage;
                continue;
            }
            // Int8 is what stock runtimes use, so its noise is corrected for too; it is also faster. FP4's noise
            // is left out even where the file is to have it: correcting for that shrinks the weights, and costs KLD.
            let runner = Runner { last_stage, ..runner("quantized", Activations::Int8, file.work_files) };
            let file = CalibratedFile { output: file.output, coverage: file.coverage, ..*file };
            followers.push(Follower { file, runner });
            source.last_stage = source.last_stage.max(last_stage);
        }
        let mut work = Self { source, followers };
        if !work.followers.is_empty() {
            work.catch_up(job, progress)?;
        }
        Ok(work)
    }

    /// Goes past what an earlier run finished, or else to the job's first stage.
    fn catch_up(&mut self, job: &CalibrationJob, progress: &dyn Progress) -> Result<()> {
        let Self { source, followers } = self;
        let start = *job.stages.start();
        let can_go_on_after = |&done: &usize| {
            let is_ready = |Follower { file, runner }: &Follower<B>| {
                recall(job, file, done).is_some() && runner.has(done + 1)
            };
            followers.iter().all(is_ready) && source.has(done + 1)
        };
        if let Some(done) = (start..source.last_stage).rev().find(can_go_on_after) {
            source.index = done + 1;
            for Follower { file, .. } in followers.iter_mut() {
                *file.coverage = recall(job, file, done).unwrap_or_default();
            }
        } else if start > 0 {
            // The stages before these are rounded elsewhere, so their error cannot be corrected for.
            progress.begin("running earlier blocks", start as u64);
            for index in 0..start {
                source.advance()?;
                source.discard(index);
                job.model.release_stage(index);
                progress.step(1)?;
            }
            followers.iter().try_for_each(|follower| follower.runner.copy(source))?;
        }
        let mut weights_left = 0;
        for Follower { file, runner } in followers {
            runner.index = source.index;
            let left = job.calibrated(file.choices).filter(|(spec, _)| spec.stage >= source.index);
            weights_left += left.map(|(_, choice)| choice.target.elements()).sum::<usize>();
        }
        progress.begin("quantizing", (weights_left * source.batches.len()) as u64);
        Ok(())
    }

    /// Puts out the current stage's tensors, and moves on to the next stage.
    pub fn keep(&mut self) -> Result<()> {
        let Self { source, followers } = self;
        let index = source.index;
        if source.goes_on() {
            source.advance()?;
        }
        for Follower { file, runner } in followers.iter_mut() {
            for (name, parts) in &runner.weights.finished {
                if !file.output.has(name) {
                    parts.iter().try_for_each(|part| file.output.put(name, part))?;
                }
            }
            if runner.goes_on() {
                runner.advance()?;
            }
            file.work_files.remember(&record_name(index), &file.coverage)?;
        }
        source.discard(index);
        for Follower { file, runner } in followers.iter() {
            runner.discard(index);
            index.checked_sub(1).inspect(|&before| file.work_files.discard(&record_name(before)));
        }
        followers.retain(|follower| follower.runner.last_stage > index);
        source.weights.model.release_stage(index);
        Ok(())
    }
}
