//! Counts the operations that make a job's tensors. It follows the order of the work itself.

use std::collections::BTreeMap;

use denforge_archs::{Place, ProbeKind};
use denforge_formats::Encoding;
use denforge_kernels::Activations;
use denforge_runtime::{Phase, sweep};

use super::Workload;
use super::operation::Operation;
use super::tally::{FLOAT, Matrix, Pass, Tally, Weights};
use crate::calibration::checkpoint::{BYTES_PER_ROUNDED_BYTE, SMALL_BYTES};
use crate::calibration::effort::Effort;
use crate::calibration::job::{calibrated_tied_head, input_of};
use crate::calibration::text::WINDOW_TOKENS;
use crate::rounding::WIDTH;
use crate::tuning::Tuning;
use crate::{Choice, CollectingNeeds};

// What is not timed by itself, in multiples of `Operation::TOUCHING`. They were fitted to runs on a CPU.
/// For each weight of the source: its checksum, and the search for damage.
const CHECKING: f64 = 1.5;
/// For each entry of a Gram matrix: damping, ordering and mirroring it.
const ARRANGING: f64 = 1.0;
/// The time of reading a file, over that of writing it.
const READING: f64 = 0.3;
/// The changes of one pass of descent on the host, as a share of a dense product's time.
const CHANGES: f64 = 0.2;
/// For each weight that a card rounds: what it is usually stored in, and its code with its share of a step.
const STORED_BYTES: f64 = 2.0;
const ROUNDED_BYTES: f64 = 1.25;
/// On a CPU, about one stage in so many ends with a checkpoint.
const CHECKPOINT_ONE_IN: f64 = 8.0;
/// The heads whose averages are probed.
const AVERAGED_HEADS: f64 = 4.0;

pub fn count(tally: &mut Tally, job: &Workload, effort: Option<Effort>) {
    tally.phase = Phase::Checking;
    tally.add(Operation::TOUCHING, CHECKING * tally.shapes.model.parameters() as f64);
    if let Some(effort) = effort {
        super::sampling::count(tally, job, effort);
        round_tied_heads(tally, job, effort.of_pilot());
        calibrate(tally, job, effort);
        super::training::count(tally, job, effort);
    }
    for choices in &job.files {
        write(tally, job, choices, effort.is_some());
    }
}

/// A file's calibrated matrices of one stage, by their input.
fn groups<'a>(matrices: &[Matrix<'a>], choices: &[Choice]) -> Vec<Vec<Matrix<'a>>> {
    let mut groups: BTreeMap<usize, Vec<Matrix>> = BTreeMap::new();
    for matrix in matrices {
        if let Some(input) = input_of(matrix.spec, &choices[matrix.index]) {
            groups.entry(input).or_default().push(*matrix);
        }
    }
    groups.into_values().collect()
}

fn source_pass(tally: &Tally, effort: Effort) -> Pass<'static> {
    Pass {
        weights: Weights::Source,
        activations: Activations::Rough,
        tokens: effort.tokens as f64,
        in_batch: tally.shapes.batch_tokens,
        in_sequence: WINDOW_TOKENS,
    }
}

fn round_tied_heads(tally: &mut Tally, job: &Workload, pilot: Effort) {
    let model = tally.shapes.model;
    let files = job.files.iter().filter(|choices| calibrated_tied_head(model, choices).is_some());
    for (number, choices) in files.enumerate().filter(|_| job.stages.contains(&0)) {
        tally.within(Phase::Passes, |tally| {
            if number == 0 {
                tally.sweep(source_pass(tally, pilot));
            }
            round_tied_head(tally, choices, pilot);
        });
    }
}

pub fn round_tied_head(tally: &mut Tally, choices: &[Choice], pilot: Effort) {
    let shapes = tally.shapes;
    let Some(index) = calibrated_tied_head(shapes.model, choices) else { return };
    let group = &shapes.tensors[index..=index];
    tally.add(Operation::Sums, pilot.tokens as f64 * group[0].columns.powi(2) / 2.0);
    solve(tally, group, choices, pilot);
}

