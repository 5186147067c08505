//! Saves the streams after a stage, so that a run that is stopped can go on from there.
//!
//! A checkpoint is each model's stream, and then a record of each output's coverage. The one before it is
//! discarded only once all of these are on disk.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use denforge_archs::Batch;
use denforge_formats::{Error, Result};
use denforge_kernels::Backend;

use super::job::Coverage;
use super::runner::Stream;
use super::store::Store;
use crate::WorkFiles;

pub const SOURCE: &str = "source";
pub const QUANTIZED: &str = "quantized";
/// A CPU's checkpoints come no faster than this, so that a disk is busy with them for a small share of the time.
pub const BYTES_PER_SECOND: f64 = 30e6;
/// A card's take so many times the bytes of the tensors that they secure, which is a few minutes' work at most.
pub const BYTES_PER_ROUNDED_BYTE: usize = 4;
/// Streams up to this size are saved after every stage.
pub const SMALL_BYTES: usize = 16 << 20;

pub fn record_name(stage: usize) -> String {
    format!("stage-{stage}")
}

fn stream_name(model: &str, stage: usize) -> String {
    format!("{model}-{stage}")
}

/// The stream after a stage. `None` unless an earlier run has left it whole.
pub fn load_stream<B: Backend>(
    store: &Arc<Store<B>>,
    backend: &B,
    batches: &[Batch],
    stream: StreamName,
) -> Result<Option<Stream<B>>> {
    let Some(mut saved) = stream.files.open(&stream_name(stream.model, stream.stage)) else {
        return Ok(None);
    };
    let tokens: usize = batches.iter().map(|batch| batch.tokens.len()).sum();
    let columns = (saved.bytes / size_of::<f32>() / tokens).max(1);
    let mut parts = Vec::new();
    for batch in batches {
        let mut values = vec![0.0_f32; batch.tokens.len() * columns];
        if saved.read(bytemuck::cast_slice_mut(&mut values)).is_none() {
            return Ok(None);
        }
        parts.push(store.keep(backend.upload(&values, columns)?)?);
    }
    Ok(saved.was_intact().then_some(parts))
}

#[derive(Clone, Copy)]
pub struct StreamName<'a> {
    pub files: &'a WorkFiles,
    pub model: &'static str,
    pub stage: usize,
}

pub struct SavedStream<B: Backend> {
    pub files: WorkFiles,
    pub model: &'static str,
    pub stream: Stream<B>,
}

pub struct Checkpoint<B: Backend> {
    pub stage: usize,
    pub streams: Vec<SavedStream<B>>,
    /// For each output.
    pub records: Vec<(WorkFiles, Vec<Coverage>)>,
}

impl<B: Backend> Checkpoint<B> {
    fn bytes(&self) -> usize {
        self.streams.iter().flat_map(|saved| &saved.stream).map(|part| part.bytes()).sum()
    }

    fn write(self, earlier: Option<usize>) -> Result<()> {
        for SavedStream { files, model, stream } in &self.streams {
            let mut draft = files.create(&stream_name(model, self.stage))?;
            stream.iter().try_for_each(|part| draft.write(bytemuck::cast_slice(&part.values()?)))?;
            draft.finish()?;
        }
        for (files, coverage) in &self.records {
            files.remember(&record_name(self.stage), coverage)?;
        }
        if let Some(earlier) = earlier {
            self.streams.iter().for_each(|saved| saved.files.discard(&stream_name(saved.model, earlier)));
            self.records.iter().for_each(|(files, _)| files.discard(&record_name(earlier)));
        }
        Ok(())
    }
}

pub struct Saver {
    /// Of the last checkpoint.
    stage: Option<usize>,
    time: Instant,
    writing: Option<JoinHandle<Result<()>>>,
}

impl Saver {
    /// `stage` is that of the checkpoint from which the job goes on.
    pub fn after(stage: Option<usize>) -> Self {
        Self { stage, time: Instant::now(), writing: None }
    }

    /// Rounded tensors wait on disk for a checkpoint, and may take as many bytes as it does.
    pub fn is_due<B: Backend>(&self, checkpoint: &Checkpoint<B>, waiting_bytes: usize) -> bool {
        let bytes = checkpoint.bytes();
        let earned = match &self.writing {
            // To wait for the last one would hold up the card.
            Some(writing) if !writing.is_finished() => 0,
            _ if B::HAS_OWN_MEMORY => BYTES_PER_ROUNDED_BYTE * waiting_bytes,
            _ => (self.time.elapsed().as_secs_f64() * BYTES_PER_SECOND) as usize,
        };
        bytes <= SMALL_BYTES.max(waiting_bytes).max(earned)
    }

    /// A card goes on computing while another thread writes.
    pub fn save<B: Backend>(&mut self, mut checkpoint: Checkpoint<B>) -> Result<()> {
        self.wait()?;
        self.time = Instant::now();
        let earlier = self.stage.replace(checkpoint.stage);
        if !B::HAS_OWN_MEMORY {
            return checkpoint.write(earlier);
        }
        for part in checkpoint.streams.iter_mut().flat_map(|saved| &mut saved.stream) {
            *part = part.on_host()?;
        }
        let writing = thread::Builder::new().spawn(move || checkpoint.write(earlier));
        let failed = |error| Error::environment(format!("cannot start a thread: {error}; lower --threads"));
        self.writing = Some(writing.map_err(failed)?);
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        let join =
            |writing: JoinHandle<_>| writing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.writing.take().map_or(Ok(()), join)
    }

    /// Notes that an output has all its calibrated tensors, after which it needs no stream.
    pub fn finish(&mut self, files: &WorkFiles, stage: usize, coverage: &[Coverage]) -> Result<()> {
        self.wait()?;
        files.remember(&record_name(stage), &coverage)?;
        if let Some(earlier) = self.stage {
            files.discard(&stream_name(QUANTIZED, earlier));
            files.discard(&record_name(earlier));
        }
        Ok(())
    }

    /// Frees the disk of the source's stream, once every output is finished.
    pub fn discard_source(&self, files: &WorkFiles) {
        self.stage.inspect(|&stage| files.discard(&stream_name(SOURCE, stage)));
    }
}

/// A job that fails or is interrupted keeps the checkpoint that it was writing.
impl Drop for Saver {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
