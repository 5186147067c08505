//! Where calibration tokens come from.

use denforge_archs::TensorSpec;
use denforge_formats::{Result, ensure};
use denforge_kernels::Backend;
use denforge_runtime::gate::{Text, windows_of};
use denforge_runtime::tokenizer::Tokenizer;
use denforge_runtime::{Model, Progress, sweep};

use super::writer::{self, RUN_TOKENS, Sampling};
use crate::WorkFiles;
use crate::texts::embedded_text;
use crate::tuning::Tuning;

const WINDOW_TOKENS: usize = 512;

/// Up to half of the tokens come from a given text, so that a narrow one cannot spoil the model elsewhere.
/// The model writes most of the rest.
pub struct CalibrationText {
    pub given: Option<Text>,
    /// `None` leaves the number to the model and the device.
    pub tokens: Option<usize>,
    pub is_on_card: bool,
}

/// The tokens after which every matrix has seen as many as it has inputs, if experts are chosen evenly.
fn demand(model: &Model) -> usize {
    let of = |spec: &TensorSpec| spec.shape[spec.shape.len() - 1] as f64 / model.arch.share_of_tokens(spec);
    let matrices = model.specs.iter().filter(|spec| spec.input().is_some());
    matrices.map(|spec| of(spec) as usize).max().unwrap_or(0)
}

/// The correction for earlier layers gains up to about 32 tokens an input. A CPU has time for that
/// only on small models, and gives the others 4.
fn default_tokens(demand: usize, is_on_card: bool) -> usize {
    let ample = 32 * demand;
    let tokens = if is_on_card {
        ample.clamp(131_072, 262_144)
    } else {
        ample.min(49_152).max(4 * demand).clamp(16_384, 131_072)
    };
    tokens.next_multiple_of(sweep::CHUNK_TOKENS)
}

impl CalibrationText {
    pub fn tokens(&self, model: &Model) -> usize {
        self.tokens.unwrap_or_else(|| default_tokens(demand(model), self.is_on_card))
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
        sampling: Sampling,
        work_files: &WorkFiles,
        progress: &dyn Progress,
    ) -> Result<Vec<Vec<u32>>> {
        let mut windows = self.given_windows(model, tokenizer)?;
        let count = self.tokens(model).saturating_sub(windows.iter().map(Vec::len).sum());
        let mut tokens = embedded_runs(tokenizer, count / Tuning::EMBEDDED_ONE_IN)?;
        let rest = count - tokens.len();
        tokens.extend(writer::write(backend, model, tokenizer, rest, sampling, work_files, progress)?);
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

#[cfg(test)]
mod tests {
    use super::default_tokens;

    #[test]
    fn the_default_count_follows_the_demand_and_the_device() {
        // A toy, SmolLM2-135M, Llama 3 8B, and a model with 2,048 inputs and 8 of 128 experts.
        let demands = [192, 1536, 14_336, 32_768];
        assert_eq!(demands.map(|demand| default_tokens(demand, false)), [16_384, 49_152, 57_344, 131_072]);
        assert_eq!(demands.map(|demand| default_tokens(demand, true)), [131_072, 131_072, 262_144, 262_144]);
    }
}
