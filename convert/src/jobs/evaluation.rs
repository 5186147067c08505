//! Gets the gate's text ready, so that a problem with it shows before any long work.

use std::path::{Path, PathBuf};

use denforge_formats::Result;
use denforge_runtime::Model;
use denforge_runtime::gate::{Text, Trial, Verdict};
use denforge_runtime::tokenizer::Tokenizer;

use crate::memory::{self, Work};

const DEFAULT_WINDOW: usize = 512;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GateOptions {
    /// `None` takes the embedded text.
    pub text: Option<PathBuf>,
    pub window: Option<usize>,
    /// `None` takes the whole text.
    pub windows: Option<usize>,
    pub max_kld: Option<f64>,
    /// Whether to gather what only a report shows.
    pub detailed: bool,
}

impl GateOptions {
    /// For a dry run, which reads no text: the tokens in a window, and an upper bound on those in all.
    pub(crate) fn most_tokens(&self) -> (usize, usize) {
        const EMBEDDED_TOKENS: usize = 16_384;
        let window = self.window.unwrap_or(DEFAULT_WINDOW);
        let in_text = if self.text.is_some() { 1 << 32 } else { EMBEDDED_TOKENS };
        (window, self.windows.unwrap_or(usize::MAX).saturating_mul(window).min(in_text))
    }
}

/// A file, and what the gate found.
pub struct Judged {
    pub path: PathBuf,
    pub verdict: Verdict,
}

pub struct Evaluation {
    pub text: Text,
    windows: Vec<Vec<u32>>,
    max_kld: Option<f64>,
    detailed: bool,
}

impl Evaluation {
    pub fn prepare(reference: &Model, tokenizer: &Tokenizer, options: &GateOptions) -> Result<Self> {
        let text = Text::evaluation(options.text.as_deref())?;
        let window = options.window.unwrap_or(DEFAULT_WINDOW.min(reference.arch.dimensions().context));
        Ok(Self {
            windows: text.windows(tokenizer, window, options.windows)?,
            text,
            max_kld: options.max_kld,
            detailed: options.detailed,
        })
    }

    /// The tokens in a window, and in all.
    pub(crate) fn tokens(&self) -> (usize, usize) {
        (self.windows.first().map_or(0, Vec::len), self.windows.iter().map(Vec::len).sum())
    }

    /// Fits the judging of these files into the memory that there is.
    pub fn trial_of<'a>(
        &'a self,
        reference: &'a Model,
        files: &[&Path],
        max_memory: Option<u64>,
    ) -> Result<Trial<'a>> {
        // One that does not open is never run.
        let judged: Vec<Model> = files.iter().filter_map(|path| Model::open(path).ok()).collect();
        let work = Work { judged: &judged, gate: Some(self.tokens()), ..Work::default() };
        Ok(self.trial(reference, memory::allot(reference, &work, max_memory, true)?.held_tokens))
    }

    pub(crate) fn trial<'a>(&'a self, reference: &'a Model, held_tokens: usize) -> Trial<'a> {
        Trial {
            held_tokens,
            reference,
            windows: &self.windows,
            text: &self.text.content,
            max_kld: self.max_kld,
            detailed: self.detailed,
        }
    }

    /// Whether a sizeable run of the evaluated tokens is among the calibration's.
    pub(crate) fn overlaps(&self, calibration: &[Vec<u32>]) -> bool {
        const RUN: usize = 32;
        let seen: std::collections::HashSet<&[u32]> =
            calibration.iter().flat_map(|window| window.windows(RUN)).collect();
        let runs = || self.windows.iter().flat_map(|window| window.chunks_exact(RUN));
        // Unrelated texts share some boilerplate, so a few runs in common mean nothing.
        20 * runs().filter(|run| seen.contains(run)).count() > runs().count()
    }
}
