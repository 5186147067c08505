//! Counts the operations that judge a model: the measurements before it is rounded, and the gate after.

use denforge_kernels::Activations;
use denforge_runtime::gate::CONTROL_ONE_IN;
use denforge_runtime::{Phase, sweep};

use super::operation::Operation;
use super::tally::{Pass, Tally, Weights};
use super::{GateTokens, Workload};
use crate::fp4_inputs::surveyed_windows;
use crate::sensitivity::{bands, probe_type};
use crate::texts::WINDOW_TOKENS;
use crate::{Choice, SensitivityNeeds};

// What is not timed by itself, in multiples of `Operation::TOUCHING`. They were fitted to runs on a CPU.
/// For each weight: looking for damage in the file.
const OPENING: f64 = 0.5;
/// For each weight: comparing it with the source's.
const COMPARING: f64 = 1.5;
/// For each weight: rounding it for the control.
const CONTROL: f64 = 1.5;

pub fn count_measurements(tally: &mut Tally, job: &Workload) {
    tally.phase = Phase::Measuring;
    for _ in 0..job.measurements {
        measure_sensitivity(tally);
    }
    if job.surveys {
        let tokens = surveyed_windows(tally.shapes.model) * WINDOW_TOKENS;
        // Once to listen to the inputs, and once to go on.
        tally.sweep(measuring_pass(Weights::Source, 2 * tokens));
    }
}

fn measuring_pass(weights: Weights, tokens: usize) -> Pass {
    Pass {
        weights,
        activations: Activations::Int16,
        tokens: tokens as f64,
        in_batch: sweep::CHUNK_TOKENS,
        in_sequence: WINDOW_TOKENS,
    }
}

fn measure_sensitivity(tally: &mut Tally) {
    let shapes = tally.shapes;
    let tokens = SensitivityNeeds::of(shapes.model).tokens;
    let mut begun = Vec::new();
    for (stage, band) in bands(shapes.model).into_iter().enumerate() {
        if !begun.contains(&band) {
            begun.push(band);
        }
        let matrices = Vec::from_iter(shapes.stages[stage].iter().filter(|matrix| matrix.input().is_some()));
        let Some(first) = matrices.first() else { continue };
        for matrix in &matrices {
            tally.add(Operation::Encoding(probe_type(matrix.spec)), matrix.weights);
        }
        // The rounded model, each band's trial, and then each matrix by itself.
        let weights = Weights::All(probe_type(first.spec));
        tally.load(stage, weights, (2 + matrices.len()) as f64);
        tally.run(stage, measuring_pass(weights, (1 + begun.len() + matrices.len()) * tokens));
    }
    score(tally, measuring_pass(Weights::Source, (2 + begun.len()) * tokens), true);
}

/// Takes half of the tokens through the head.
fn score(tally: &mut Tally, pass: Pass, is_compared: bool) {
    let shapes = tally.shapes;
    let in_batch = sweep::rows_per_head_call(shapes.model);
    let scored = Pass { tokens: pass.tokens / 2.0, in_batch, ..pass };
    tally.load(shapes.head(), pass.weights, 1.0);
    tally.run(shapes.head(), scored);
    if is_compared {
        tally.add(Operation::Divergence, scored.tokens * shapes.vocabulary());
        tally.add(Operation::Wait, scored.batches());
    }
}

pub fn count_gate(tally: &mut Tally, job: &Workload) {
    let written = tally.shapes.tensors.iter().filter(|matrix| job.stages.contains(&matrix.spec.stage));
    let weights = job.files.len() as f64 * written.map(|matrix| matrix.weights).sum::<f64>();
    tally.phase = Phase::Comparing;
    tally.add(Operation::TOUCHING, OPENING * weights);
    let Some(GateTokens { in_window, in_all }) = job.gate else { return };
    tally.add(Operation::TOUCHING, COMPARING * weights);

    tally.phase = Phase::Scoring;
    tally.add(Operation::TOUCHING, CONTROL * weights);
    let reference = Pass {
        weights: Weights::Source,
        activations: Activations::F32,
        tokens: in_all as f64,
        in_batch: sweep::CHUNK_TOKENS.max(in_window),
        in_sequence: in_window,
    };
    tally.sweep(reference);
    score(tally, reference, false);
    let controlled = ((in_all / in_window + 1) / CONTROL_ONE_IN).max(1) * in_window;
    for &choices in &job.files {
        let is_coarse = choices.iter().any(Choice::is_searched);
        let activations = if is_coarse { Activations::Int16 } else { Activations::F32 };
        let file = Pass { weights: Weights::File(choices), activations, ..reference };
        let control = Pass { tokens: controlled as f64, ..file };
        for pass in [file, control] {
            tally.sweep(pass);
            score(tally, pass, true);
        }
    }
}