pub fn calibrate(tally: &mut Tally, job: &Workload, effort: Effort) {
    let shapes = tally.shapes;
    let source = source_pass(tally, effort);
    let streams = 1 + usize::from(effort.corrects) * job.files.len();
    let stream_bytes = FLOAT * source.tokens * shapes.stream_width();
    let room = shapes.free_on_card.map_or(job.held_row_bytes, |free| free / 3 * 2) as f64;
    let rows = Rows { stream_bytes, spare: room - streams as f64 * stream_bytes };

    for (stage, matrices) in shapes.stages.iter().enumerate().take(job.stages.end().saturating_add(1)) {
        // Before a part's first stage, the source runs alone.
        let files = if job.stages.contains(&stage) { &job.files[..] } else { &[] };
        let mut taps = Vec::new();
        for choices in files {
            taps = groups(matrices, choices);
            for group in &taps {
                sum(tally, group, effort, rows);
                solve(tally, group, choices, effort);
            }
            if effort.corrects {
                run_stage(tally, stage, &taps, Pass { weights: Weights::File(choices), ..source }, rows);
            }
        }
        run_stage(tally, stage, &taps, source, rows);
        let rounded = files
            .iter()
            .flat_map(|choices| matrices.iter().map(|matrix| Weights::File(choices).bytes(matrix)));
        save(tally, streams as f64 * stream_bytes, rounded.sum());
        for matrix in taps.iter().flatten().filter(|matrix| matrix.spec.probes == Some(ProbeKind::Averages)) {
            probe(tally, stage, matrix, source);
        }
    }
}

/// The rows that calibration keeps.
#[derive(Clone, Copy)]
struct Rows {
    stream_bytes: f64,
    /// The device's room beside the streams, which is negative if they do not fit.
    spare: f64,
}

impl Rows {
    /// Puts away so many bytes beside the streams, and reads them so many times.
    fn keep(self, tally: &mut Tally, bytes: f64, reads: f64) {
        Self::spill(tally, (bytes - self.spare).clamp(0.0, bytes), reads);
    }

    fn spill(tally: &mut Tally, bytes: f64, reads: f64) {
        if tally.is_on_card() {
            tally.add(Operation::Download, bytes);
            tally.add(Operation::Upload, reads * bytes);
        } else {
            tally.add(Operation::Copying, (1.0 + reads * READING) * bytes);
        }
    }
}

/// Takes one model up to each input in turn, and then through the last layer.
fn run_stage(tally: &mut Tally, stage: usize, taps: &[Vec<Matrix>], pass: Pass, rows: Rows) {
    tally.phase = Phase::Passes;
    for group in taps {
        tally.run_up_to(stage, group.first(), pass);
    }
    let is_head = stage == tally.shapes.head();
    if !is_head || !taps.is_empty() {
        tally.load(stage, pass.weights, 1.0);
    }
    if is_head {
        return;
    }
    match taps.last().map(|group| &group[0]).filter(|last| last.spec.place == Place::WritesStream) {
        Some(last) => {
            tally.multiply(last, pass);
            if matches!(pass.weights, Weights::File(_)) && last.spec.matrices() == 1 && !tally.is_on_card() {
                rows.keep(tally, FLOAT * pass.tokens * last.columns, 1.0);
            }
        }
        None if taps.is_empty() || matches!(pass.weights, Weights::File(_)) => tally.run(stage, pass),
        None => taps[taps.len() - 1].iter().for_each(|matrix| tally.multiply(matrix, pass)),
    }
    Rows::spill(tally, (-rows.spare / 2.0).clamp(0.0, rows.stream_bytes), taps.len().max(1) as f64);
}

/// One stage's share of the checkpoints, which have so many `bytes` each.
fn save(tally: &mut Tally, bytes: f64, rounded_bytes: f64) {
    let is_small = bytes <= SMALL_BYTES as f64;
    if tally.is_on_card() {
        let earned = BYTES_PER_ROUNDED_BYTE as f64 * rounded_bytes;
        tally.add(Operation::Download, if is_small { bytes } else { bytes.min(earned) });
    } else {
        tally.add(Operation::Copying, if is_small { bytes } else { bytes / CHECKPOINT_ONE_IN });
    }
}

/// The source runs again on a few tokens, whose inputs some heads average.
fn probe(tally: &mut Tally, stage: usize, values: &Matrix, source: Pass) {
    let tokens = source.tokens.min((Tuning::PROBED_BATCHES * sweep::CHUNK_TOKENS) as f64);
    tally.run(stage, Pass { tokens, ..source });
    let averaged = AVERAGED_HEADS * tokens * values.columns;
    tally.add(Operation::Attention(source.activations), averaged * WINDOW_TOKENS as f64);
    tally.add(Operation::Sums, averaged * values.columns / 2.0);
}

