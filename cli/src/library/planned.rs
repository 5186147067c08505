//! What a job will write. It serializes to the JSON of a dry run.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use denforge_convert::{CalibrationPlan, Conversion, Estimate, Footprint, Method, Part, Plan};
use denforge_formats::TensorInfo;
use serde::Serialize;

use crate::text::size;

/// An `mmproj` file that is to be written.
#[derive(Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "as in PlanReport")]
pub struct PlannedMmproj {
    pub file: String,
    pub bytes: u64,
}

/// What a job will write.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct PlanReport {
    /// Whether the job ends here.
    pub dry_run: bool,
    /// The exact size.
    pub bytes: u64,
    /// An estimate, for the CPU.
    pub peak_memory_bytes: u64,
    /// What llama.cpp takes to run the model.
    pub memory: Footprint,
    /// A bound on the disk that calibration takes beside the job's files.
    pub scratch_bytes: u64,
    /// The whole file over the number of weights.
    pub bits_per_weight: f64,
    /// `None` where no values have to be chosen.
    pub method: Option<Method>,
    /// `None` unless it calibrates on text.
    pub calibration: Option<CalibrationPlan>,
    /// On so many more tokens its block scales are trained. Zero if they are not.
    pub trained_tokens: usize,
    /// Of the whole job, with any other files.
    pub estimate: Estimate,
    /// How many files it is split into.
    pub shards: usize,
    /// What the output holds.
    pub tensors: Vec<PlannedTensor>,
    /// The source's tensors that it does not.
    pub dropped: Vec<Dropped>,
    /// Hints on the types.
    pub notes: Vec<String>,
    /// Those so far.
    pub warnings: Vec<String>,
    /// Of the job so far.
    pub seconds: f64,
    /// The path that it will have.
    pub file: String,
    /// The file type that a mix is shown as.
    pub label: Option<String>,
    /// The share of the blocks' multiplications that get FP4 activations.
    pub fp4_share: f64,
    /// The file for images and sound that will go beside it.
    pub mmproj: Option<PlannedMmproj>,
    #[serde(skip)]
    pub(super) part: Option<Part>,
}

/// One tensor of a plan.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedTensor {
    /// In GGUF.
    pub name: String,
    /// llama.cpp's name for it.
    #[serde(rename = "type")]
    pub type_name: &'static str,
    /// Outermost first, as in PyTorch.
    pub shape: Vec<usize>,
    /// Whether it has a tensor scale.
    pub scaled: bool,
    #[serde(skip)]
    pub(super) source_type: &'static str,
    /// The type that was asked for, where the rows do not fit it.
    #[serde(skip)]
    pub(super) instead_of: Option<&'static str>,
}

/// A tensor that is left out.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Dropped {
    /// In the source.
    pub name: String,
    /// Why.
    pub rule: &'static str,
}

impl PlannedTensor {
    pub(crate) fn new(info: &TensorInfo) -> Self {
        let TensorInfo { name, encoding, shape, scaled } = info.clone();
        Self {
            name,
            type_name: encoding.name(),
            shape,
            scaled,
            source_type: encoding.name(),
            instead_of: None,
        }
    }
}

impl PlanReport {
    pub(super) fn new(
        job: &Conversion,
        output: &Path,
        plan: &Plan,
        started: Instant,
        warnings: Vec<String>,
    ) -> Self {
        let choices: BTreeMap<_, _> =
            plan.choices.iter().map(|choice| (&choice.target.name, choice)).collect();
        let tensor = |info: &TensorInfo| {
            let mut tensor = PlannedTensor::new(info);
            if let Some(choice) = choices.get(&info.name) {
                tensor.source_type = choice.source.name();
                tensor.instead_of = choice.instead_of.map(|wanted| wanted.name());
            }
            tensor
        };
        Self {
            dry_run: job.dry_run,
            bytes: plan.bytes,
            peak_memory_bytes: plan.peak_memory,
            memory: plan.footprint.clone(),
            scratch_bytes: plan.scratch_bytes,
            bits_per_weight: plan.bits_per_weight(),
            method: plan.method,
            calibration: plan.calibration,
            trained_tokens: plan.trained_tokens,
            estimate: plan.estimate.clone(),
            shards: plan.shards,
            tensors: plan.tensors.iter().map(tensor).collect(),
            dropped: plan.dropped.iter().cloned().map(|(name, rule)| Dropped { name, rule }).collect(),
            notes: plan.notes(size),
            warnings,
            seconds: started.elapsed().as_secs_f64(),
            file: output.to_string_lossy().into_owned(),
            label: plan.label.map(|label| label.to_string()),
            mmproj: plan.mmproj.as_ref().map(|(path, bytes)| PlannedMmproj {
                file: path.to_string_lossy().into_owned(),
                bytes: *bytes,
            }),
            fp4_share: plan.fp4_share,
            part: job.part,
        }
    }
}
