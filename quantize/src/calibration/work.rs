//! Takes the models from stage to stage, puts out their tensors, and goes on where a stopped run was.

use denforge_formats::{Result, Tensor};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::Progress;

use super::batches::Batches;
use super::checkpoint::{
    Checkpoint, QUANTIZED, SOURCE, SavedStream, Saver, StreamName, load_stream, record_name,
};
use super::job::{CalibratedFile, CalibrationJob, Coverage};
use super::room::room_on;
use super::runner::Runner;
use super::store::Store;
use crate::WorkFiles;
use crate::overlay::{Overlay, Replaced};

/// The disk that a model's stream may take, in multiples of its size: itself, two checkpoints, and as much in
/// rounded tensors that wait for the next.
pub const STREAM_COPIES: usize = 4;

/// An output, and its partly quantized model. That model runs only if the effort corrects.
pub struct Follower<'a, B: Backend> {
    pub file: CalibratedFile<'a>,
    pub runner: Runner<'a, B>,
    /// Those of the stages since the last checkpoint. A run that goes on from there may round them otherwise,
    /// as on another device, so the output gets them only with the next.
    waiting: Replaced,
}

/// All its runners stand at the same stage.
pub struct Work<'a, B: Backend> {
    pub source: Runner<'a, B>,
    /// Those that are unfinished.
    pub followers: Vec<Follower<'a, B>>,
    corrects: bool,
    source_files: &'a WorkFiles,
    saver: Saver,
}

/// The coverage up to a stage, if an earlier run has finished it for this file.
fn recall(job: &CalibrationJob, file: &CalibratedFile, done: usize) -> Option<Vec<Coverage>> {
    let is_written =
        job.tensors(file.choices).all(|(spec, _)| spec.stage > done || file.output.has(&spec.name));
    file.work_files.recall(&record_name(done)).filter(|_| is_written)
}

impl<B: Backend> Follower<'_, B> {
    fn put_out(&mut self) -> Result<()> {
        for (name, parts) in self.waiting.drain() {
            if !self.file.output.has(&name) {
                parts.iter().try_for_each(|part| self.file.output.put(&name, part))?;
                parts.iter().for_each(Tensor::release);
            }
        }
        Ok(())
    }
}

impl<'a, B: Backend> Work<'a, B> {
    /// At the first stage that some file still needs.
    pub fn resume(
        backend: &B,
        job: &CalibrationJob<'a>,
        batches: &'a Batches,
        files: &'a mut [CalibratedFile],
        progress: &dyn Progress,
    ) -> Result<Self> {
        let source_files = files[0].work_files;
        let choices = Vec::from_iter(files.iter().map(|file| file.choices));
        let store = Store::new(backend, room_on(backend, job, &choices)?, source_files)?;
        // FP4's noise is left out even where the file is to have it: correcting for that shrinks the weights,
        // and costs KLD.
        let runner = || {
            let backend = backend.with_activations(Activations::Rough);
            Runner::new(backend, Overlay::of(job.model), store.clone(), &batches.all)
        };
        let mut source = runner();
        let mut followers = Vec::new();
        for file in files {
            let stages = job.calibrated(file.choices).map(|(spec, _)| spec.stage);
            let Some(last_stage) = stages.max() else { continue };
            if let Some(coverage) = recall(job, file, last_stage) {
                *file.coverage = coverage;
                continue;
            }
            let mut runner = runner();
            runner.last_stage = last_stage;
            let file = CalibratedFile { output: file.output, coverage: file.coverage, ..*file };
            followers.push(Follower { file, runner, waiting: Replaced::new() });
            source.last_stage = source.last_stage.max(last_stage);
        }
        let corrects = job.effort.corrects;
        let mut work = Self { source, followers, corrects, source_files, saver: Saver::after(None) };
        if !work.followers.is_empty() {
            work.catch_up(job, progress)?;
        }
        Ok(work)
    }

