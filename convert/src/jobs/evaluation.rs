//! Gets the gate's text and prompts ready, so that a problem with them shows before any long work.

use std::path::{Path, PathBuf};

use denforge_formats::Result;
use denforge_kernels::Backend;
use denforge_runtime::gate::{self, Cutting, Pack, Passage, Questions, Text, Trial, Verdict};
use denforge_runtime::tokenizer::Tokenizer;
use denforge_runtime::{Model, Progress};

use crate::disk::Claims;
use crate::memory::{self, Allotment, Work};
use crate::output::write_tensors;

const DEFAULT_WINDOW: usize = 512;
/// What reports call the embedded text.
const EMBEDDED_NAME: &str = "denforge's own mix of prose, code, chat and ten languages";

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
    /// Whether to judge on answers. The next two imply it.
    pub answers: bool,
    /// `None` takes the built-in prompts.
    pub prompts: Option<PathBuf>,
    pub answer_tokens: Option<usize>,
    pub save_reference: Option<PathBuf>,
}

impl GateOptions {
    /// For a dry run, which reads no text: the tokens in a window, and an upper bound on those in all.
    pub(crate) fn most_tokens(&self) -> (usize, usize) {
        const EMBEDDED_TOKENS: usize = 16_384;
        let window = self.window.unwrap_or(DEFAULT_WINDOW);
        let in_text = if self.text.is_some() { 1 << 32 } else { EMBEDDED_TOKENS.max(window) };
        (window, self.windows.unwrap_or(usize::MAX).saturating_mul(window).min(in_text))
    }

    pub fn has_answers(&self) -> bool {
        self.answers || self.prompts.is_some() || self.answer_tokens.is_some()
    }

    /// Adds the files that these options read and write.
    pub(crate) fn claim(&self, claims: &mut Claims) -> Result<()> {
        claims.read(self.text.iter().chain(&self.prompts))?;
        self.save_reference.iter().try_for_each(|path| claims.write(path))
    }
}

/// A file, and what the gate found.
pub struct Judged {
    pub path: PathBuf,
    pub verdict: Verdict,
}

/// The tokens in the longest passage, and in all.
pub(super) fn tokens_in(passages: &[Passage]) -> (usize, usize) {
    let lengths = || passages.iter().map(|passage| passage.tokens.len());
    (lengths().max().unwrap_or(0), lengths().sum())
}

pub struct Evaluation {
    pub text: Text,
    passages: Vec<Passage>,
    questions: Option<Questions>,
    options: GateOptions,
}

/// One run of the gate.
pub(super) struct Hearing<'a> {
    pub reference: &'a Model,
    pub files: &'a [&'a Path],
    pub allotment: Allotment,
    /// Where to save a pack that the user has not asked for. It holds none of the user's texts.
    pub public_pack: Option<&'a Path>,
}

impl Evaluation {
    pub fn prepare(reference: &Model, tokenizer: &Tokenizer, options: &GateOptions) -> Result<Self> {
        let text = Text::evaluation(options.text.as_deref())?;
        let context = reference.arch.dimensions().context;
        let cutting = Cutting {
            window: options.window.unwrap_or(DEFAULT_WINDOW.min(context)),
            limit: options.windows,
            context,
            probes: options.detailed,
        };
        let questions =
            || Questions::prepare(reference, tokenizer, options.prompts.as_deref(), options.answer_tokens);
        Ok(Self {
            passages: text.passages(tokenizer, cutting)?,
            text,
            questions: options.has_answers().then(questions).transpose()?,
            options: options.clone(),
        })
    }

    /// The tokens in the longest passage, and in all.
    pub(crate) fn tokens(&self) -> (usize, usize) {
        tokens_in(&self.passages)
    }

    /// The most tokens that each prompt has with its answer.
    pub(crate) fn answer_lengths(&self) -> Vec<usize> {
        self.questions.as_ref().map(Questions::lengths).unwrap_or_default()
    }

    /// Fits the judging of these files into the memory that there is.
    pub(super) fn hearing<'a>(
        &self,
        reference: &'a Model,
        files: &'a [&'a Path],
        max_memory: Option<u64>,
    ) -> Result<Hearing<'a>> {
        // One that does not open is never run.
        let judged: Vec<Model> = files.iter().filter_map(|path| Model::open(path).ok()).collect();
        let work = Work {
            judged: &judged,
            gate: Some(self.tokens()),
            answers: self.answer_lengths(),
            ..Work::default()
        };
        let allotment = memory::allot(reference, &work, max_memory, true)?;
        Ok(Hearing { reference, files, allotment, public_pack: None })
    }

    /// Gives a verdict on each file, and saves any pack.
    pub(super) fn judge<B: Backend>(
        &self,
        backend: &B,
        hearing: &Hearing,
        progress: &dyn Progress,
    ) -> Result<Vec<Verdict>> {
        let Hearing { reference, files, allotment, public_pack } = *hearing;
        let answer =
            |questions: &Questions| questions.answered_by(backend, reference, allotment.writing, progress);
        let answers = self.questions.as_ref().map(answer).transpose()?;
        let own_name =
            self.options.text.as_deref().and_then(Path::file_name).map(|name| name.to_string_lossy());
        let trial = Trial {
            reference,
            passages: &self.passages,
            text: &self.text.content,
            text_name: own_name.as_deref().unwrap_or(EMBEDDED_NAME),
            answers: answers.as_ref(),
            room: allotment.writing,
            max_kld: self.options.max_kld,
            detailed: self.options.detailed,
            held_tokens: allotment.held_tokens,
        };
        let verdicts = gate::verify(backend, files, Some(&trial), progress)?;
        let save = |path: &Path, trial: &Trial| {
            let (metadata, tensors) = Pack::record(backend, trial, progress)?.contents()?;
            write_tensors(path, metadata, &tensors)
        };
        if let Some(path) = &self.options.save_reference {
            save(path, &trial)?;
        } else if let Some(path) = public_pack.filter(|_| verdicts.iter().any(Verdict::passed)) {
            let GateOptions { window, windows, detailed, .. } = self.options;
            let options = GateOptions { window, windows, detailed, ..GateOptions::default() };
            let Self { passages, .. } = Self::prepare(reference, &reference.tokenizer()?, &options)?;
            let answers = trial.answers.filter(|_| self.options.prompts.is_none());
            save(path, &Trial { passages: &passages, text_name: EMBEDDED_NAME, answers, ..trial })?;
        }
        Ok(verdicts)
    }

    /// Whether a sizeable run of the evaluated tokens is among the calibration's.
    pub(crate) fn overlaps(&self, calibration: &[Vec<u32>]) -> bool {
        const RUN: usize = 32;
        let seen: std::collections::HashSet<&[u32]> =
            calibration.iter().flat_map(|window| window.windows(RUN)).collect();
        let runs = || self.passages.iter().flat_map(|passage| passage.tokens.chunks_exact(RUN));
        // Unrelated texts share some boilerplate, so a few runs in common mean nothing.
        20 * runs().filter(|run| seen.contains(run)).count() > runs().count()
    }
}
