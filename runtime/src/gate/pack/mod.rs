//! A reference pack: what it takes to judge a file without its source, in a few megabytes.

mod file;
mod judging;
mod likeliest;
mod sketch;

use denforge_archs::Role;
use denforge_formats::{Metadata, Result};
use denforge_kernels::{Activations, Backend};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::divergence::{head_steps, steps, tokens_on};
use super::keys::SourceKeys;
use super::passage::{Sweep, runs_within};
use super::{Answers, Passage, Reference, Trial};
use crate::sweep::{self, Head};
use crate::{Model, Phase, Progress};
pub use judging::PackTrial;
use likeliest::Likeliest;
use sketch::Sketch;

#[derive(Serialize, Deserialize)]
struct PackedTensor {
    name: String,
    shape: Vec<usize>,
    /// It has a sketch for each.
    parts: usize,
    is_embedding: bool,
    is_draft: bool,
}

#[derive(Serialize, Deserialize)]
struct Index {
    /// What reports call the text.
    text: String,
    /// The source's main type, if it is quantized itself.
    quantized: Option<String>,
    vocabulary: usize,
    ignored_window: Option<usize>,
    passages: Vec<Passage>,
    answers: Option<Answers>,
    tensors: Vec<PackedTensor>,
}

impl Index {
    /// The text's, and then the answers'.
    fn all_passages(&self) -> Vec<Passage> {
        self.passages.iter().cloned().chain(self.answers.iter().flat_map(Answers::passages)).collect()
    }
}

pub struct Pack {
    index: Index,
    keys: SourceKeys,
    vocabulary: Metadata,
    /// One for each position of all the passages.
    likeliest: Vec<Likeliest>,
    sketches: Vec<Sketch>,
}

/// A row of logits, and where it stands.
struct Prediction<'a> {
    /// Among the positions of all the passages.
    index: usize,
    logits: &'a [f32],
    next: u32,
}

/// Runs one model on passages.
struct Reader<'a, B> {
    backend: &'a B,
    model: &'a Model,
    held_tokens: usize,
    progress: &'a dyn Progress,
}

impl<B: Backend> Reader<'_, B> {
    fn map<T: Send>(
        &self,
        label: &str,
        passages: &[Passage],
        each: impl Fn(Prediction) -> T + Sync,
    ) -> Result<Vec<T>> {
        let Self { backend, model, held_tokens, progress } = *self;
        progress.enter(Phase::Scoring);
        progress.begin(label, steps(model, passages));
        let mut results = Vec::new();
        for passages in
            runs_within(passages, tokens_on(backend, model, held_tokens)?, |passage| passage.tokens.len())
        {
            let Sweep { batches, rows } = Sweep::of(passages);
            let hidden = sweep::hidden_states(backend, model, &batches, progress)?;
            let head = Head::load(backend, model)?;
            for ((batch, hidden), rows) in batches.iter().zip(&hidden).zip(&rows) {
                for rows in rows.chunks(sweep::rows_per_head_call(model)) {
                    let logits = head.logits(hidden, rows)?;
                    let values = backend.download(&logits)?;
                    let first = results.len();
                    let of_row = |(index, logits)| {
                        let row: usize = rows[index];
                        each(Prediction { index: first + index, logits, next: batch.tokens[row + 1] })
                    };
                    results.par_extend(values.par_chunks(backend.shape(&logits).1).enumerate().map(of_row));
                    progress.step(head_steps(model) * rows.len() as u64)?;
                }
            }
        }
        model.specs.iter().for_each(|spec| model.release(spec));
        Ok(results)
    }
}

impl Pack {
    /// Holds the trial's passages and answers.
    pub fn record<B: Backend>(backend: &B, trial: &Trial, progress: &dyn Progress) -> Result<Self> {
        let model = trial.reference;
        progress.begin("sketching tensors", model.specs.len() as u64);
        let mut tensors = Vec::new();
        let mut sketches = Vec::new();
        for spec in &model.specs {
            tensors.push(PackedTensor {
                name: spec.name.clone(),
                shape: spec.shape.clone(),
                parts: spec.parts(),
                is_embedding: spec.role == Role::Embedding,
                is_draft: spec.stage == denforge_archs::TensorSpec::DRAFT,
            });
            for part in 0..spec.parts() {
                sketches.push(sketch::of(model, spec, part)?);
            }
            progress.step(1)?;
        }
        let keys = SourceKeys::of(model)?;
        let index = Index {
            text: trial.text_name.to_owned(),
            quantized: Reference::of(model).quantized,
            vocabulary: model.arch.dimensions().vocabulary,
            ignored_window: keys.ignored_window,
            passages: trial.passages.to_vec(),
            answers: trial.answers.cloned(),
            tensors,
        };
        let backend = &backend.with_activations(Activations::F32);
        let reader = Reader { backend, model, held_tokens: trial.held_tokens, progress };
        let passages = index.all_passages();
        let top = likeliest::top_count(passages.iter().flat_map(Passage::positions).count());
        let keep = |row: Prediction| Likeliest::of(row.logits, row.next, top, row.index as u64);
        let likeliest = reader.map("saving the reference", &passages, keep)?;
        let mut vocabulary = Metadata::default();
        let tokenizer_keys = model.vocabulary()?.iter().filter(|(key, _)| key.starts_with("tokenizer."));
        tokenizer_keys.for_each(|(key, value)| vocabulary.set(key, value.clone()));
        Ok(Self { index, keys, vocabulary, likeliest, sketches })
    }

    pub fn passages(&self) -> &[Passage] {
        &self.index.passages
    }

    pub fn answers(&self) -> Option<&Answers> {
        self.index.answers.as_ref()
    }
}
