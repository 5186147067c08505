//! The disk that calibration takes beside the output: streams, one layer's inputs, and rounded weights.

use denforge_quantize::{CollectingNeeds, KEPT_STREAMS, SamplingNeeds};
use denforge_runtime::Model;

use super::stages::{FLOAT, stages};
use super::{PlannedFile, Work};

pub fn bytes(model: &Model, work: &Work) -> u64 {
    if work.calibration_tokens == 0 {
        return 0;
    }
    let per_token = |file: &PlannedFile| {
        let chosen = model.specs.iter().zip(file.choices);
        let needs = chosen.filter_map(|(spec, choice)| CollectingNeeds::of(model, spec, choice));
        let inputs = needs.map(|needs| needs.disk_for_each_token).max().unwrap_or(0);
        KEPT_STREAMS * FLOAT * model.arch.dimensions().stream_width + inputs
    };
    let rows = work.calibration_tokens * work.files.iter().map(per_token).sum::<usize>();
    let stage = stages(model, work).iter().map(|stage| stage.targets.all).max().unwrap_or(0);
    let sampling = SamplingNeeds::of(model, work.calibration_tokens).weights();
    sampling.max(rows + stage) as u64
}
