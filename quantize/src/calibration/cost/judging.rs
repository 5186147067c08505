//! Counts the operations that judge a model: the measurements before it is rounded, and the gate after.

use std::collections::BTreeSet;

use denforge_formats::Result;
use denforge_kernels::Activations;
use denforge_runtime::gate::CONTROL_ONE_IN;
use denforge_runtime::{Phase, sweep};

use super::calibrating::{calibrate, round_tied_head};
use super::operation::Operation;
use super::tally::{Pass, Tally, Weights};
use super::training::{Gradients, backward};
use super::{GateTokens, Workload};
use crate::fp4_inputs::surveyed_windows;
use crate::mix::is_mixed;
use crate::sensitivity::{
    Change, PROBED_LATTICE, Windows, bands, has_huge_inputs, probe_choices, probe_type,
};
use crate::{Choice, Effort, SensitivityNeeds, texts};

// What is not timed by itself, in multiples of `Operation::TOUCHING`. They were fitted to runs on a CPU.
/// For each weight: looking for damage in the file.
const OPENING: f64 = 0.5;
/// For each weight: comparing it with the source's.
const COMPARING: f64 = 1.5;
/// For each weight: rounding it for the control.
const CONTROL: f64 = 1.5;

pub fn count_measurements(tally: &mut Tally, job: &Workload, effort: Option<Effort>) -> Result<()> {
    tally.phase = Phase::Measuring;
    let model = tally.shapes.model;
    if job.mixes {
        let usual = probe_choices(model, |spec| is_mixed(spec).then(|| probe_type(spec)))?;
        // The few matrices with huge weights are left out.
        let is_doubtful = |spec: &_| is_mixed(spec) && has_huge_inputs(model, spec);
        let lattices = probe_choices(model, |spec| is_doubtful(spec).then_some(PROBED_LATTICE))?;
        let choices = [&usual[..], &lattices[..]];
        match effort {
            Some(effort) => {
                tally.within(Phase::Measuring, |tally| pilot(tally, job, choices, effort.of_pilot()))
            }
            None => round_plainly(tally),
        }
        measure_sensitivity(tally, Change::Restored);
    }
    if job.narrows_fp4 {
        measure_sensitivity(tally, Change::Fp4Inputs);
    }
    if job.surveys {
        let in_sequence = texts::WINDOW_TOKENS;
        // Once to listen to the inputs, and once to go on.
        let tokens = 2 * surveyed_windows(model) * in_sequence;
        tally.sweep(measuring_pass(Weights::Source, tokens, in_sequence));
    }
    Ok(())
}

fn pilot(tally: &mut Tally, job: &Workload, choices: [&[Choice]; 2], effort: Effort) {
    let alone = Workload { files: choices.to_vec(), stages: 0..=usize::MAX, ..*job };
    calibrate(tally, &alone, effort);
    choices.iter().for_each(|choices| round_tied_head(tally, choices, effort));
}

fn round_plainly(tally: &mut Tally) {
    for matrix in tally.shapes.tensors.iter().filter(|matrix| matrix.input().is_some()) {
        tally.add(Operation::Encoding(probe_type(matrix.spec)), matrix.weights);
    }
}

fn measuring_pass(weights: Weights, tokens: usize, in_sequence: usize) -> Pass {
    Pass {
        weights,
        activations: Activations::Int16,
        tokens: tokens as f64,
        in_batch: sweep::CHUNK_TOKENS,
        in_sequence,
    }
}

fn measure_sensitivity(tally: &mut Tally, change: Change) {
    let shapes = tally.shapes;
    let tokens = SensitivityNeeds::of(shapes.model, change).tokens;
    let windows = Windows::of(shapes.model, change);
    let has_gradients = change.has_gradients(shapes.model);
    if has_gradients {
        take_gradients(tally, measuring_pass(Weights::Source, tokens, windows.tokens));
    }
    let mut begun = Vec::new();
    for (stage, band) in bands(shapes.model).into_iter().enumerate() {
        if !has_gradients && !begun.contains(&band) {
            begun.push(band);
        }
        let matrices = Vec::from_iter(shapes.stages[stage].iter().filter(|matrix| matrix.input().is_some()));
        let Some(first) = matrices.first() else { continue };
        let disturbed = matrices.iter().filter(|matrix| change.has_input_noise(matrix.spec));
        let disturbed = BTreeSet::from_iter(disturbed.map(|matrix| matrix.input()));
        let doubtful = matrices.iter().filter(|matrix| has_huge_inputs(shapes.model, matrix.spec));
        let doubtful = if change == Change::Restored { doubtful.count() } else { 0 };
        // The rounded model, each band's trial, each input's noise, and then each matrix by itself.
        let runs = 1 + begun.len() + disturbed.len() + matrices.len() + doubtful;
        let weights = Weights::All(probe_type(first.spec));
        tally.load(stage, weights, (2 + matrices.len()) as f64);
        tally.run(stage, measuring_pass(weights, runs * tokens, windows.tokens));
    }
    // `score` takes half of the tokens that it is given.
    let scored = 2.0 * windows.scored_share() * ((4 + begun.len()) * tokens) as f64;
    score(tally, measuring_pass(Weights::Source, scored as usize, windows.tokens), true);
}

fn take_gradients(tally: &mut Tally, pass: Pass) {
    let pass = Pass { activations: Activations::Rough, ..pass };
    tally.sweep(pass);
    for stage in 0..=tally.shapes.head() {
        tally.load(stage, pass.weights, 1.0);
        tally.run(stage, pass);
        backward(tally, stage, pass, Gradients::OfInputs);
    }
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
