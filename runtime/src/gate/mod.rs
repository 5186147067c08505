//! The gate: does a file, reopened from disk, still compute what its source does?

mod adapter;
mod answers;
mod chat;
mod columns;
mod compensation;
mod control;
mod conversations;
mod cutting;
mod details;
mod divergence;
mod explanation;
mod hearing;
mod inputs;
mod keys;
mod layers;
mod logbook;
mod opening;
mod pack;
mod passage;
pub mod projector;
mod records;
mod reference;
mod rows;
mod scheme;
mod scores;
mod summary;
mod sums;
mod tensors;
mod text;
mod tokens;
mod towers;
mod uncertainty;
mod unrun;
mod verdict;

use std::path::Path;

use denforge_formats::{Fault, Result};
use denforge_kernels::{Activations, Backend};

use crate::{Model, Phase, Progress};
pub use answers::{
    AnswerReport, AnswerScores, Answers, Conduct, Questions, START_TOKENS, WritingRoom, sequence_bytes,
};
use control::Control;
pub use cutting::Cutting;
pub use details::{Details, WorstToken};
pub use divergence::{CONTROL_ONE_IN, ControlScores};
use divergence::{Measurement, Scored};
use explanation::{Explained, Explainer};
use keys::SourceKeys;
pub use opening::check_structure;
pub use pack::{Pack, PackTrial};
pub use passage::Passage;
pub use reference::Reference;
pub use rows::looks_damaged;
pub use scores::{Distribution, Perplexity, Scores};
pub(crate) use scores::{Measured, summarise};
pub use summary::Loss;
use tensors::Compared;
pub use tensors::{METHOD_KEY, TensorError};
pub use text::{Text, windows_of};
pub use tokens::check_import;
pub use uncertainty::Mean;
use verdict::Standard;
pub use verdict::Verdict;

/// The source, and what to judge against it.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub reference: &'a Model,
    pub passages: &'a [Passage],
    /// The text that they came from, and what reports call it.
    pub text: &'a str,
    pub text_name: &'a str,
    /// The reference's, if the files are judged on answers too.
    pub answers: Option<&'a Answers>,
    pub room: WritingRoom,
    /// `None` takes the limit from the file's control.
    pub max_kld: Option<f64>,
    /// Whether to fill in every part of the [`Details`].
    pub detailed: bool,
    /// The most tokens whose residual streams, of all the models together, are held at once.
    pub held_tokens: usize,
}

/// A file that has been through every check before the KLD, and can be run.
struct Candidate<'a> {
    verdict: &'a mut Verdict,
    model: Model,
    explained: Explained,
}

/// Checks each file's structure and values and, given a trial, its agreement with the source.
/// A file that cannot be parsed is an error; whatever is wrong beyond that is a fault.
pub fn verify<B: Backend>(
    backend: &B,
    paths: &[&Path],
    trial: Option<&Trial>,
    progress: &dyn Progress,
) -> Result<Vec<Verdict>> {
    progress.enter(Phase::Comparing);
    let opened = paths.iter().map(|path| opening::open(path, trial.map(|trial| trial.reference)));
    let (mut verdicts, models): (Vec<Verdict>, Vec<Option<Model>>) = opened.collect::<Result<_>>()?;
    if let Some(trial) = trial {
        for verdict in &mut verdicts {
            verdict.reference = Reference::of(trial.reference);
            verdict.text = trial.text_name.to_owned();
        }
        let exact = backend.with_activations(Activations::F32);
        let gate = Gate { exact: &exact, backend, trial, progress };
        let mut candidates = Vec::new();
        for (verdict, model) in verdicts.iter_mut().zip(models) {
            candidates.extend(model.map(|model| gate.examine(model, verdict)).transpose()?.flatten());
        }
        // A file that has already failed gets one window: enough to show the damage, and quick.
        let (mut sound, mut failed): (Vec<_>, _) =
            candidates.into_iter().partition(|candidate| candidate.verdict.passed());
        gate.score(&mut sound, trial.passages)?;
        gate.score(&mut failed, &trial.passages[..1])?;
        if let Some(answers) = trial.answers {
            gate.hear(sound.into_iter().chain(failed).collect(), answers)?;
        }
    }
    show_warnings(paths, &verdicts, progress);
    Ok(verdicts)
}

/// For files whose source is not known. Beyond [`verify`] with no trial, it refuses what no sound source has.
pub fn verify_alone(paths: &[&Path], progress: &dyn Progress) -> Result<Vec<Verdict>> {
    progress.enter(Phase::Comparing);
    let verdicts = paths.iter().map(|path| opening::open_alone(path)).collect::<Result<Vec<_>>>()?;
    show_warnings(paths, &verdicts, progress);
    Ok(verdicts)
}

fn show_warnings(paths: &[&Path], verdicts: &[Verdict], progress: &dyn Progress) {
    for (path, verdict) in paths.iter().zip(verdicts) {
        let subject = if paths.len() > 1 { format!("{}: ", path.display()) } else { String::new() };
        verdict.warnings.iter().for_each(|warning| progress.warn(&format!("{subject}{warning}")));
    }
}

