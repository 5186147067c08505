//! Estimates a job's peak memory from shapes alone. Mapped weights count while they are in use.

use denforge_archs::{Role, TensorSpec};
use denforge_formats::TensorInfo;
use denforge_quantize::{CalibrationText, Choice};
use denforge_runtime::{Model, sweep};

/// The program, two tokenizers, and buffers that wait to be reused.
const FIXED_BYTES: usize = 300 << 20;

struct Sizes<'a> {
    spec: &'a TensorSpec,
    choice: &'a Choice,
    source: usize,
    target: usize,
}

/// `gated` and `calibrated` are the tokens that each takes, or zero.
pub fn estimate(model: &Model, choices: &[Choice], gated: usize, calibrated: usize) -> u64 {
    let sizes = model.specs.iter().zip(choices).map(|(spec, choice)| {
        let Choice { target, source, .. } = choice;
        let bytes = |encoding| TensorInfo { encoding, ..target.clone() }.byte_len().unwrap_or(0);
        Sizes { spec, choice, source: bytes(*source), target: bytes(target.encoding) }
    });
    let sizes: Vec<Sizes> = sizes.collect();
    // Writing and comparing hold one matrix from each side.
    let mut peak =
        sizes.iter().map(|size| (size.source + size.target) / size.spec.parts()).max().unwrap_or(0);

    if calibrated > 0 && CalibrationText::is_sampled(model) {
        peak = peak.max(CalibrationText::sampling_bytes(model));
    }

    let stream = |tokens: usize| 2 * 4 * tokens * model.arch.dimensions().stream_width;
    for stage in sizes
        .chunk_by(|a, b| a.spec.stage == b.spec.stage)
        .filter(|stage| stage[0].spec.stage != TensorSpec::DRAFT)
    {
        let source: usize = stage.iter().map(|size| size.source).sum();
        let target: usize = stage.iter().map(|size| size.target).sum();
        let activations =
            4 * 4 * sweep::CHUNK_TOKENS * stage.iter().map(|size| size.spec.widest_row()).max().unwrap_or(0);
        if gated > 0 {
            // Only the two heads are loaded together.
            let is_head = stage.iter().any(|size| matches!(size.spec.role, Role::Head | Role::Embedding));
            let weights = if is_head { source + target } else { source.max(target) };
            peak = peak.max(weights + activations + stream(gated.min(sweep::windows_per_sweep(model, 1))));
        }
        if calibrated > 0 {
            let statistics = stage.iter().filter(|size| size.choice.is_searched()).map(|size| {
                let (inputs, routed) = (size.choice.target.columns(), size.spec.parts() > 1);
                4 * inputs
                    * (4 * inputs + calibrated * if routed { 2 * TensorSpec::SLOTS_PER_TOKEN } else { 1 })
            });
            peak =
                peak.max(source + target + activations + stream(calibrated) + statistics.max().unwrap_or(0));
        }
    }
    (FIXED_BYTES + peak) as u64
}
