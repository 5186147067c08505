//! Reads and checks the texts that a job calibrates and evaluates on.

use denforge_formats::{Result, ensure};
use denforge_quantize::{CalibrationText, GateTokens, tokens_in};
use denforge_runtime::tokenizer::Tokenizer;
use denforge_runtime::{Model, Progress, gate};

use super::Conversion;
use crate::jobs::Evaluation;

/// A dry run has neither.
#[derive(Default)]
pub struct Texts {
    /// `None` unless the job calibrates on text.
    pub tokenizer: Option<Tokenizer>,
    /// `None` unless it is gated.
    pub evaluation: Option<Evaluation>,
}

impl Texts {
    pub fn check_given(&self, model: &Model, text: Option<&CalibrationText>) -> Result<()> {
        let Self { tokenizer, evaluation } = self;
        if let Some((text, tokenizer)) = text.zip(tokenizer.as_ref()) {
            let windows = text.given_windows(model, tokenizer)?;
            if let Some((given, evaluation)) = text.given.as_ref().zip(evaluation.as_ref()) {
                ensure!(
                    !evaluation.overlaps(&windows),
                    "{} and {} overlap, so the KLD would flatter the file; calibrate and evaluate on different texts",
                    given.name,
                    evaluation.text.name
                );
            }
        }
        Ok(())
    }
}

impl Conversion {
    /// Keeps what an earlier check of the job has read, since a text may come through a pipe.
    pub(super) fn read_texts(
        &self,
        model: &Model,
        earlier: Texts,
        is_gated: bool,
        calibrates: bool,
        progress: &dyn Progress,
    ) -> Result<Texts> {
        if self.dry_run
            || earlier.tokenizer.is_some()
            || earlier.evaluation.is_some()
            || !(is_gated || calibrates)
        {
            return Ok(earlier);
        }
        let tokenizer = model.tokenizer()?;
        let evaluation =
            is_gated.then(|| self.prepare_evaluation(model, &tokenizer, progress)).transpose()?;
        Ok(Texts { tokenizer: calibrates.then_some(tokenizer), evaluation })
    }

    /// A dry run cuts no text into tokens, so it goes by the text's length.
    pub(super) fn gate_tokens(&self, texts: &Texts) -> GateTokens {
        /// It varies with the tokenizer.
        const EMBEDDED_TOKENS: usize = 11_500;
        if let Some((in_window, in_all)) = texts.evaluation.as_ref().map(Evaluation::tokens) {
            return GateTokens { in_window, in_all };
        }
        let (in_window, most) = self.gate_options.most_tokens();
        let file = self.gate_options.text.as_ref().and_then(|path| path.metadata().ok());
        let in_text = file.map_or(EMBEDDED_TOKENS, |file| tokens_in(file.len() as usize));
        GateTokens { in_window, in_all: (in_text.min(most) / in_window).max(1) * in_window }
    }

    fn prepare_evaluation(
        &self,
        model: &Model,
        tokenizer: &Tokenizer,
        progress: &dyn Progress,
    ) -> Result<Evaluation> {
        let evaluation = Evaluation::prepare(model, tokenizer, &self.gate_options)?;
        if model.container().is_none() {
            match gate::check_import(model, tokenizer, &evaluation.text.content) {
                Err(error) if self.splitter.is_some() => {
                    progress.warn(&format!("with this --splitter, {error}"))
                }
                checked => checked?,
            }
        }
        Ok(evaluation)
    }
}