struct Gate<'a, B> {
    /// With F32 activations.
    exact: &'a B,
    backend: &'a B,
    trial: &'a Trial<'a>,
    progress: &'a dyn Progress,
}

impl<B: Backend> Gate<'_, B> {
    /// `None` if the file is too unlike the source to be run beside it.
    fn examine<'v>(&self, model: Model, verdict: &'v mut Verdict) -> Result<Option<Candidate<'v>>> {
        let reference = self.trial.reference;
        keys::compare(&SourceKeys::of(reference)?, &model, verdict)?;
        tokens::compare(reference, &model, self.trial.text, verdict)?;
        towers::compare(reference, &model, verdict)?;
        unrun::compare_extras(reference, &model, verdict)?;
        verdict.max_kld = self.trial.max_kld;

        let mut mismatches = tensors::mismatches(reference, &model)?;
        let layers = |model: &Model| (model.arch.stage_names(), model.arch.dimensions().stream_width);
        if mismatches.is_empty() && layers(reference) != layers(&model) {
            mismatches.push(Fault::new("structure", "its layers are not the source's"));
        }
        let explainer = Explainer {
            backend: self.exact,
            reference,
            candidate: &model,
            windows: &passage::token_lists(self.trial.passages),
            progress: self.progress,
        };
        let can_run = mismatches.is_empty();
        let mut explained = if can_run { explainer.explain()? } else { explainer.compare_only()? };
        verdict.details.tensors.extend(explained.tensors.iter().map(Compared::error));
        verdict.note_worst_tensor();
        verdict.faults.append(&mut mismatches);
        verdict.faults.append(&mut explained.faults);
        verdict.warnings.extend(explained.warning.take());
        if !can_run {
            return Ok(None);
        }
        verdict.faults.extend(adapter::check(&explainer.sides(&explained.transform))?);
        Ok(Some(Candidate { verdict, model, explained }))
    }

    fn measurement<'m>(&'m self, candidates: &'m [Candidate]) -> Measurement<'m, B> {
        let reference = self.trial.reference;
        let controls =
            candidates.iter().map(|Candidate { model, explained, .. }| explained.control(reference, model));
        self.progress.enter(Phase::Scoring);
        Measurement {
            exact: self.exact,
            backend: self.backend,
            reference,
            controls: controls.collect(),
            held_tokens: self.trial.held_tokens,
            progress: self.progress,
        }
    }

    fn score(&self, candidates: &mut [Candidate], passages: &[Passage]) -> Result<()> {
        if candidates.is_empty() {
            return Ok(());
        }
        let scored = self.measurement(candidates).run(passages)?;
        for (candidate, scored) in candidates.iter_mut().zip(scored) {
            self.conclude(candidate, &scored, passages)?;
        }
        Ok(())
    }

    /// A file that has failed answers too, which shows what its users would see.
    fn hear(&self, mut candidates: Vec<Candidate>, answers: &Answers) -> Result<()> {
        candidates.retain(|candidate| candidate.model.tokenizer().is_ok());
        if candidates.is_empty() {
            return Ok(());
        }
        let measured = self.measurement(&candidates).run_files(&answers.passages())?;
        for (Candidate { verdict, model, explained }, measured) in candidates.into_iter().zip(measured) {
            let backend = explained.control(self.trial.reference, &model).backend(self.backend)?;
            let conduct = answers.conduct_of(&backend, &model, self.trial.room, self.progress)?;
            answers.report(measured, conduct, verdict);
        }
        Ok(())
    }

    fn conclude(&self, candidate: &mut Candidate, scored: &Scored, passages: &[Passage]) -> Result<()> {
        let Candidate { verdict, model, explained } = candidate;
        let trial = self.trial;
        verdict.draft_scores = summarise(&scored.draft_head);
        verdict.control = scored.control;
        verdict.fp4_share = model.fp4_share(self.backend.input_rules())?;
        let standard = Standard {
            max_kld: trial.max_kld,
            least_limit: verdict::LEAST_LIMIT,
            coarsest: explained.coarsest(),
        };
        verdict.judge(&scored.model, &standard)?;
        let is_damaged = verdict.faults.iter().any(|fault| fault.subject != verdict::TYPES);
        if trial.detailed || is_damaged {
            let expected = Control { rounds: false, ..explained.control(trial.reference, model) };
            let stages = layers::stage_errors(self.exact, &expected, model, &passages[0].tokens)?;
            let first = stages.iter().find(|stage| stage.diverges && is_damaged);
            verdict.first_divergent_layer = first.map(|stage| stage.name.clone());
            verdict.details.stages = stages;
        }
        if trial.detailed {
            let Details { stages, tensors, .. } = std::mem::take(&mut verdict.details);
            let of_tokens = Details::of_tokens(&trial.reference.tokenizer()?, passages, &scored.model);
            verdict.details = Details { stages, tensors, ..of_tokens };
        }
        Ok(())
    }
}
