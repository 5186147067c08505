//! Hides a code in a text, and asks for it at the end.

use denforge_formats::{Fault, Result, ensure};
use denforge_kernels::Backend;
use serde::Serialize;

use super::Subject;
use super::prediction::predict;
use crate::Progress;
use crate::tokenizer::{Specials, Tokenizer};

/// How far into the text the code lies.
const DEPTHS: [f64; 3] = [0.15, 0.45, 0.85];
const OWNERS: [&str; 3] = ["lighthouse", "orchard", "observatory"];

pub struct Haystack {
    depth: f64,
    /// It ends with the answer.
    tokens: Vec<u32>,
    answer_tokens: usize,
}

#[derive(Clone, Copy, Serialize)]
pub struct Score {
    /// Whether every token of the code was the likeliest.
    pub retrieved: bool,
    /// Of the whole code.
    pub probability: f64,
}

#[derive(Serialize)]
pub struct Probe {
    pub context: usize,
    pub depth: f64,
    pub reference: Score,
    pub candidate: Score,
}

/// One at each depth, for the whole text and for as many halvings of it as leave room, up to `halvings`.
pub fn haystacks(tokenizer: &Tokenizer, text: &[u32], halvings: usize) -> Result<Vec<Haystack>> {
    let encode = |text: &str| tokenizer.encode(text, Specials::AsText);
    let mut random = fastrand::Rng::with_seed(1);
    let mut all = Vec::new();
    for length in (0..=halvings).rev().map(|halving| text.len() >> halving) {
        for (depth, owner) in DEPTHS.into_iter().zip(OWNERS) {
            let question = encode(&format!("\n\nThe secret code of the {owner} is"))?;
            let answer = encode(&format!(" {}", random.u32(10_000..100_000)))?;
            let needle = [&question[..], &answer, &encode(".\n\n")?].concat();
            let hay = length.saturating_sub(needle.len() + question.len() + answer.len());
            if hay > needle.len() && !answer.is_empty() {
                let (before, after) = text[..hay].split_at(1 + (depth * hay as f64) as usize);
                let tokens = [before, &needle, after, &question, &answer].concat();
                all.push(Haystack { depth, tokens, answer_tokens: answer.len() });
            }
        }
    }
    Ok(all)
}

pub fn search<B: Backend>(
    subject: &Subject<B>,
    haystacks: &[Haystack],
    progress: &dyn Progress,
) -> Result<Vec<Score>> {
    progress.begin("finding needles", haystacks.iter().map(|haystack| haystack.tokens.len() as u64).sum());
    let session = subject.load()?;
    let score = |Haystack { tokens, answer_tokens, .. }: &Haystack| {
        let answer = predict(&session, subject, tokens, tokens.len() - answer_tokens)?;
        progress.advance(tokens.len() as u64);
        let probability = answer.perplexity.powi(-(*answer_tokens as i32));
        Ok(Score { retrieved: answer.accuracy == 1.0, probability })
    };
    haystacks.iter().map(score).collect()
}

pub fn retrieved(scores: impl IntoIterator<Item = Score>) -> usize {
    scores.into_iter().filter(|score| score.retrieved).count()
}

pub fn measure<B: Backend>(
    candidate: &Subject<B>,
    reference: &Subject<B>,
    haystacks: &[Haystack],
    progress: &dyn Progress,
) -> Result<Vec<Probe>> {
    ensure!(!haystacks.is_empty(), "the context has no room to hide a code in; raise --ctx");
    let expected = search(reference, haystacks, progress)?;
    let found = search(candidate, haystacks, progress)?;
    let probes = haystacks.iter().zip(expected).zip(found).map(|((haystack, reference), candidate)| Probe {
        context: haystack.tokens.len(),
        depth: haystack.depth,
        reference,
        candidate,
    });
    Ok(probes.collect())
}

/// Takes how many codes the reference and the candidate retrieved.
pub fn faults([expected, found]: [usize; 2]) -> Vec<Fault> {
    let problem = match expected {
        0 => "even the reference found no code, so nothing was shown; try a shorter --ctx".to_owned(),
        _ if found < expected => format!("it found {found} codes, and the reference {expected}"),
        _ => return Vec::new(),
    };
    vec![Fault::new("retrieval", problem)]
}
