//! Guesses a model's next tokens, with its draft head or with a smaller model.

use denforge_archs::{DraftHead, Few, Seeds};
use denforge_formats::{Context, Result, ensure};
use denforge_kernels::{Backend, MAX_GUESSES};

use crate::sweep::Head;
use crate::{Mark, Model, Sampler, Sequence, Session};

/// Related models differ in a few special tokens.
const MAX_DIFFERING_SHARE: f64 = 0.01;
/// A further guess is worth its cost only while the drafter gives those before it this probability.
const MIN_CONFIDENCE: f32 = 0.5;

enum Kind<B: Backend> {
    /// `last` is the head's final stream after the last token that is certain.
    Head { seeds: Seeds<B>, last: Option<B::Buf> },
    /// `vocabulary` is the number of ids that both models have.
    Model { vocabulary: usize },
}

pub struct Drafter<'a, B: Backend> {
    kind: Kind<B>,
    session: Session<'a, B>,
    sequence: Sequence<B>,
    /// One from before each guess that was fed.
    marks: Vec<Mark<B>>,
    /// The most guesses in a round.
    pub(crate) depth: usize,
    /// What errors call it.
    name: String,
}

impl<'a, B: Backend> Drafter<'a, B> {
    /// Drafts with `other`, or else with the model's own head. It has room for `planned` tokens.
    pub fn load(
        backend: &'a B,
        model: &Model,
        other: Option<&Model>,
        depth: usize,
        planned: usize,
    ) -> Result<Self> {
        let (kind, session) = match other {
            Some(other) => {
                (Kind::Model { vocabulary: shared_vocabulary(model, other)? }, Session::load(backend, other)?)
            }
            None => {
                let DraftHead { stages, output, seeds } = model.draft_head(backend)?;
                (Kind::Head { seeds, last: None }, Session::of(backend, stages, Head::of(backend, output)))
            }
        };
        Ok(Self {
            kind,
            sequence: session.sequence(planned)?,
            session,
            marks: Vec::new(),
            depth: depth.min(MAX_GUESSES),
            name: other.unwrap_or(model).path.display().to_string(),
        })
    }

    /// Learns what the model made of the last round. `stream` starts with the model's final stream for each
    /// token that it kept, and `next` has the token after each.
    pub(crate) fn follow(&mut self, stream: &B::Buf, next: &[u32]) -> Result<()> {
        // The head made its later guesses from its own stream, so even the right ones are fed again.
        let right = if matches!(self.kind, Kind::Head { .. }) { 0 } else { next.len() - 1 };
        if let Some(mark) = self.marks.get(right) {
            self.session.rewind(&mut self.sequence, mark)?;
        }
        self.marks.clear();
        if let Kind::Head { seeds, last } = &mut self.kind {
            let backend = self.session.backend;
            let kept = backend.select_rows(stream, &(0..next.len()).collect::<Few<_>>())?;
            let own = self.session.absorb(&mut self.sequence, next, seeds.of_model(backend, kept)?)?;
            *last = Some(backend.select_rows(&own, &[next.len() - 1])?);
        }
        Ok(())
    }

    /// Appends up to `count` guesses to the text that it has followed.
    pub(crate) fn guess(&mut self, text: &mut Vec<u32>, count: usize) -> Result<()> {
        let Self { kind, session, sequence, marks, name, .. } = self;
        let backend = session.backend;
        let mut confidence = 1.0;
        for index in 0..count {
            if index > 0 {
                marks.push(session.mark_within(sequence, count - index)?);
            }
            let (logits, known) = match kind {
                Kind::Head { seeds, last } => {
                    let Some(mut stream) = last.take() else { return Ok(()) };
                    if index > 0 {
                        let seeds = seeds.of_head(backend, stream)?;
                        stream = session.absorb(sequence, &text[text.len() - 1..], seeds)?;
                    }
                    (session.head.logits(last.insert(stream), &[0])?, usize::MAX)
                }
                Kind::Model { vocabulary } => {
                    // Any token will do for one that only the larger vocabulary has.
                    let unseen = text[sequence.length()..].iter().map(|&id| id.min(*vocabulary as u32 - 1));
                    (session.feed(sequence, &unseen.collect::<Few<_>>())?, *vocabulary)
                }
            };
            let logits = backend.download(&logits)?;
            let (token, probability) =
                Sampler::likeliest(&logits[..known.min(logits.len())]).within(&*name)?;
            text.push(token);
            confidence *= probability;
            if confidence < MIN_CONFIDENCE {
                break;
            }
        }
        Ok(())
    }
}

fn shared_vocabulary(model: &Model, other: &Model) -> Result<usize> {
    let shared = model.arch.dimensions().vocabulary.min(other.arch.dimensions().vocabulary);
    let ours = model.tokenizer()?;
    let theirs = other.tokenizer()?;
    let differing = (0..shared as u32).filter(|&id| ours.bytes_of(id) != theirs.bytes_of(id)).count();
    ensure!(
        differing as f64 <= MAX_DIFFERING_SHARE * shared as f64,
        "{}: {differing} of its first {shared} tokens are not those of {}; use a draft model with the same tokenizer",
        other.path.display(),
        model.path.display()
    );
    Ok(shared)
}