fn sum(tally: &mut Tally, group: &[Matrix], effort: Effort, kept: Rows) {
    let first = &group[0];
    let matrices = first.spec.matrices() as f64;
    // Experts are summed as they are solved.
    tally.phase = if matrices > 1.0 { Phase::Solving } else { Phase::Sums };
    let rows = effort.tokens as f64 * first.share * matrices;
    let inputs = first.columns;
    tally.add(Operation::Sums, rows * inputs * inputs / 2.0);
    tally.add(Operation::Rowwise, rows * inputs);
    if matrices > 1.0 {
        // An expert's gate and up read the token's own row.
        let own_rows = if first.spec.place.is_last() { rows } else { effort.tokens as f64 };
        let sides = if effort.corrects_in(first.spec) { 2.0 } else { 1.0 };
        kept.keep(tally, sides * FLOAT * own_rows * inputs, rows / own_rows);
    }
    if !effort.corrects_in(first.spec) {
        return;
    }
    tally.add(Operation::Rowwise, 3.0 * rows * inputs);
    if first.spec.place == Place::WritesStream {
        let outputs = first.rows() / matrices;
        tally.add(Operation::Sums, rows * inputs * outputs);
        if matrices == 1.0 {
            tally.add(Operation::Product(Encoding::Bf16, Activations::Rough), rows * inputs * outputs);
        }
    } else {
        tally.add(Operation::Sums, rows * inputs * inputs);
        tally.phase = Phase::Solving;
        let weights: f64 = group.iter().map(|matrix| matrix.weights).sum();
        tally.add(Operation::Product(Encoding::Bf16, Activations::F32), inputs * weights);
    }
}

fn solve(tally: &mut Tally, group: &[Matrix], choices: &[Choice], effort: Effort) {
    tally.phase = Phase::Solving;
    let first = &group[0];
    let corrects = effort.corrects_in(first.spec);
    let passes = effort.passes_for(first.spec);
    let inputs = first.columns;
    let entries = first.spec.matrices() as f64 * inputs * inputs;
    let factors = if corrects { 2.0 } else { 1.0 };
    let product = match tally.is_on_card() {
        true => Operation::Product(Encoding::F32, Activations::F32),
        false => Operation::HostProduct,
    };
    tally.add(product, factors * entries * inputs / 6.0);
    if !tally.is_on_card() {
        tally.add(Operation::TOUCHING, factors * entries * ARRANGING);
    }

    // Each thread takes a panel at a time, so some are idle at the end.
    let panels = group.iter().map(Matrix::rows).sum::<f64>() / WIDTH as f64;
    let threads = if tally.is_on_card() { 1.0 } else { rayon::current_num_threads() as f64 };
    let idling = (panels / threads).ceil() * threads / panels;
    // The first sweep reads half of a row's factor, and the correction two halves. Descent starts from the
    // slopes, after which the host multiplies only the weights that change.
    let descent = match passes {
        0 => 0.0,
        _ if tally.is_on_card() => 0.5 + passes as f64,
        _ => 0.5 + CHANGES * passes as f64,
    };
    let squares = 0.5 + descent + (factors - 1.0);
    for matrix in group {
        let encoding = choices[matrix.index].target.encoding;
        tally.add(Operation::Solving { encoding, passes, corrects }, idling * matrix.weights);
        tally.add(product, idling * squares * inputs * matrix.weights);
        tally.add(Operation::Upload, STORED_BYTES * matrix.weights);
        tally.add(Operation::Download, ROUNDED_BYTES * matrix.weights);
    }
}

fn write(tally: &mut Tally, job: &Workload, choices: &[Choice], calibrates: bool) {
    for matrix in tally.shapes.tensors.iter().filter(|matrix| job.stages.contains(&matrix.spec.stage)) {
        let choice = &choices[matrix.index];
        let is_calibrated =
            calibrates && CollectingNeeds::of(tally.shapes.model, matrix.spec, choice).is_some();
        // Calibration puts out its own tensors as it goes.
        tally.phase = if is_calibrated { Phase::Passes } else { Phase::Writing };
        if !is_calibrated && !choice.is_copy() {
            let searching = Operation::Encoding(choice.target.encoding);
            tally.add(if choice.is_searched() { searching } else { Operation::TOUCHING }, matrix.weights);
        }
        tally.add(Operation::Copying, Weights::File(choices).bytes(matrix));
    }
}
