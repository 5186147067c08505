//! The gate: does a file, reopened from disk, still compute what its source does?

mod details;
mod divergence;
mod locate;
mod records;
mod tensors;
mod text;
mod tokens;

use std::path::Path;

use denforge_archs::Architecture;
use denforge_formats::{Container, Encoding, Fault, Metadata, Result, ensure};
use denforge_kernels::{Activations, Backend, Divergence};

use crate::tokenizer::keys::CHAT_TEMPLATE;
use crate::{Model, Progress, part_of};
pub use details::{Details, WorstToken};
pub(crate) use divergence::summarise;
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
    /// Whether to fill in every part of the [`Details`].
    pub detailed: bool,
    /// The most tokens whose residual streams, of all the models together, are held at once.
    pub held_tokens: usize,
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
    /// Of the draft head against the source's. It has no limit, because a poor head only costs speed.
    pub draft_scores: Option<Scores>,
    pub worst_tensor: Option<TensorError>,
    pub first_divergent_layer: Option<String>,
    pub details: Details,
}

impl Verdict {
    /// Checks the values and checksums alone.
    pub fn of_container(container: &Container) -> Self {
        let weights: usize = container.tensors.values().map(|tensor| tensor.rows() * tensor.columns()).sum();
        Self {
            faults: container.check(),
            bytes: container.bytes,
            bits_per_weight: 8.0 * container.bytes as f64 / weights.max(1) as f64,
            checksummed: container.is_sealed(),
            ..Self::default()
        }
    }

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

/// A file that has been through every check before the forward pass, and can be run.
struct Candidate {
    model: Model,
    /// Tensors that differ by more than rounding, which only the KLD can judge.
    suspects: Vec<Fault>,
}

/// Checks each file's structure and values and, given a trial, its agreement with the source.
/// A file that cannot be parsed is an error; whatever is wrong beyond that is a fault.
pub fn verify<B: Backend>(
    backend: &B,
    paths: &[&Path],
    trial: Option<&Trial>,
    progress: &dyn Progress,
) -> Result<Vec<Verdict>> {
    let (mut verdicts, mut candidates) = (Vec::new(), Vec::new());
    for path in paths {
        let (mut verdict, model) =
            if path.is_dir() { open_folder(path)? } else { open_file(path, trial.is_some(), progress)? };
        candidates.push(match model.zip(trial) {
            Some((model, trial)) => compare(model, trial, &mut verdict, progress)?,
            None => None,
        });
        verdicts.push(verdict);
    }
    let Some(trial) = trial else { return Ok(verdicts) };

    // A file that has already failed gets one window: enough to show the damage, and quick.
    let exact = backend.with_activations(Activations::F32);
    let runnable =
        verdicts.iter_mut().zip(candidates).filter_map(|(verdict, candidate)| Some((verdict, candidate?)));
    let (sound, failed): (Vec<_>, Vec<_>) = runnable.partition(|(verdict, _)| verdict.passed());
    for (files, windows) in [(sound, trial.windows), (failed, &trial.windows[..trial.windows.len().min(1)])] {
        if files.is_empty() {
            continue;
        }
        let models: Vec<&Model> = files.iter().map(|(_, candidate)| &candidate.model).collect();
        let scored = divergence::measure(
            (&exact, trial.reference),
            (backend, &models),
            (windows, trial.held_tokens),
            progress,
        )?;
        for ((verdict, Candidate { model, suspects }), scored) in files.into_iter().zip(scored) {
            let divergence::Scored { model: tokens, draft_head } = scored;
            verdict.draft_scores = (!draft_head.is_empty()).then(|| divergence::summarise(&draft_head));
            judge(verdict, &tokens, suspects, progress);
            if trial.detailed || !verdict.passed() {
                let stages = locate::stage_errors(&exact, trial.reference, &model, &windows[0])?;
                let first = stages.iter().find(|stage| stage.diverges && !verdict.passed());
                (verdict.first_divergent_layer, verdict.details.stages) =
                    (first.map(|stage| stage.name.clone()), stages);
            }
            if trial.detailed {
                verdict.details.klds = tokens.iter().map(|token| token.kld).collect();
                verdict.details.worst_tokens =
                    details::worst_tokens(&trial.reference.tokenizer()?, windows, &tokens);
            }
        }
    }
    Ok(verdicts)
}

/// A quantized checkpoint is judged like any file.
fn open_folder(path: &Path) -> Result<(Verdict, Option<Model>)> {
    let model = Model::open(path)?;
    let bytes =
        model.weight_files().iter().filter_map(|file| file.metadata().ok()).map(|status| status.len()).sum();
    let changed = model.shards().map(|shards| shards.check()).unwrap_or_default();
    let verdict = Verdict {
        faults: model.first_fault().into_iter().chain(changed).collect(),
        bytes,
        bits_per_weight: 8.0 * bytes as f64 / model.parameters() as f64,
        checksummed: model.shards().is_some_and(|shards| shards.is_sealed()),
        ..Verdict::default()
    };
    let readable = verdict.passed();
    Ok((verdict, Some(model).filter(|_| readable)))
}

fn open_file(path: &Path, must_run: bool, progress: &dyn Progress) -> Result<(Verdict, Option<Model>)> {
    let container = Container::open(path)?;
    let mut verdict = Verdict::of_container(&container);
    if let Some(reason) = why_not_runnable(&container) {
        ensure!(!must_run, "{}: {reason}; leave out --reference to check its structure only", path.display());
        progress.warn(&format!("{reason}, so only the container and its values were checked"));
        return Ok((verdict, None));
    }
    let model = Model::from_container(path, container);
    match &model {
        Err(error) => verdict.faults.push(Fault::new("structure", error.to_string())),
        Ok(model) if !must_run => verdict.faults.extend(tokens::check_alone(model)),
        Ok(_) => {}
    }
    Ok((verdict, model.ok()))
}

/// What is wrong with a file's keys, shapes and tokenizer. No weight is read.
pub fn check_structure(path: &Path, container: Container) -> Vec<Fault> {
    if why_not_runnable(&container).is_some() {
        return Vec::new();
    }
    match Model::from_container(path, container) {
        Ok(model) => tokens::check_alone(&model).into_iter().collect(),
        Err(error) => vec![Fault::new("structure", error.to_string())],
    }
}

/// Limits of denforge, as opposed to faults of the file.
fn why_not_runnable(container: &Container) -> Option<String> {
    if let Some((index, count)) = part_of(container) {
        return Some(format!("it is part {index} of {count}, which `denforge merge` joins and gates"));
    }
    let architecture = container.metadata.get::<&str>("general.architecture").ok().flatten();
    if let Some(name) = architecture.filter(|name| !Architecture::gguf_names().contains(name)) {
        return Some(format!("denforge cannot run the architecture {name}"));
    }
    let undecodable = container.tensors.values().find(|tensor| !tensor.encoding().is_decodable());
    undecodable.map(|tensor| format!("denforge cannot decode {}", tensor.encoding()))
}

/// `None` if the file is too unlike the source to be run beside it.
fn compare(
    model: Model,
    trial: &Trial,
    verdict: &mut Verdict,
    progress: &dyn Progress,
) -> Result<Option<Candidate>> {
    let (reference, candidate) = (trial.reference, &model);
    let key_faults = differing_keys(&reference.arch.metadata(), &candidate.arch.metadata());
    verdict.faults.extend(key_faults);
    verdict.faults.extend(tokens::compare(reference, candidate, trial.text)?);
    // Publishers mend templates on purpose, so this is no fault.
    if reference.vocabulary()?.value(CHAT_TEMPLATE) != candidate.vocabulary()?.value(CHAT_TEMPLATE) {
        progress.warn("the chat template differs from the source's");
    }
    let tensors = tensors::compare(reference, candidate, progress)?;
    verdict.worst_tensor =
        tensors.errors.iter().rev().max_by(|a, b| a.relative_error.total_cmp(&b.relative_error)).cloned();
    verdict.details.tensors = tensors.errors;
    verdict.max_kld = Some(trial.max_kld.unwrap_or(default_max_kld(tensors.coarsest)));

    // Folding a scale or a permutation changes at least two tensors, and denforge folds nothing.
    let may_be_folded = tensors.outliers.len() > 1 && !tensors::made_by_denforge(candidate);
    let (suspects, certain) =
        if may_be_folded { (tensors.outliers, Vec::new()) } else { (Vec::new(), tensors.outliers) };
    verdict.faults.extend(tensors.mismatches.iter().cloned().chain(certain));
    let is_alike =
        tensors.mismatches.is_empty() && reference.arch.stage_names() == candidate.arch.stage_names();
    Ok(is_alike.then_some(Candidate { model, suspects }))
}

fn judge(verdict: &mut Verdict, tokens: &[Divergence], suspects: Vec<Fault>, progress: &dyn Progress) {
    let (scores, limit) = (divergence::summarise(tokens), verdict.max_kld.unwrap_or(0.0));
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
