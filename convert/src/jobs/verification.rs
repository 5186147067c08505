//! Judges files that exist, alone or against their source.

use std::path::{Path, PathBuf};

use denforge_formats::{Container, Result, bail, companion_path, ensure, invalid};
use denforge_kernels::{Backend, InputRules};
use denforge_runtime::gate::{Answers, Pack, PackTrial, Verdict};
use denforge_runtime::{Model, Phase, Progress, gate};

use super::evaluation::tokens_in;
use super::{Evaluation, GateOptions, Judged};
use crate::disk::Claims;
use crate::memory::{self, Work};
use crate::source::{Located, files_of};

pub struct Verification {
    pub files: Vec<PathBuf>,
    /// `None` checks only the structure, the values and the checksums.
    pub reference: Option<PathBuf>,
    /// In place of the one that an adapter names.
    pub base: Option<PathBuf>,
    pub tokenizer: Option<PathBuf>,
    pub splitter: Option<String>,
    pub gate_options: GateOptions,
    pub max_memory: Option<u64>,
    /// With the outputs of the caller's own, such as a report.
    pub claims: Claims,
}

impl Verification {
    pub fn run<B: Backend>(&self, backend: &B, progress: &dyn Progress) -> Result<Vec<Judged>> {
        let found = self.files.iter().map(|file| Located::find_files(file, progress));
        let files: Vec<Located> = found.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        let paths: Vec<&Path> = files.iter().map(|file| &*file.path).collect();
        let verdicts = match &self.reference {
            None => gate::verify_alone(&paths, progress)?,
            Some(source) => self.against(source, &files, backend, progress)?,
        };
        Ok(files
            .into_iter()
            .zip(verdicts)
            .map(|(file, verdict)| Judged { path: file.path, verdict })
            .collect())
    }

    /// A pack is far smaller than a source, so it comes first unless the options need the source.
    fn automatic_reference(&self, file: &Located, progress: &dyn Progress) -> Result<Located> {
        if self.option_needing_source().is_none()
            && let Some(path) = file.pack(progress)?
            && Pack::open(&path)?.is_some_and(|pack| pack.answers().is_some() || !self.gate_options.answers)
        {
            return Located::find(&path, progress);
        }
        let path = file.path.display();
        file.named_source(progress)?.ok_or_else(|| {
            invalid!("{path}: names no source on the hub, and has no reference pack that will do; name it with --reference SRC")
        })
    }

    fn option_needing_source(&self) -> Option<&'static str> {
        let options = &self.gate_options;
        let given = [
            ("--text", options.text.is_some()),
            ("--ctx", options.window.is_some()),
            ("--prompts", options.prompts.is_some()),
            ("--answer-tokens", options.answer_tokens.is_some()),
            ("--save-reference", options.save_reference.is_some()),
            ("--tokenizer", self.tokenizer.is_some()),
            ("--splitter", self.splitter.is_some()),
        ];
        given.into_iter().find(|(_, is_given)| *is_given).map(|(option, _)| option)
    }

    fn against<B: Backend>(
        &self,
        source: &Path,
        files: &[Located],
        backend: &B,
        progress: &dyn Progress,
    ) -> Result<Vec<Verdict>> {
        let paths = &Vec::from_iter(files.iter().map(|file| &*file.path));
        let mut claims = self.claims.clone();
        self.gate_options.claim(&mut claims)?;
        // An unreadable file should not wait for the reference to download.
        for path in paths {
            if path.is_dir() {
                claims.read(files_of(&Model::open(path)?))?;
            } else {
                claims.read(Container::open(path)?.files.into_iter().chain([companion_path(path)]))?;
            }
        }
        let source = match source == Path::new("auto") && !source.exists() {
            true => self.automatic_reference(&files[0], progress)?,
            false => Located::find_on(source, self.base.as_deref(), progress)?,
        };
        if let Some(pack) = Pack::open(&source.path)? {
            return self.pack_trial(&pack, &source.path, paths)?.verify(backend, paths, progress);
        }
        let reference = source.open_with(self.tokenizer.as_deref(), progress)?;
        let reference = reference.with_splitter(self.splitter.as_deref())?;
        claims.read(files_of(&reference))?;
        let evaluation = Evaluation::prepare(&reference, &reference.tokenizer()?, &self.gate_options)?;
        let hearing = evaluation.hearing(&reference, paths, self.max_memory)?;
        progress.enter(Phase::Checking);
        reference.check_values()?;
        evaluation.judge(backend, &hearing, progress)
    }

    fn pack_trial<'a>(&self, pack: &'a Pack, name: &Path, paths: &[&Path]) -> Result<PackTrial<'a>> {
        let options = &self.gate_options;
        let name = name.display();
        if let Some(option) = self.option_needing_source() {
            bail!(
                "{name}: is a reference pack, which has its own tokens; leave out {option}, or name the source"
            );
        }
        let answers = pack.answers().filter(|_| options.answers);
        ensure!(
            answers.is_some() || !options.answers,
            "{name}: holds no answers; leave out --answers, or save the pack with it"
        );
        let work = Work {
            gate: Some(tokens_in(pack.passages())),
            answers: answers.map(Answers::lengths).unwrap_or_default(),
            ..Work::default()
        };
        // The files take turns, so the largest decides. One that does not open is never run.
        let models = paths.iter().filter_map(|path| Model::open(path).ok());
        let allotments = models.map(|model| memory::allot(&model, &work, self.max_memory, true));
        let allotments = allotments.collect::<Result<Vec<_>>>()?;
        let allotment = allotments.into_iter().max_by_key(|allotment| allotment.peak).unwrap_or_default();
        Ok(PackTrial {
            pack,
            most_passages: options.windows.unwrap_or(usize::MAX),
            has_answers: options.answers,
            max_kld: options.max_kld,
            detailed: options.detailed,
            held_tokens: allotment.held_tokens,
            room: allotment.writing,
        })
    }
}

/// For a file that has just been written, whose marks say where the FP4 activations that were asked for go.
pub(super) fn following_own_marks<B: Backend>(backend: &B) -> B {
    let rules = backend.input_rules();
    backend.with_input_rules(InputRules {
        follows_marks: rules.follows_marks || rules.activations.has_fp4(),
        ..rules
    })
}
