//! Where calibration tokens come from.

use denforge_formats::{Result, ensure};
use denforge_kernels::Backend;
use denforge_runtime::gate::{Text, windows_of};
use denforge_runtime::tokenizer::Tokenizer;
use denforge_runtime::{Model, Progress};

use super::writer::{self, RUN_TOKENS};
use crate::WorkFiles;
use crate::texts::embedded_text;

const WINDOW_TOKENS: usize = 512;
const DEFAULT_TOKENS: usize = 16_384;
/// Up to this size, a model gets three times as many: they lower its KLD, and cost it only minutes.
const SMALL_PARAMETERS: usize = 1_000_000_000;
/// The embedded text gives this share. It has kinds and languages that a model may write badly.
const EMBEDDED_ONE_IN: usize = 4;
/// Sampling reads every weight for each step, so larger models use the embedded text.
const MAX_SAMPLED_PARAMETERS: usize = 4_000_000_000;

/// Up to half of the tokens come from a given text, so that a narrow one cannot spoil the model elsewhere.
/// The model writes most of the rest.
pub struct CalibrationText {
    pub given: Option<Text>,
    /// `None` leaves the number to the model's size.
    pub tokens: Option<usize>,
}

impl CalibrationText {
    pub fn tokens(&self, model: &Model) -> usize {
        self.tokens.unwrap_or(DEFAULT_TOKENS * if model.parameters() <= SMALL_PARAMETERS { 3 } else { 1 })
    }

    /// Whether the model writes text, or the embedded one stands in for it.
    pub fn is_sampled(model: &Model) -> bool {
        model.parameters() <= MAX_SAMPLED_PARAMETERS
    }

    /// While the model writes: the bytes of its weights, which lie on disk, and those held for each run.
    pub fn sampling_bytes(model: &Model) -> (usize, usize) {
        writer::bytes_held(model)
    }

    /// How many runs may be sampled together, at the least and at the most.
    pub fn sampled_together(model: &Model, tokens: usize) -> [usize; 2] {
        let most = writer::runs_together(model).min(tokens.div_ceil(RUN_TOKENS));
        [most.min(2 * writer::MIN_RUNS - 1), most]
    }

    /// The given text's share, in windows.
    pub fn given_windows(&self, model: &Model, tokenizer: &Tokenizer) -> Result<Vec<Vec<u32>>> {
        let Some(text) = &self.given else { return Ok(Vec::new()) };
        let share = self.tokens(model).div_ceil(2);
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
        most_runs: usize,
        work_files: &WorkFiles,
        progress: &dyn Progress,
    ) -> Result<Vec<Vec<u32>>> {
        let mut windows = self.given_windows(model, tokenizer)?;
        let count = self.tokens(model).saturating_sub(windows.iter().map(Vec::len).sum());
        let is_sampled = Self::is_sampled(model);
        let mut tokens = embedded_runs(tokenizer, if is_sampled { count / EMBEDDED_ONE_IN } else { count })?;
        if is_sampled {
            let rest = count - tokens.len();
            tokens.extend(writer::write(backend, model, tokenizer, rest, most_runs, work_files, progress)?);
        }
        if tokens.len() < count {
            progress.warn(&format!(
                "the embedded text has only {} of the {count} tokens; give more with --calib",
                tokens.len()
            ));
        }
        windows.extend(in_windows(&tokens, model, tokenizer));
        Ok(windows)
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
