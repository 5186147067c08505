//! What a job found. These serialize to the command's JSON.

use denforge_convert::{Footprint, Judged, Method, NamedSource};
use denforge_formats::Fault;
use denforge_kernels::Backend;
use denforge_quantize::Coverage;
use denforge_runtime::Costs;
use denforge_runtime::gate::{AnswerReport, ControlScores, Distribution, Perplexity, TensorError};
use serde::Serialize;

use super::{Neighbours, PlanReport};
use crate::text::json_line;

/// What a job found. It displays as the command's report, and serializes to its JSON.
#[derive(Debug, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Outcome {
    /// Of a dry run.
    Planned(PlanReport),
    /// Of `quantize` or `convert`.
    Written(WriteReport),
    /// Of `verify` with one file.
    Verified(FileReport),
    /// Of `verify` with several.
    Compared(Comparison),
    /// Of `quantize` with several sizes or types.
    Ladder(Ladder),
}

impl Outcome {
    /// Whether every check held.
    pub fn passed(&self) -> bool {
        self.files().iter().all(|file| file.passed)
    }

    /// The verdict on each file.
    pub fn files(&self) -> &[FileReport] {
        match self {
            Self::Planned(_) => &[],
            Self::Written(WriteReport { file, .. }) | Self::Verified(file) => std::slice::from_ref(file),
            Self::Compared(comparison) => &comparison.files,
            Self::Ladder(ladder) => &ladder.files,
        }
    }

    /// From the source, if there is one file and that was measured.
    pub fn mean_kld(&self) -> Option<f64> {
        let [file] = self.files() else { return None };
        file.kld.map(|kld| kld.mean).filter(|mean| mean.is_finite())
    }

    /// What the command would have warned of.
    pub fn warnings(&self) -> &[String] {
        match self {
            Self::Planned(plan) => &plan.warnings,
            Self::Written(WriteReport { file, .. }) | Self::Verified(file) => &file.warnings,
            Self::Compared(comparison) => &comparison.warnings,
            Self::Ladder(ladder) => &ladder.warnings,
        }
    }

    /// The seconds of each phase, and a card's counts. A dry run of one file has none.
    pub fn costs(&self) -> Option<&Costs> {
        match self {
            Self::Planned(_) => None,
            Self::Written(WriteReport { file, .. }) | Self::Verified(file) => file.costs.as_ref(),
            Self::Compared(comparison) => Some(&comparison.costs),
            Self::Ladder(ladder) => Some(&ladder.costs),
        }
    }

    /// What the command prints with `--json`.
    pub fn json(&self) -> String {
        json_line(&serde_json::json!(self))
    }
}

/// The verdict on one file. What was not measured is `None`.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct FileReport {
    /// Whether there is no failure.
    pub passed: bool,
    /// The path to open.
    pub file: String,
    /// Of all its shards.
    pub bytes: u64,
    /// The whole file over the number of weights.
    pub bits_per_weight: f64,
    /// `cpu`, or a card.
    pub device: String,
    /// What the file's weights were multiplied with.
    pub activations: String,
    /// The share of the blocks' multiplications, from 0 to 1, that were measured with FP4 activations.
    pub fp4_share: f64,
    /// The tokens that the KLD was measured on.
    pub scored_tokens: usize,
    /// The KL divergence from the source.
    pub kld: Option<Distribution>,
    /// The mean of each window or conversation, or of each eighth of a single one.
    pub kld_by_window: Vec<f64>,
    /// The limit on its mean.
    pub max_kld: Option<f64>,
    /// What plain rounding to the same types costs.
    pub control: Option<ControlScores>,
    /// From 0 to 1.
    pub same_top_token: Option<f64>,
    /// Of the source and of the file.
    pub perplexity: Option<Perplexity>,
    /// Where both have one.
    pub draft_head: Option<DraftHead>,
    /// With `--answers`.
    pub answers: Option<AnswerReport>,
    /// The one that the file names, if it was verified with no reference.
    pub source: Option<NamedSource>,
    /// What a reference pack could not show.
    pub unchecked: Vec<String>,
    /// How much was lost, in a sentence, or that the weights were not compared.
    pub summary: Option<String>,
    /// The one that is furthest from the source's.
    pub worst_tensor: Option<TensorError>,
    /// In a damaged file.
    pub first_divergent_layer: Option<String>,
    /// Why it did not pass.
    pub failures: Vec<Failure>,
    /// What a user should know, even if it passed.
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub(super) checksummed: bool,
    /// The `mmproj` file that was written with it. Its failures are this file's too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mmproj: Option<Box<FileReport>>,
    /// Of the job, if this is its only model.
    #[serde(flatten)]
    pub costs: Option<Costs>,
}

