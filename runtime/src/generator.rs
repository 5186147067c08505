//! Generation, a token at a time or in rounds of guesses.
//!
//! Every token is drawn from the model's own logits, by the draw that it would get with no drafter. A guess
//! that equals the draw only means that the next logits are there already. So drafting changes neither the
//! distribution nor the text that a seed gives.

use denforge_archs::Few;
use denforge_formats::{Context, Result};
use denforge_kernels::Backend;

use crate::{Drafter, Model, Sampler, Sequence, Session};

#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Passes of the model after the prompt.
    pub rounds: usize,
    pub drafted: usize,
    pub accepted: usize,
}

pub struct Generator<'a, B: Backend> {
    session: Session<'a, B>,
    sequence: Sequence<B>,
    sampler: Sampler,
    drafter: Option<Drafter<'a, B>>,
    /// The prompt and what was drawn. The model has been fed all but the last.
    text: Vec<u32>,
    /// How much of the text the caller knows.
    delivered: usize,
    tally: Tally,
    /// What errors call the model.
    name: String,
}

impl<'a, B: Backend> Generator<'a, B> {
    /// Has room for `planned` tokens, the prompt among them, and grows past them.
    pub fn new(
        backend: &'a B,
        model: &Model,
        drafter: Option<Drafter<'a, B>>,
        sampler: Sampler,
        prompt: &[u32],
        planned: usize,
    ) -> Result<Self> {
        let session = Session::load(backend, model)?;
        let mut text = Vec::with_capacity(planned);
        text.extend(prompt);
        Ok(Self {
            sequence: session.sequence(planned)?,
            session,
            sampler,
            drafter,
            text,
            delivered: prompt.len(),
            tally: Tally::default(),
            name: model.path.display().to_string(),
        })
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    /// The next token. At most `wanted` will be asked for, this one included.
    pub fn next_token(&mut self, wanted: usize) -> Result<u32> {
        if self.delivered == self.text.len() {
            let started = self.sequence.length() > 0;
            self.tally.rounds += usize::from(started);
            if let Some(mut drafter) = self.drafter.take() {
                if started {
                    self.round(&mut drafter, wanted)?
                } else {
                    self.start(&mut drafter)?
                }
                self.drafter = Some(drafter);
            } else {
                let unseen = &self.text[self.sequence.length()..];
                let logits = self.session.feed(&mut self.sequence, unseen)?;
                let token = self.draw(&self.session.backend.download(&logits)?)?;
                self.text.push(token);
            }
        }
        self.delivered += 1;
        Ok(self.text[self.delivered - 1])
    }

    fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        self.sampler.sample_after(&self.text, logits).within(&self.name)
    }

    /// Feeds the prompt in the pieces that it would have with no drafter, which give the same bits.
    fn start(&mut self, drafter: &mut Drafter<B>) -> Result<()> {
        let backend = self.session.backend;
        let mut fed = 0;
        let last = self.session.prefill(&mut self.sequence, &self.text, |length, stream| {
            drafter.follow(&stream, &self.text[std::mem::replace(&mut fed, length) + 1..=length])
        })?;
        let stream = self.session.read(&mut self.sequence, last)?;
        let logits = self.session.head.logits(&stream, &[last.len() - 1])?;
        let token = self.draw(&backend.download(&logits)?)?;
        self.text.push(token);
        drafter.follow(&stream, &self.text[fed + 1..])
    }

    /// Draws one token more than there are right guesses.
    fn round(&mut self, drafter: &mut Drafter<B>, wanted: usize) -> Result<()> {
        let backend = self.session.backend;
        let first = self.sequence.length();
        drafter.guess(&mut self.text, drafter.depth.min(wanted.saturating_sub(1)))?;
        let tried: Few<u32> = self.text[first..].into();
        self.text.truncate(first + 1);

        let (stream, attempt) = self.session.attempt(&mut self.sequence, &tried)?;
        let logits = self.session.head.logits(&stream, &(0..tried.len()).collect::<Few<_>>())?;
        for (index, row) in backend.download(&logits)?.chunks(backend.shape(&logits).1).enumerate() {
            let token = self.draw(row)?;
            self.text.push(token);
            if tried.get(index + 1) != Some(&token) {
                break;
            }
        }
        let drawn = &self.text[first + 1..];
        self.tally.drafted += tried.len() - 1;
        self.tally.accepted += drawn.len() - 1;
        self.session.keep(&mut self.sequence, attempt, &tried[..drawn.len()])?;
        drafter.follow(&stream, drawn)
    }
}
