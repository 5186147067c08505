//! The gate: does a file, reopened from disk, still compute what its source does?

mod divergence;
mod locate;
mod tensors;
mod text;
mod tokens;

use std::path::Path;

use denforge_archs::Architecture;
use denforge_formats::{Container, Encoding, Fault, Metadata, Result, ensure};
use denforge_kernels::{Activations, Backend};

use crate::tokenizer::keys::CHAT_TEMPLATE;
use crate::{Model, Progress};
pub use divergence::{Distribution, Perplexity, Scores};
pub use tensors::{METHOD_KEY, TensorError};
pub use text::{Text, windows_of};
pub use tokens::check_import;

/// The source, and what to judge against it.
pub struct Trial<'a> {
    pub reference: &'a Model,
    /// Each is scored on its second half.
    pub windows: &'a [Vec<u32>],
    /// The text that the windows came from.
    pub text: &'a str,
    /// `None` takes the default for the file's coarsest type.
    pub max_kld: Option<f64>,
}

#[derive(Default)]
pub struct Verdict {
    pub faults: Vec<Fault>,
    pub bytes: u64,
    /// The whole file over the number of weights.
    pub bits_per_weight: f64,
    /// Whether checksums covered every tensor.
    pub checksummed: bool,
    pub max_kld: Option<f64>,
    pub scores: Option<Scores>,
    pub worst_tensor: Option<TensorError>,
    pub first_divergent_layer: Option<String>,
}

impl Verdict {
    pub fn passed(&self) -> bool {
        self.faults.is_empty()
    }
}

/// Mean KLD that only a broken file exceeds, even on the smallest models.
fn default_max_kld(coarsest: Encoding) -> f64 {
    match coarsest.bits() {
        16.0.. => 1e-4,
        8.0.. => 0.02,
        _ => 0.5,
    }
}

/// Checks a file's structure and values and, given a trial, its agreement with the source.
/// A file that cannot be parsed is an error; whatever is wrong beyond that is a fault.
pub fn verify<B: Backend>(
    backend: &B,
    path: &Path,
    trial: Option<&Trial>,
    progress: &dyn Progress,
) -> Result<Verdict> {
    let container = Container::open(path)?;
    let weights: usize = container.tensors.values().map(|tensor| tensor.rows() * tensor.columns()).sum();
    let mut verdict = Verdict {
        faults: container.check(),
        bytes: container.bytes,
        bits_per_weight: 8.0 * container.bytes as f64 / weights.max(1) as f64,
        checksummed: container.is_sealed(),
        ..Verdict::default()
    };
    if let Some(reason) = why_not_runnable(&container) {
        ensure!(
            trial.is_none(),
            "{}: {reason}; leave out --reference to check its structure only",
            path.display()
        );
        progress.warn(&format!("{reason}, so only the container and its values were checked"));
        return Ok(verdict);
    }
    match (Model::from_container(path, container), trial) {
        (Err(error), _) => verdict.faults.push(Fault::new("structure", error.to_string())),
        (Ok(candidate), Some(trial)) => compare(backend, &candidate, trial, &mut verdict, progress)?,
        (Ok(candidate), None) => verdict.faults.extend(tokens::check_alone(&candidate)),
    }
    Ok(verdict)
}

/// Limits of denforge, as opposed to faults of the file.
fn why_not_runnable(container: &Container) -> Option<String> {
    let architecture = container.metadata.get::<&str>("general.architecture").ok().flatten();
    if let Some(name) = architecture.filter(|name| !Architecture::GGUF_NAMES.contains(name)) {
        return Some(format!("denforge cannot run the architecture {name}"));
    }
    let undecodable = container.tensors.values().find(|tensor| !tensor.encoding().is_decodable());
    undecodable.map(|tensor| format!("denforge cannot decode {}", tensor.encoding()))
}

fn compare<B: Backend>(
    backend: &B,
    candidate: &Model,
    trial: &Trial,
    verdict: &mut Verdict,
    progress: &dyn Progress,
) -> Result<()> {
    let reference = trial.reference;
    let key_faults = differing_keys(&reference.arch.metadata(), &candidate.arch.metadata());
    verdict.faults.extend(key_faults);
    verdict.faults.extend(tokens::compare(reference, candidate, trial.text)?);
    // Publishers mend templates on purpose, so this is no fault.
    if reference.vocabulary()?.value(CHAT_TEMPLATE) != candidate.vocabulary()?.value(CHAT_TEMPLATE) {
        progress.warn("the chat template differs from the source's");
    }
    let tensors = tensors::compare(reference, candidate, progress)?;
    verdict.worst_tensor = tensors.worst;
    let limit = trial.max_kld.unwrap_or(default_max_kld(tensors.coarsest));
    verdict.max_kld = Some(limit);

    // Folding a scale or a permutation changes at least two tensors, and denforge folds nothing.
    let may_be_folded = tensors.outliers.len() > 1 && !tensors::made_by_denforge(candidate);
    let (suspects, certain) =
        if may_be_folded { (tensors.outliers, Vec::new()) } else { (Vec::new(), tensors.outliers) };
    verdict.faults.extend(tensors.mismatches.iter().cloned().chain(certain));
    if !tensors.mismatches.is_empty() || reference.arch.stage_names() != candidate.arch.stage_names() {
        return Ok(());
    }

    // A file that has already failed gets one window: enough to show the damage, and quick.
    let windows = if verdict.passed() { trial.windows } else { &trial.windows[..trial.windows.len().min(1)] };
    let exact = backend.with_activations(Activations::F32);
    let scores = divergence::measure((&exact, reference), (backend, candidate), windows, progress)?;
    let mean = scores.kld.mean;
    verdict.scores = Some(scores);
    if mean.is_nan() || mean > limit {
        let problem = if mean.is_nan() {
            "is not a number".to_owned()
        } else {
            format!("{mean:.4e} is over the limit of {limit}")
        };
        verdict.faults.push(Fault::new("mean KLD", problem));
        verdict.faults.extend(suspects);
    } else if let Some(first) = suspects.first() {
        progress.warn(&format!(
            "{} tensors differ from the source by more than rounding, {} among them; the KLD is within the \
             limit, as it would be if the file's maker folded scales into neighbouring tensors",
            suspects.len(),
            first.subject
        ));
    }
    if let Some(window) = windows.first().filter(|_| !verdict.passed()) {
        verdict.first_divergent_layer = locate::first_divergent_stage(&exact, reference, candidate, window)?;
    }
    Ok(())
}

fn differing_keys(reference: &Metadata, candidate: &Metadata) -> Vec<Fault> {
    let keys = reference.iter().chain(candidate.iter().filter(|(key, _)| reference.value(key).is_none()));
    let show =
        |metadata: &Metadata, key| metadata.value(key).map_or("absent".to_owned(), ToString::to_string);
    keys.filter(|(key, _)| reference.value(key) != candidate.value(key))
        .map(|(key, _)| {
            Fault::new(
                key,
                format!("is {} here and {} in the source", show(candidate, key), show(reference, key)),
            )
        })
        .collect()
}
