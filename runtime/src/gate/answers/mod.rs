//! Judges a file on the reference's own answers to prompts, and on what it writes itself.

mod calls;
mod conduct;
mod prompts;
mod schema;
mod writing;

use std::path::Path;

use denforge_formats::{Context, Result, ensure};
use denforge_kernels::{Activations, Backend};
use serde::{Deserialize, Serialize};

use super::scores::{Distribution, Measured, summarise};
use super::{Passage, Verdict};
use crate::tokenizer::Tokenizer;
use crate::{Model, Phase, Progress};
pub use conduct::Conduct;
use prompts::Prompt;
use writing::Writer;
pub use writing::{WritingRoom, sequence_bytes};

/// An answer starts the same if so many of its first tokens are the same.
pub const START_TOKENS: usize = 32;
const MOST_TOKENS: usize = 512;
const MOST_TOKENS_WITH_REASONING: usize = 4096;

/// Prompts in a model's chat format.
pub struct Questions {
    prompts: Vec<Prompt>,
    tokens: Vec<Vec<u32>>,
    most_tokens: usize,
}

/// A prompt, and what the reference made of it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Answer {
    prompt: Prompt,
    pub passage: Passage,
    conduct: Conduct,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Answers {
    pub(super) each: Vec<Answer>,
    pub(super) most_tokens: usize,
}

/// How a file does on the prompts of one kind.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AnswerScores {
    /// Such as `code`.
    pub kind: String,
    /// One for each prompt.
    pub answers: usize,
    /// Those of the reference's answers.
    pub scored_tokens: usize,
    /// On those tokens alone.
    pub kld: Distribution,
    /// The share of the answers, from 0 to 1, whose first 32 tokens the file would write too.
    pub same_start: f64,
    /// Of the reference's answers.
    pub reference: Conduct,
    /// Of those that the file wrote.
    pub file: Conduct,
}

/// How a file does on the reference's answers, and on its own.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AnswerReport {
    /// Where an answer is cut off.
    pub most_tokens: usize,
    /// Of all kinds together.
    #[serde(flatten)]
    pub all: AnswerScores,
    /// In the order of the prompts.
    pub kinds: Vec<AnswerScores>,
}

impl Questions {
    /// Takes the built-in prompts unless there is a `file`. One of those that the context cannot hold is left out.
    pub fn prepare(
        model: &Model,
        tokenizer: &Tokenizer,
        file: Option<&Path>,
        most_tokens: Option<usize>,
    ) -> Result<Self> {
        let name = model.path.display();
        ensure!(
            tokenizer.has_template(),
            "{name}: has no chat template, so it cannot answer; leave out --answers"
        );
        let context = model.arch.dimensions().context;
        let usual = if tokenizer.reasons() { MOST_TOKENS_WITH_REASONING } else { MOST_TOKENS };
        let most_tokens = most_tokens.unwrap_or(usual.min(context / 2).max(1));
        let mut questions = Self { prompts: Vec::new(), tokens: Vec::new(), most_tokens };
        for (prompt, number) in file.map_or_else(prompts::built_in, prompts::read)?.into_iter().zip(1_usize..)
        {
            let place = || format!("{}: prompt {number}", file.unwrap_or(&model.path).display());
            let prompt = prompt.fitted_to(tokenizer).within(place())?;
            let tokens = tokenizer.encode_messages(&prompt.chat, true).within(place());
            let tokens = tokens.remedy("give prompts that it takes with --prompts")?;
            if tokens.is_empty() || tokens.len() + most_tokens > context {
                ensure!(
                    file.is_none(),
                    "{}: has {} tokens, which with {most_tokens} for the answer must fit the context of {context}; \
                     shorten it or lower --answer-tokens",
                    place(),
                    tokens.len()
                );
                continue;
            }
            questions.prompts.push(prompt);
            questions.tokens.push(tokens);
        }
        ensure!(
            !questions.tokens.is_empty(),
            "{name}: no prompt fits its context of {context} with its answer; lower --answer-tokens"
        );
        Ok(questions)
    }

    /// The most tokens that each prompt has with its answer.
    pub fn lengths(&self) -> Vec<usize> {
        self.tokens.iter().map(|prompt| prompt.len() + self.most_tokens).collect()
    }