/// How closely a file's draft head follows the source's.
#[derive(Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "as in FileReport")]
pub struct DraftHead {
    pub scored_tokens: usize,
    pub kld: Distribution,
    pub same_top_token: f64,
}

/// One failed check.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// The tensor, key or measure at fault.
    pub subject: String,
    /// What is wrong with it.
    pub problem: String,
}

impl Failure {
    pub(crate) fn all(faults: &[Fault]) -> Vec<Self> {
        faults.iter().cloned().map(|Fault { subject, problem }| Self { subject, problem }).collect()
    }
}

impl FileReport {
    pub(crate) fn new(backend: &impl Backend, judged: &Judged, warnings: Vec<String>) -> Self {
        let verdict = &judged.verdict;
        let scores = verdict.scores;
        Self {
            passed: verdict.passed(),
            file: judged.path.to_string_lossy().into_owned(),
            bytes: verdict.bytes,
            bits_per_weight: verdict.bits_per_weight,
            device: backend.name(),
            activations: backend.activations().to_string(),
            fp4_share: verdict.fp4_share,
            scored_tokens: scores.map_or(0, |scores| scores.tokens),
            kld: scores.map(|scores| scores.kld),
            kld_by_window: verdict.subtotals.iter().map(|part| part.sum / part.count as f64).collect(),
            max_kld: verdict.max_kld,
            control: verdict.control,
            same_top_token: scores.map(|scores| scores.same_top_token),
            perplexity: scores.map(|scores| scores.perplexity),
            draft_head: verdict.draft_scores.map(|scores| DraftHead {
                scored_tokens: scores.tokens,
                kld: scores.kld,
                same_top_token: scores.same_top_token,
            }),
            answers: verdict.answers.clone(),
            source: None,
            unchecked: verdict.unchecked.clone(),
            summary: verdict.summary(),
            worst_tensor: verdict.worst_tensor.clone(),
            first_divergent_layer: verdict.first_divergent_layer.clone(),
            failures: Failure::all(&verdict.faults),
            warnings,
            checksummed: verdict.checksummed,
            mmproj: None,
            costs: None,
        }
    }

    pub(crate) fn with_mmproj(mut self, backend: &impl Backend, mmproj: Option<&Judged>) -> Self {
        if let Some(mmproj) = mmproj {
            self.passed &= mmproj.verdict.passed();
            self.failures.extend(Failure::all(&mmproj.verdict.faults));
            self.mmproj = Some(Box::new(Self::new(backend, mmproj, Vec::new())));
        }
        self
    }
}

/// A file that was written.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct WriteReport {
    /// Its verdict.
    #[serde(flatten)]
    pub file: FileReport,
    /// `None` where no values had to be chosen.
    pub method: Option<Method>,
    /// How many files it is split into.
    pub shards: usize,
    /// What llama.cpp takes to run it.
    pub memory: Footprint,
    /// One for each calibrated stack of experts.
    pub expert_coverage: Vec<Coverage>,
    /// Of the whole job.
    pub seconds: f64,
}

/// Several files, verified together.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether all did.
    pub passed: bool,
    /// In the order given.
    pub files: Vec<FileReport>,
    /// Each file against the next in size.
    pub neighbours: Vec<Neighbours>,
    /// Those of the job and of every file.
    pub warnings: Vec<String>,
    /// Of the whole job.
    #[serde(flatten)]
    pub costs: Costs,
}

/// Several files, quantized together.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Ladder {
    /// Whether all did.
    pub passed: bool,
    /// In the order given. A dry run has none.
    pub files: Vec<FileReport>,
    /// Each file against the next in size.
    pub neighbours: Vec<Neighbours>,
    /// Those of a dry run.
    pub plans: Vec<PlanReport>,
    /// Those of the job and of every file.
    pub warnings: Vec<String>,
    /// Of the whole job.
    pub seconds: f64,
    /// The same, by phase.
    #[serde(flatten)]
    pub costs: Costs,
}
