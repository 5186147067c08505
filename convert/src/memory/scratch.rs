//! The disk that a job takes beside the output: gradients, streams, one layer's inputs, and rounded weights.

use denforge_quantize::{CollectingNeeds, STREAM_COPIES, SamplingNeeds, SensitivityNeeds, TrainingNeeds};
use denforge_runtime::Model;

use super::stages::{FLOAT, stages};
use super::{PlannedFile, Work};

/// Of the source and of each file.
fn stream_bytes(model: &Model, work: &Work) -> usize {
    (1 + work.files.len()) * work.calibration_tokens * FLOAT * model.arch.dimensions().stream_width
}

/// The streams, and the most that is kept of one layer's inputs.
pub fn row_bytes(model: &Model, work: &Work) -> usize {
    let per_token = |file: &PlannedFile| {
        let chosen = model.specs.iter().zip(file.choices);
        let needs = chosen.filter_map(|(spec, choice)| CollectingNeeds::of(model, spec, choice));
        needs.map(|needs| needs.kept_for_each_token).max().unwrap_or(0)
    };
    stream_bytes(model, work) + work.calibration_tokens * work.files.iter().map(per_token).sum::<usize>()
}

pub fn bytes(model: &Model, work: &Work) -> u64 {
    let measuring: usize =
        work.measured.iter().map(|&change| SensitivityNeeds::of(model, change).disk_bytes).sum();
    if work.calibration_tokens == 0 {
        return measuring as u64;
    }
    let rows = row_bytes(model, work) + (STREAM_COPIES - 1) * stream_bytes(model, work);
    let stage = stages(model, work).iter().map(|stage| stage.targets.all).max().unwrap_or(0);
    let sampling = SamplingNeeds::of(model, work.calibration_tokens).weights();
    let lessons = work.trained_tokens * FLOAT * model.arch.dimensions().stream_width;
    let training =
        if work.trained_tokens > 0 { lessons + 2 * TrainingNeeds::of(model).throughout } else { 0 };
    sampling.max(rows.max(measuring) + stage).max(training) as u64 + work.trained_bytes
}
