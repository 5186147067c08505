//! Judges files that exist, alone or against their source.

use std::path::{Path, PathBuf};

use denforge_formats::{Container, Result, companion_path};
use denforge_kernels::{Backend, InputRules};
use denforge_runtime::{Model, Phase, Progress, gate};

use super::{Evaluation, GateOptions, Judged};
use crate::disk::Claims;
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
        let paths: Vec<&Path> = self.files.iter().map(PathBuf::as_path).collect();
        let verdicts = match &self.reference {
            None => gate::verify_alone(&paths, progress)?,
            Some(source) => {
                let mut claims = self.claims.clone();
                claims.read(&self.gate_options.text)?;
                // An unreadable file should not wait for the reference to download.
                for path in &paths {
                    if path.is_dir() {
                        claims.read(files_of(&Model::open(path)?))?;
                    } else {
                        claims
                            .read(Container::open(path)?.files.into_iter().chain([companion_path(path)]))?;
                    }
                }
                let reference = Located::find_on(source, self.base.as_deref(), progress)?
                    .open_with(self.tokenizer.as_deref(), progress)?;
                let reference = reference.with_splitter(self.splitter.as_deref())?;
                claims.read(files_of(&reference))?;
                let evaluation =
                    Evaluation::prepare(&reference, &reference.tokenizer()?, &self.gate_options)?;
                let trial = evaluation.trial_of(&reference, &paths, self.max_memory)?;
                progress.enter(Phase::Checking);
                reference.check_values()?;
                gate::verify(backend, &paths, Some(&trial), progress)?
            }
        };
        Ok(self.files.iter().cloned().zip(verdicts).map(|(path, verdict)| Judged { path, verdict }).collect())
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
