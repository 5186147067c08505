//! The disk that calibration takes beside the output: streams, one layer's inputs, and rounded weights.

use denforge_archs::{Role, TensorSpec};
use denforge_quantize::{Choice, SamplingNeeds};
use denforge_runtime::Model;

use super::stages::{FLOAT, slots, stages};
use super::{PlannedFile, Work};

/// The values that are kept of one token's inputs to a tensor. A stack keeps the source's beside its own.
fn kept_inputs(model: &Model, spec: &TensorSpec, choice: &Choice) -> usize {
    let rows = match spec.role {
        _ if !choice.is_searched() => 0,
        // An expert's gate and up read the token's own row.
        Role::Experts { .. } if !spec.name.contains(".ffn_down") => 2,
        Role::Experts { .. } | Role::Grouped { .. } => 2 * slots(model, spec),
        _ => 1,
    };
    rows * choice.target.columns()
}

pub fn bytes(model: &Model, work: &Work) -> u64 {
    if work.calibration_tokens == 0 {
        return 0;
    }
    let per_token = |file: &PlannedFile| {
        let inputs =
            model.specs.iter().zip(file.choices).map(|(spec, choice)| kept_inputs(model, spec, choice));
        5 * model.arch.dimensions().stream_width + inputs.max().unwrap_or(0)
    };
    let rows = FLOAT * work.calibration_tokens * work.files.iter().map(per_token).sum::<usize>();
    let stage = stages(model, work).iter().map(|stage| stage.targets.all).max().unwrap_or(0);
    let sampling = SamplingNeeds::of(model, work.calibration_tokens).weights();
    sampling.max(rows + stage) as u64
}