    pub fn answered_by<B: Backend>(
        &self,
        backend: &B,
        reference: &Model,
        room: WritingRoom,
        progress: &dyn Progress,
    ) -> Result<Answers> {
        progress.enter(Phase::Answering);
        let backend = &backend.with_activations(Activations::F32);
        let tokenizer = &reference.tokenizer()?;
        let writer =
            Writer { backend, model: reference, tokenizer, most_tokens: self.most_tokens, room, progress };
        let written = writer.answer("the source answers", &self.tokens)?;
        let answer = |((prompt, tokens), answer): ((&Prompt, &Vec<u32>), Vec<u32>)| Answer {
            prompt: prompt.clone(),
            passage: Passage::exchange(tokens, &answer),
            conduct: Conduct::of(&answer, &prompt.chat, tokenizer),
        };
        let each = self.prompts.iter().zip(&self.tokens).zip(written).map(answer).collect();
        Ok(Answers { each, most_tokens: self.most_tokens })
    }
}

impl Answer {
    fn prompt_tokens(&self) -> &[u32] {
        &self.passage.tokens[..=self.passage.scored[0]]
    }
}

/// One prompt, and how the file did on it.
struct Attempt<'a> {
    answer: &'a Answer,
    measured: Measured,
    conduct: Conduct,
}

fn scores_of(kind: &str, attempts: &[&Attempt]) -> Option<AnswerScores> {
    let scores = summarise(&Vec::from_iter(attempts.iter().map(|attempt| attempt.measured.clone())))?;
    let starts_alike = |attempt: &&&Attempt| {
        attempt.measured.scored.iter().take(START_TOKENS).all(|token| token.same_top_token)
    };
    let total = |conduct: fn(&&Attempt) -> Conduct| {
        attempts.iter().map(conduct).fold(Conduct::default(), Conduct::plus)
    };
    Some(AnswerScores {
        kind: kind.to_owned(),
        answers: attempts.len(),
        scored_tokens: scores.tokens,
        kld: scores.kld,
        same_start: attempts.iter().filter(starts_alike).count() as f64 / attempts.len() as f64,
        reference: total(|attempt| attempt.answer.conduct),
        file: total(|attempt| attempt.conduct),
    })
}

impl Answers {
    pub(super) fn passages(&self) -> Vec<Passage> {
        self.each.iter().map(|answer| answer.passage.clone()).collect()
    }

    /// As [`Questions::lengths`].
    pub fn lengths(&self) -> Vec<usize> {
        self.each.iter().map(|answer| answer.prompt_tokens().len() + self.most_tokens).collect()
    }

    /// The file writes as its users would have it: with its own template and its own stop tokens.
    pub(super) fn conduct_of<B: Backend>(
        &self,
        backend: &B,
        model: &Model,
        room: WritingRoom,
        progress: &dyn Progress,
    ) -> Result<Vec<Conduct>> {
        progress.enter(Phase::Answering);
        let tokenizer = &model.tokenizer()?;
        // A template that fails is a fault already.
        let prompt = |answer: &Answer| {
            let own = tokenizer.encode_messages(&answer.prompt.chat, true).ok().filter(|own| !own.is_empty());
            own.unwrap_or_else(|| answer.prompt_tokens().to_vec())
        };
        let writer = Writer { backend, model, tokenizer, most_tokens: self.most_tokens, room, progress };
        let written = writer.answer("the file answers", &Vec::from_iter(self.each.iter().map(prompt)))?;
        let conduct = |(answer, own): (&Answer, Vec<u32>)| Conduct::of(&own, &answer.prompt.chat, tokenizer);
        Ok(self.each.iter().zip(written).map(conduct).collect())
    }

    /// Both lists have an entry for each answer.
    pub(super) fn report(&self, measured: Vec<Measured>, conduct: Vec<Conduct>, verdict: &mut Verdict) {
        let attempt = |((answer, measured), conduct)| Attempt { answer, measured, conduct };
        let attempts: Vec<Attempt> = self.each.iter().zip(measured).zip(conduct).map(attempt).collect();
        let pairs = Vec::from_iter(attempts.iter().map(|attempt| [attempt.answer.conduct, attempt.conduct]));
        verdict.warnings.extend(Conduct::complaints(&pairs));
        let mut kinds: Vec<AnswerScores> = Vec::new();
        for kind in self.each.iter().map(|answer| &answer.prompt.kind) {
            if kinds.iter().all(|scores| scores.kind != *kind) {
                let own = attempts.iter().filter(|attempt| attempt.answer.prompt.kind == *kind);
                kinds.extend(scores_of(kind, &Vec::from_iter(own)));
            }
        }
        let all = scores_of("all", &Vec::from_iter(&attempts));
        verdict.answers = all.map(|all| AnswerReport { most_tokens: self.most_tokens, all, kinds });
    }
}
