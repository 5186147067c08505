//! Does a model still follow its reference on a text, and write sensibly on its own?

use std::collections::HashSet;

use denforge_formats::{Fault, Result, invalid};
use denforge_kernels::Backend;
use serde::Serialize;

use super::Subject;
use super::agreement::{self, Agreement};
use super::prediction::predict;
use crate::session::PREFILL_TOKENS;
use crate::sweep::{self, Head};
use crate::{Progress, Sampler, Session};

const PROMPTS: usize = 8;
const PROMPT_TOKENS: usize = 24;
const WRITTEN_TOKENS: usize = 64;
/// Greedy text loops even on sound small models, so it would tell nothing.
const TEMPERATURE: f32 = 0.8;
const TOP_P: f32 = 0.95;
/// A run of this many tokens counts as a repetition if it has been written before.
const RUN: usize = 4;
const MAX_EXTRA_REPETITION: f64 = 0.3;
/// How much more perplexing than its own the reference may find the candidate's text.
const MAX_SURPRISE: f64 = 4.0;

#[derive(Clone, Copy)]
pub struct Limits {
    pub min_correlation: f64,
    /// The candidate's perplexity over the reference's.
    pub max_perplexity_ratio: f64,
}

#[derive(Clone, Copy, Serialize)]
pub struct Writing {
    /// The share of its runs of tokens that repeat an earlier one.
    pub repetition: f64,
    /// As the reference finds it.
    pub perplexity: f64,
}

#[derive(Serialize)]
pub struct Writings {
    pub reference: Option<Writing>,
    /// `None` if its logits were not finite.
    pub candidate: Option<Writing>,
}

#[derive(Serialize)]
pub struct Coherence {
    #[serde(flatten)]
    pub agreement: Agreement,
    pub generation: Writings,
}

/// What one model made of the text.
struct Observed<B: Backend> {
    /// The head's input for each piece.
    hidden: Vec<B::Buf>,
    /// Each prompt with its continuation.
    written: Option<Vec<Vec<u32>>>,
}

fn write<B: Backend>(session: &Session<B>, mut texts: Vec<Vec<u32>>) -> Result<Option<Vec<Vec<u32>>>> {
    let mut sequences = Vec::new();
    let mut sampler = Sampler::new(TEMPERATURE, TOP_P, 0);
    for prompt in &texts {
        let mut sequence = session.sequence(prompt.len() + WRITTEN_TOKENS)?;
        session.read(&mut sequence, &prompt[..prompt.len() - 1])?;
        sequences.push(sequence);
    }
    for _ in 0..WRITTEN_TOKENS {
        let logits =
            session.step(&mut sequences, &Vec::from_iter(texts.iter().map(|text| text[text.len() - 1])))?;
        let width = session.backend.shape(&logits).1;
        for (text, row) in texts.iter_mut().zip(session.backend.download(&logits)?.chunks(width)) {
            let Ok(token) = sampler.sample(row) else { return Ok(None) };
            text.push(token);
        }
    }
    Ok(Some(texts))
}

fn observe<B: Backend>(session: &Session<B>, tokens: &[u32]) -> Result<Observed<B>> {
    let mut sequence = session.sequence(tokens.len())?;
    let length = PROMPT_TOKENS.min(tokens.len() - 1);
    let pieces = tokens.chunks(PREFILL_TOKENS).map(|piece| session.read(&mut sequence, piece));
    let hidden = pieces.collect::<Result<_>>()?;
    // The text's first token may be one that every sequence has to start with.
    let prompt =
        |index| [&tokens[..1], &tokens[1 + index * (tokens.len() - length) / PROMPTS..][..length]].concat();
    Ok(Observed { hidden, written: write(session, (0..PROMPTS).map(prompt).collect())? })
}

fn repetition(text: &[u32]) -> f64 {
    1.0 - text.windows(RUN).collect::<HashSet<_>>().len() as f64 / text.windows(RUN).len() as f64
}

