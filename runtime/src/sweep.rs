//! The stage-by-stage loop: one stage is in memory, and every window goes through it before the next.

use denforge_archs::{Architecture, Batch, DraftHead, Pass, Stage, TensorSpec};
use denforge_formats::{Context, Result, Source, bail, invalid};
use denforge_kernels::Backend;

use crate::{Model, Progress};

/// Enough rows to keep a matrix product busy, and few enough to keep its outputs small.
pub const CHUNK_TOKENS: usize = 1024;
/// Values of residual stream that one sweep holds for a model. Longer texts take several sweeps.
const STREAM_FLOATS: usize = 64 << 20;
/// Logits held at once for a model, whatever the vocabulary and the context.
pub const LOGIT_FLOATS: usize = 12 << 20;

/// A model, or other weights in the shape of one.
pub trait Network: Source {
    fn model(&self) -> &Model;

    /// What builds this stage from its weights.
    fn architecture(&self, _stage: usize) -> &Architecture {
        &self.model().arch
    }

    /// Lets the pages of a stage's weights leave memory.
    fn release(&self, stage: usize) {
        self.model().release_stage(stage);
    }
}

impl Network for Model {
    fn model(&self) -> &Model {
        self
    }
}

pub fn load_stage<B: Backend>(backend: &B, network: &dyn Network, index: usize) -> Result<Box<dyn Stage<B>>> {
    network.architecture(index).stage(index, backend, network).within(network.model().path.display())
}

/// Groups windows, each a sequence of its own, into batches.
pub fn batches(windows: &[Vec<u32>]) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::new();
    for window in windows {
        if batches.last().is_none_or(|last| last.tokens.len() + window.len() > CHUNK_TOKENS) {
            batches.push(Batch::default());
        }
        let last = batches.len() - 1;
        batches[last].push(window, 0);
    }
    batches
}

/// How many windows of `length` tokens one sweep takes.
pub fn windows_per_sweep(model: &Model, length: usize) -> usize {
    (STREAM_FLOATS / model.arch.dimensions().stream_width / length).max(1)
}

/// How many rows to give the head at once.
pub fn rows_per_head_call(model: &Model) -> usize {
    (LOGIT_FLOATS / model.arch.dimensions().vocabulary).max(1)
}

/// What the first stage is given.
pub fn no_input<B: Backend>(backend: &B) -> Result<B::Buf> {
    backend.upload(&[], 1)
}

/// Runs a stage on sequences that start with this batch.
pub fn forward<B: Backend>(backend: &B, stage: &dyn Stage<B>, batch: &Batch, x: B::Buf) -> Result<B::Buf> {
    Pass::new(backend, batch).run_fresh(stage, x)?.ok_or_else(|| invalid!("a stage halted with no tap set"))
}

/// Progress steps that [`hidden_states`] takes for each token.
pub fn steps_per_token(model: &Model) -> u64 {
    model.arch.stage_names().len() as u64 - 1
}

/// The input of the head, for each batch.
pub fn hidden_states<B: Backend>(
    backend: &B,
    network: &dyn Network,
    batches: &[Batch],
    progress: &dyn Progress,
) -> Result<Vec<B::Buf>> {
    let mut streams = batches.iter().map(|_| no_input(backend)).collect::<Result<Vec<_>>>()?;
    let stages = steps_per_token(network.model()) as usize;
    let mut next = None;
    for index in 0..stages {
        let stage = next.map_or_else(|| load_stage(backend, network, index), Ok)?;
        let outputs = streams.into_iter().zip(batches).map(|(x, batch)| {
            let output = forward(backend, &*stage, batch, x)?;
            progress.step(batch.tokens.len() as u64).map(|()| output)
        });
        streams = outputs.collect::<Result<_>>()?;
        network.release(index);
        // A GPU is still at work on this stage. If it has no room for both, the next one loads afterwards.
        next = (B::QUEUES_WORK && index + 1 < stages)
            .then(|| load_stage(backend, network, index + 1).ok())
            .flatten();
    }
    Ok(streams)
}