    /// Goes past what an earlier run finished, or else to the job's first stage.
    fn catch_up(&mut self, job: &CalibrationJob, progress: &dyn Progress) -> Result<()> {
        let start = *job.stages.start();
        for done in (start..self.source.last_stage).rev() {
            if self.restore(job, done)? {
                break;
            }
        }
        let Self { source, followers, corrects, .. } = self;
        if source.index < start {
            // The stages before these are rounded elsewhere, so their error cannot be corrected for.
            progress.begin("running earlier blocks", start as u64);
            for index in 0..start {
                source.advance()?;
                job.model.release_stage(index);
                progress.step(1)?;
            }
            for follower in followers.iter_mut().filter(|_| *corrects) {
                follower.runner.set_stream(source.stream());
            }
        }
        let mut weights_left = 0;
        for Follower { file, runner, .. } in followers {
            runner.index = source.index;
            let left = job.calibrated(file.choices).filter(|(spec, _)| spec.stage >= source.index);
            weights_left += left.map(|(_, choice)| choice.target.elements()).sum::<usize>();
        }
        progress.begin("quantizing", (weights_left * source.batches.len()) as u64);
        Ok(())
    }

    /// Goes to the checkpoint after this stage, if all of it is there.
    fn restore(&mut self, job: &CalibrationJob, stage: usize) -> Result<bool> {
        let records = self.followers.iter().map(|follower| recall(job, &follower.file, stage));
        let Some(records) = records.collect::<Option<Vec<_>>>() else { return Ok(false) };
        let Runner { store, backend, batches, .. } = &self.source;
        let load = |files, model| load_stream(store, backend, batches, StreamName { files, model, stage });
        let Some(source) = load(self.source_files, SOURCE)? else { return Ok(false) };
        let running = self.followers.iter().filter(|_| self.corrects);
        let streams = running.map(|follower| load(follower.file.work_files, QUANTIZED));
        let Some(streams) = streams.collect::<Result<Option<Vec<_>>>>()? else { return Ok(false) };

        self.source.set_stream(source);
        self.source.index = stage + 1;
        for (follower, stream) in self.followers.iter_mut().zip(streams) {
            follower.runner.set_stream(stream);
        }
        for (follower, coverage) in self.followers.iter_mut().zip(records) {
            *follower.file.coverage = coverage;
        }
        self.saver = Saver::after(Some(stage));
        Ok(true)
    }

    /// Moves on to the next stage, with a checkpoint if one is due.
    pub fn advance(&mut self) -> Result<()> {
        let stage = self.source.index;
        // The source comes last, since a card shares its weights with the others.
        for follower in &mut self.followers {
            let runner = &mut follower.runner;
            if self.corrects && runner.goes_on() {
                runner.advance()?;
            }
            runner.index = stage + 1;
            runner.weights.finished.values().flatten().for_each(Tensor::release);
            follower.waiting.extend(runner.weights.finished.drain());
            if runner.last_stage == stage {
                follower.put_out()?;
                self.saver.finish(follower.file.work_files, stage, follower.file.coverage)?;
            }
        }
        self.followers.retain(|follower| follower.runner.last_stage > stage);
        if self.followers.is_empty() {
            self.saver.discard_source(self.source_files);
        } else {
            self.source.advance()?;
            self.save_if_due(stage)?;
        }
        self.source.weights.model.release_stage(stage);
        Ok(())
    }

    fn save_if_due(&mut self, stage: usize) -> Result<()> {
        let source =
            SavedStream { files: self.source_files.clone(), model: SOURCE, stream: self.source.stream() };
        let mut checkpoint = Checkpoint { stage, streams: vec![source], records: Vec::new() };
        for Follower { file, runner, .. } in self.followers.iter().filter(|_| self.corrects) {
            let files = file.work_files.clone();
            checkpoint.streams.push(SavedStream { files, model: QUANTIZED, stream: runner.stream() });
        }
        let waiting = self.followers.iter().flat_map(|follower| follower.waiting.values().flatten());
        if !self.saver.is_due(&checkpoint, waiting.map(|part| part.data().len()).sum()) {
            return Ok(());
        }
        for follower in &mut self.followers {
            follower.put_out()?;
            checkpoint.records.push((follower.file.work_files.clone(), follower.file.coverage.clone()));
        }
        self.saver.save(checkpoint)
    }
}