/// The two are loaded one after the other. The second half of the text is scored.
pub fn measure<B: Backend>(
    candidate: &Subject<B>,
    reference: &Subject<B>,
    tokens: &[u32],
    progress: &dyn Progress,
) -> Result<Coherence> {
    progress.begin("judging coherence", 3);
    let found = observe(&candidate.load()?, tokens)?;
    progress.advance(1);
    let session = reference.load()?;
    let expected = observe(&session, tokens)?;
    progress.advance(1);
    let judge = |observed: &Observed<B>| -> Result<Option<Writing>> {
        let Some(texts) = &observed.written else { return Ok(None) };
        let mut repeated = 0.0;
        let mut loss = 0.0;
        for text in texts {
            let first = text.len() - WRITTEN_TOKENS;
            repeated += repetition(&text[first..]);
            loss += predict(&session, reference, text, first)?.perplexity.ln();
        }
        Ok(Some(Writing { repetition: repeated / PROMPTS as f64, perplexity: (loss / PROMPTS as f64).exp() }))
    };
    let generation = Writings { reference: judge(&expected)?, candidate: judge(&found)? };

    let reference_head = session.into_head();
    let candidate_head = Head::load(&candidate.backend, candidate.model)?;
    let mut compared = Vec::new();
    for (index, (expected, found)) in expected.hidden.iter().zip(&found.hidden).enumerate() {
        let start = index * PREFILL_TOKENS;
        let scored = (tokens.len() / 2).saturating_sub(start)..PREFILL_TOKENS.min(tokens.len() - 1 - start);
        for rows in Vec::from_iter(scored).chunks(sweep::rows_per_head_call(candidate.model)) {
            let expected = reference_head.logits(expected, rows)?;
            let found = candidate_head.logits(found, rows)?;
            let next = &tokens[start + rows[0] + 1..][..rows.len()];
            compared.extend(agreement::compare(&candidate.backend, &expected, &found, next)?);
        }
    }
    progress.advance(1);
    let agreement =
        Agreement::of(&compared).ok_or_else(|| invalid!("no token could be scored; raise --ctx"))?;
    Ok(Coherence { agreement, generation })
}

impl Coherence {
    pub fn faults(&self, limits: Limits) -> Vec<Fault> {
        let mut faults = Vec::new();
        let mut check = |holds: bool, subject: &str, problem: String| {
            faults.extend((!holds).then(|| Fault::new(subject, problem)))
        };
        let correlation = self.agreement.correlation.mean;
        let least = limits.min_correlation;
        let problem = format!("{correlation:.4} is under the limit of {least}");
        check(correlation >= least, "logit correlation", problem);
        let perplexity = self.agreement.perplexity;
        let most = limits.max_perplexity_ratio;
        let ratio = perplexity.candidate / perplexity.reference;
        let problem = format!("{ratio:.3} times the reference's is over the limit of {most}");
        check(ratio <= most, "perplexity", problem);
        match self.generation {
            Writings { reference: Some(own), candidate: Some(found) } => {
                let [found_share, own_share] = [found, own].map(|writing| 100.0 * writing.repetition);
                check(
                    found.repetition <= own.repetition + MAX_EXTRA_REPETITION,
                    "loops",
                    format!("{found_share:.0}% of its text repeats, and {own_share:.0}% of the reference's"),
                );
                let surprise = found.perplexity / own.perplexity;
                check(
                    surprise <= MAX_SURPRISE,
                    "degenerate output",
                    format!("the reference finds its text {surprise:.1} times as perplexing as its own"),
                );
            }
            _ => check(false, "degenerate output", "logits in generation are not finite".to_owned()),
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repetition_counts_runs_that_came_before() {
        assert_eq!(repetition(&[1, 2, 3, 4, 5, 1, 2, 3]), 0.0);
        assert_eq!(repetition(&[1, 2, 1, 2, 1, 2, 1]), 0.5);
    }
}
