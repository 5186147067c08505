//! A model answers many prompts at once, always with its likeliest token.

use denforge_archs::{Role, TensorSpec};
use denforge_formats::Result;
use denforge_kernels::Backend;
use rayon::prelude::*;

use crate::decoder::{Decoder, Piece, Seat};
use crate::gate::passage::runs_within;
use crate::sweep::{self, Head};
use crate::tokenizer::Tokenizer;
use crate::{Model, Progress};

/// The most sequences in a step, which bounds their logits.
const MOST_SEQUENCES: usize = 128;

/// The bytes that there is memory for. A card goes by its own.
#[derive(Clone, Copy, Default)]
pub struct WritingRoom {
    /// The states of the sequences that run together.
    pub states: usize,
    /// The weights that stay loaded from step to step.
    pub weights: usize,
}

/// What a sequence of so many tokens holds.
pub fn sequence_bytes(model: &Model, tokens: usize) -> usize {
    size_of::<f32>() * (model.arch.state_floats(tokens) + model.arch.dimensions().vocabulary)
}

fn stage_bytes(model: &Model) -> Vec<usize> {
    let mut stages = vec![0; 1 + sweep::steps_per_token(model) as usize];
    for spec in model.specs.iter().filter(|spec| spec.stage != TensorSpec::DRAFT && spec.role != Role::Table)
    {
        stages[spec.stage] += model.info(spec).and_then(|info| info.byte_len()).unwrap_or(0);
    }
    stages
}

fn likeliest(logits: &[f32]) -> u32 {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    logits.iter().position(|&logit| logit == top).unwrap_or(0) as u32
}

pub struct Writer<'a, B> {
    pub backend: &'a B,
    pub model: &'a Model,
    pub tokenizer: &'a Tokenizer,
    pub most_tokens: usize,
    pub room: WritingRoom,
    pub progress: &'a dyn Progress,
}

impl<B: Backend> Writer<'_, B> {
    /// Each answer ends with its stop token, or else has the most tokens. No prompt may be empty.
    pub fn answer(&self, label: &str, prompts: &[Vec<u32>]) -> Result<Vec<Vec<u32>>> {
        let Self { backend, model, most_tokens, room, .. } = *self;
        let planned = |prompt: &Vec<u32>| prompt.len() + most_tokens;
        self.progress.begin(label, prompts.iter().map(planned).sum::<usize>() as u64);
        let stages = stage_bytes(model);
        let (seats, states) = match backend.usage()?.free_bytes {
            Some(free) => Seat::on_card(&stages, free as usize),
            None => (Seat::on_cpu(&stages, room.weights), room.states),
        };
        let mut decoder = Decoder::new(backend, model, &seats)?;
        let head = Head::load(backend, model)?;
        let mut answers = Vec::new();
        for group in runs_within(prompts, states, |prompt| sequence_bytes(model, planned(prompt))) {
            for group in group.chunks(MOST_SEQUENCES) {
                decoder.restart(group.iter().map(planned).collect());
                self.read(&mut decoder, group)?;
                answers.extend(self.write(&mut decoder, &head, group)?);
            }
        }
        model.specs.iter().for_each(|spec| model.release(spec));
        Ok(answers)
    }

    /// Feeds all but the last token of each prompt.
    fn read(&self, decoder: &mut Decoder<B>, prompts: &[Vec<u32>]) -> Result<()> {
        let mut pieces = Vec::new();
        for (sequence, prompt) in prompts.iter().enumerate() {
            let chunks = prompt[..prompt.len() - 1].chunks(sweep::CHUNK_TOKENS);
            pieces.extend(chunks.map(|tokens| Piece { sequence, tokens }));
        }
        // A whole chunk has a batch to itself, so no batch has two pieces of one sequence.
        for batch in runs_within(&pieces, sweep::CHUNK_TOKENS, |piece| piece.tokens.len()) {
            decoder.feed(batch)?;
            self.progress.step(batch.iter().map(|piece| piece.tokens.len() as u64).sum())?;
        }
        self.progress.step(prompts.len() as u64)
    }

    fn write(&self, decoder: &mut Decoder<B>, head: &Head<B>, prompts: &[Vec<u32>]) -> Result<Vec<Vec<u32>>> {
        let mut answers = vec![Vec::new(); prompts.len()];
        let mut running = Vec::from_iter(0..prompts.len());
        for written in 1..=self.most_tokens {
            let last_of = |&sequence: &usize| {
                let tokens = if written == 1 { &prompts[sequence] } else { &answers[sequence] };
                Piece { sequence, tokens: &tokens[tokens.len() - 1..] }
            };
            let hidden = decoder.feed(&Vec::from_iter(running.iter().map(last_of)))?;
            let logits = head.logits(&hidden, &Vec::from_iter(0..running.len()))?;
            let width = self.backend.shape(&logits).1;
            let next: Vec<u32> = self.backend.download(&logits)?.par_chunks(width).map(likeliest).collect();
            running.iter().zip(next).for_each(|(&sequence, token)| answers[sequence].push(token));
            let before = running.len();
            running.retain(|&sequence| !self.tokenizer.ends_answer(answers[sequence][written - 1]));
            self.progress.step((before + (before - running.len()) * (self.most_tokens - written)) as u64)?;
            if running.is_empty() {
                break;
            }
        }
        Ok(answers)
    }
}
