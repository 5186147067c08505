//! Where calibration tokens come from.

use denforge_formats::{Result, ensure};
use denforge_kernels::Backend;
use denforge_runtime::gate::{Text, windows_of};
use denforge_runtime::tokenizer::Tokenizer;
use denforge_runtime::{Model, Progress};

use super::effort::Effort;
use super::writer::{self, RUN_TOKENS, Sampling};
use crate::WorkFiles;
use crate::texts::embedded_text;
use crate::tuning::Tuning;

pub const WINDOW_TOKENS: usize = 512;
/// In the text that a model writes, past any that calibration takes.
const FIRST_TRAINED_TOKEN: usize = 1 << 24;

/// Up to half of the tokens come from a given text, so that a narrow one cannot spoil the model elsewhere.
/// The model writes most of the rest.
pub struct CalibrationText {
    pub given: Option<Text>,
    pub effort: Effort,
}

impl CalibrationText {
    /// The given text's share, in windows.
    pub fn given_windows(&self, model: &Model, tokenizer: &Tokenizer) -> Result<Vec<Vec<u32>>> {
        let Some(text) = &self.given else { return Ok(Vec::new()) };
        let share = self.effort.tokens.div_ceil(2);
        let tokens = text.tokens(tokenizer, share)?;
        let least = RUN_TOKENS.min(share);
        ensure!(
            tokens.len() >= least,
            "{}: has {} tokens, and calibration needs at least {least}; give a longer text",
            text.name,
            tokens.len()
        );
        Ok(in_windows(&tokens, model, tokenizer))
    }

    /// The given text's windows, filled up with the embedded text and the model's own.
    pub fn windows<B: Backend>(
        &self,
        backend: &B,
        model: &Model,
        tokenizer: &Tokenizer,
        sampling: Sampling,
        work_files: &WorkFiles,
        progress: &dyn Progress,
    ) -> Result<Vec<Vec<u32>>> {
        let mut windows = self.given_windows(model, tokenizer)?;
        let count = self.effort.tokens.saturating_sub(windows.iter().map(Vec::len).sum());
        let mut tokens = embedded_runs(tokenizer, self.effort.embedded_of(count))?;
        let rest = count - tokens.len();
        tokens.extend(writer::write(backend, model, tokenizer, 0..rest, sampling, work_files, progress)?);
        windows.extend(in_windows(&tokens, model, tokenizer));
        Ok(windows)
    }

    /// The model writes new text for training. A given text and the embedded one have up to a quarter each, so that
    /// training does not give up what calibration gained on them.
    pub fn training_windows<B: Backend>(
        &self,
        backend: &B,
        model: &Model,
        tokenizer: &Tokenizer,
        sampling: Sampling,
        work_files: &WorkFiles,
        progress: &dyn Progress,
    ) -> Result<Vec<Vec<u32>>> {
        let count = self.effort.trained_tokens;
        let share = count / Tuning::EMBEDDED_ONE_IN;
        let given = self.given.as_ref().map_or(Ok(Vec::new()), |text| text.tokens(tokenizer, share))?;
        let embedded = embedded_runs(tokenizer, share)?;
        let wanted = FIRST_TRAINED_TOKEN..FIRST_TRAINED_TOKEN + count - given.len() - embedded.len();
        let own = writer::write(backend, model, tokenizer, wanted, sampling, work_files, progress)?;
        Ok(interleaved([own, given, embedded].map(|tokens| in_windows(&tokens, model, tokenizer))))
    }
}

/// Spreads each text's windows evenly among the others'. The longest text comes first.
fn interleaved(texts: [Vec<Vec<u32>>; 3]) -> Vec<Vec<u32>> {
    let mut placed = Vec::new();
    for windows in texts {
        let gaps = (windows.len() + 1) as f64;
        placed
            .extend(windows.into_iter().zip(1..).map(|(window, number)| (f64::from(number) / gaps, window)));
    }
    placed.sort_by(|a, b| a.0.total_cmp(&b.0));
    placed.into_iter().map(|(_, window)| window).collect()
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
