//! Where calibration tokens come from.

use denforge_formats::{Result, ensure};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::gate::{Text, windows_of};
use denforge_runtime::tokenizer::Tokenizer;
use denforge_runtime::{Model, Progress, Sampler, Session};
use rayon::prelude::*;

const WINDOW_TOKENS: usize = 512;
/// Short runs from many starts cover more subjects than a few long ones.
const RUN_TOKENS: usize = 128;
/// A little hotter than the model's own taste, to reach the rarer tokens that real text has.
const TEMPERATURE: f32 = 1.15;
const TOP_P: f32 = 0.99;
/// A model seldom writes code or other languages unprompted, so the embedded text gives this share.
const EMBEDDED_ONE_IN: usize = 4;
const SEED: u64 = 0x6465_6E66;
/// BPE numbers tokens roughly by frequency, so the first so many words are the common ones.
const COMMON_WORDS: usize = 4000;
/// Values of cache that the runs sampled together may hold.
const STATE_FLOATS: usize = 256 << 20;
/// Sampling reads every weight for each step, so larger models use the embedded text.
const MAX_SAMPLED_PARAMETERS: usize = 4_000_000_000;

/// Up to half of the tokens come from a given text, so that a narrow one cannot spoil the model elsewhere.
/// The model writes most of the rest.
pub struct CalibrationText {
    pub given: Option<Text>,
    pub tokens: usize,
}

pub fn embedded_text() -> Text {
    Text {
        name: "the embedded text".to_owned(),
        content: include_str!("../../texts/calibration.txt").to_owned(),
    }
}

impl CalibrationText {
    /// Whether the model writes text, or the embedded one stands in for it.
    pub fn is_sampled(model: &Model) -> bool {
        model.parameters() <= MAX_SAMPLED_PARAMETERS
    }

    /// The values of cache that sampling holds.
    pub fn sampling_floats(model: &Model) -> usize {
        runs_together(model) * model.arch.state_floats(RUN_TOKENS)
    }

    /// The given text's share, in windows.
    pub fn given_windows(&self, model: &Model, tokenizer: &Tokenizer) -> Result<Vec<Vec<u32>>> {
        let Some(text) = &self.given else { return Ok(Vec::new()) };
        let share = self.tokens.div_ceil(2);
        let (tokens, least) = (text.tokens(tokenizer, share)?, RUN_TOKENS.min(share));
        ensure!(
            tokens.len() >= least,
            "{}: has {} tokens, and calibration needs at least {least}; give a longer text",
            text.name,
            tokens.len()
        );
        Ok(in_windows(&tokens, model, tokenizer))
    }

    /// Fills the given text's windows up with the embedded text and the model's own.
    pub fn fill<B: Backend>(
        &self,
        windows: &mut Vec<Vec<u32>>,
        backend: &B,
        model: &Model,
        tokenizer: &Tokenizer,
        progress: &dyn Progress,
    ) -> Result<()> {
        let count = self.tokens.saturating_sub(windows.iter().map(Vec::len).sum());
        let sampled = if Self::is_sampled(model) { count - count / EMBEDDED_ONE_IN } else { 0 };
        let mut tokens = embedded_runs(tokenizer, count - sampled)?;
        if Self::is_sampled(model) {
            tokens.extend(sample(
                &backend.with_activations(Activations::F32),
                model,
                tokenizer,
                count - tokens.len(),
                progress,
            )?);
        }
        if tokens.len() < count {
            progress.warn(&format!(
                "the embedded text has only {} of the {count} tokens; give more with --calib",
                tokens.len()
            ));
        }
        windows.extend(in_windows(&tokens, model, tokenizer));
        Ok(())
    }
}

/// Runs from all over the embedded text, so that each of its kinds is there.
fn embedded_runs(tokenizer: &Tokenizer, count: usize) -> Result<Vec<u32>> {
    let all = embedded_text().tokens(tokenizer, usize::MAX)?;
    let runs: Vec<&[u32]> = all.chunks(RUN_TOKENS).collect();
    let wanted = count.div_ceil(RUN_TOKENS).min(runs.len());
    Ok((0..wanted).flat_map(|run| runs[run * runs.len() / wanted]).copied().take(count).collect())
}

fn in_windows(tokens: &[u32], model: &Model, tokenizer: &Tokenizer) -> Vec<Vec<u32>> {
    windows_of(tokens, WINDOW_TOKENS.min(model.arch.dimensions().context), tokenizer)
}

fn runs_together(model: &Model) -> usize {
    (STATE_FLOATS / model.arch.state_floats(RUN_TOKENS)).clamp(8, 128)
}

fn starting_tokens(tokenizer: &Tokenizer, runs: usize) -> Vec<u32> {
    let ids = || 0..tokenizer.vocabulary_size().max(1) as u32;
    let is_word = |id: &u32| matches!(tokenizer.bytes_of(*id).trim_ascii_start(), word if word.len() >= 3 && word.iter().all(u8::is_ascii_alphabetic));
    let mut words: Vec<u32> = ids().filter(is_word).take(COMMON_WORDS).collect();
    if words.len() < 64 {
        words = ids().collect();
    }
    let mut random = fastrand::Rng::with_seed(SEED);
    (0..runs).map(|_| words[random.u32(..words.len() as u32) as usize]).collect()
}

fn sample<B: Backend>(
    backend: &B,
    model: &Model,
    tokenizer: &Tokenizer,
    count: usize,
    progress: &dyn Progress,
) -> Result<Vec<u32>> {
    let dimensions = model.arch.dimensions();
    let starts = starting_tokens(tokenizer, count.div_ceil(RUN_TOKENS));

    progress.begin("writing calibration text", (starts.len() * (RUN_TOKENS - 1)) as u64);

    let session = Session::load(backend, model)?;
    let mut tokens = Vec::new();
    for starts in starts.chunks(runs_together(model)) {
        let mut sequences =
            starts.iter().map(|_| session.sequence(RUN_TOKENS)).collect::<Result<Vec<_>>>()?;
        if let Some(leading) = tokenizer.leading_token() {
            session.step(&mut sequences, &vec![leading; starts.len()])?;
        }
        let first_seed = SEED + tokens.len() as u64;
        let mut runs: Vec<_> = (first_seed..)
            .zip(starts)
            .map(|(seed, &start)| (Sampler::new(TEMPERATURE, TOP_P, seed), vec![start]))
            .collect();
        for step in 0..RUN_TOKENS - 1 {
            let logits =
                session.step(&mut sequences, &runs.iter().map(|(_, run)| run[step]).collect::<Vec<_>>())?;
            let logits = backend.download(&logits)?;
            let draw = |((sampler, run), logits): (&mut (Sampler, Vec<u32>), &[f32])| {
                sampler.sample(logits).map(|token| run.push(token))
            };
            runs.par_iter_mut().zip(logits.par_chunks(dimensions.vocabulary)).try_for_each(draw)?;
            progress.advance(starts.len() as u64);
        }
        tokens.extend(runs.into_iter().flat_map(|(_, run)| run));
    }
    tokens.truncate(count);
    Ok(tokens)
}