/// A model's last stage.
pub struct Head<'a, B: Backend> {
    backend: &'a B,
    stage: Box<dyn Stage<B>>,
}

impl<'a, B: Backend> Head<'a, B> {
    pub fn load(backend: &'a B, network: &dyn Network) -> Result<Self> {
        let last = steps_per_token(network.model()) as usize;
        Ok(Self::of(backend, load_stage(backend, network, last)?))
    }

    pub(crate) fn of(backend: &'a B, stage: Box<dyn Stage<B>>) -> Self {
        Self { backend, stage }
    }

    pub fn logits(&self, hidden: &B::Buf, rows: &[usize]) -> Result<B::Buf> {
        forward(self.backend, &*self.stage, &Batch::default(), self.backend.select_rows(hidden, rows)?)
    }
}

pub fn check_tokens(model: &Model, tokens: &[u32]) -> Result<()> {
    let vocabulary = model.arch.dimensions().vocabulary;
    let Some(index) = tokens.iter().position(|&token| token as usize >= vocabulary) else { return Ok(()) };
    bail!(
        "token {index} has the id {}, outside the vocabulary of {vocabulary}; use ids from this model's tokenizer",
        tokens[index] as i32
    )
}

/// The batch that a draft head sees: each sequence without its first token.
pub(crate) fn shifted(batch: &Batch) -> Batch {
    let mut shifted = Batch::default();
    for run in batch.runs().filter(|run| run.rows.len() > 1) {
        shifted.push(&batch.tokens[run.rows][1..], 0);
    }
    shifted
}

/// Takes the model's [`hidden_states`] through its draft head, and gives that head's last stage. Each row
/// then belongs to a token of the [`shifted`] batch.
pub(crate) fn through_draft_head<'a, B: Backend>(
    backend: &'a B,
    model: &Model,
    batches: &[Batch],
    hidden: &mut [B::Buf],
) -> Result<Head<'a, B>> {
    let DraftHead { stages, output, seeds } = model.draft_head(backend)?;
    for (hidden, batch) in hidden.iter_mut().zip(batches) {
        let followed: Vec<usize> = batch.runs().flat_map(|run| run.rows.start..run.rows.end - 1).collect();
        if !followed.is_empty() {
            let seeds = seeds.of_model(backend, backend.select_rows(hidden, &followed)?)?;
            let batch = shifted(batch);
            *hidden = stages.iter().try_fold(seeds, |x, stage| forward(backend, &**stage, &batch, x))?;
        }
    }
    model.release_stage(TensorSpec::DRAFT);
    Ok(Head::of(backend, output))
}

/// Hands `sink` the logits of every token, in order, a few rows at a time. With `drafted`, they are the
/// draft head's, which has none for the first token of a window.
pub fn all_logits<B: Backend>(
    backend: &B,
    model: &Model,
    windows: &[Vec<u32>],
    drafted: bool,
    progress: &dyn Progress,
    mut sink: impl FnMut(&[f32]) -> Result<()>,
) -> Result<()> {
    let tokens: usize = windows.iter().map(Vec::len).sum();
    progress.begin("computing logits", tokens as u64 * steps_per_token(model));
    for windows in windows.chunks(windows_per_sweep(model, windows.first().map_or(1, Vec::len))) {
        let mut batches = batches(windows);
        let mut hidden = hidden_states(backend, model, &batches, progress)?;
        let head = if drafted {
            let head = through_draft_head(backend, model, &batches, &mut hidden)?;
            batches = batches.iter().map(shifted).collect();
            head
        } else {
            Head::load(backend, model)?
        };
        for (hidden, batch) in hidden.iter().zip(&batches) {
            for rows in (0..batch.tokens.len()).collect::<Vec<_>>().chunks(rows_per_head_call(model)) {
                sink(&backend.download(&head.logits(hidden, rows)?)?)?;
            }
        }
    }
    Ok(())
}
