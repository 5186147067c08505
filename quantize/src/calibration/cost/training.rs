//! Counts the operations that train the block scales.

use denforge_kernels::Activations;
use denforge_runtime::{Phase, sweep};

use super::Workload;
use super::operation::Operation;
use super::sampling::write_text;
use super::tally::{FLOAT, Pass, Tally, Weights};
use crate::calibration::effort::Effort;
use crate::calibration::text::WINDOW_TOKENS;

// What is not timed by itself. These are rough, since the products take most of the time.
/// For each weight at each step, in multiples of `Operation::Rowwise`: rescaling and decoding it, and its gradient.
const FOR_EACH_WEIGHT: f64 = 3.0;
/// For each output of a matrix, likewise: the adjoints around its product.
const FOR_EACH_OUTPUT: f64 = 6.0;

pub fn count(tally: &mut Tally, job: &Workload, effort: Effort) {
    let shapes = tally.shapes;
    let is_whole = job.stages.contains(&0) && job.stages.contains(&shapes.head());
    let is_trained = |choices: &&&[_]| is_whole && effort.for_file(shapes.model, choices).trained_tokens > 0;
    let files = Vec::from_iter(job.files.iter().filter(is_trained));
    if files.is_empty() {
        return;
    }
    let written = effort.trained_tokens - effort.embedded_of(effort.trained_tokens);
    tally.within(Phase::Training, |tally| write_text(tally, written));
    let teacher = Pass {
        weights: Weights::Source,
        activations: Activations::Rough,
        tokens: effort.trained_tokens as f64,
        in_batch: WINDOW_TOKENS,
        in_sequence: WINDOW_TOKENS,
    };
    tally.sweep(teacher);
    for choices in files {
        let student = Pass { weights: Weights::File(choices), ..teacher };
        for stage in 0..shapes.head() {
            // Once on the way forward, and once more on the tape.
            tally.load(stage, student.weights, 2.0 * student.batches());
            tally.run(stage, Pass { tokens: 2.0 * student.tokens, ..student });
            backward(tally, stage, student, Gradients::OfWeightsToo);
        }
        let in_batch = sweep::rows_per_head_call(shapes.model).min(WINDOW_TOKENS);
        for pass in [teacher, student] {
            tally.load(shapes.head(), pass.weights, pass.batches());
            tally.run(shapes.head(), Pass { in_batch, ..pass });
        }
        backward(tally, shapes.head(), Pass { in_batch, ..student }, Gradients::OfWeightsToo);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Gradients {
    OfInputs,
    OfWeightsToo,
}

pub fn backward(tally: &mut Tally, stage: usize, pass: Pass, gradients: Gradients) {
    let products = if gradients == Gradients::OfInputs { 1.0 } else { 2.0 };
    for matrix in &tally.shapes.stages[stage] {
        let tokens = pass.tokens * matrix.share;
        tally.add(Operation::Sums, products * tokens * matrix.weights);
        tally.add(Operation::Rowwise, FOR_EACH_WEIGHT * pass.batches() * matrix.weights);
        tally.add(Operation::Wait, pass.batches() * matrix.spec.matrices() as f64);
        let outputs = tokens * matrix.rows();
        tally.add(Operation::Download, 2.0 * FLOAT * outputs);
        tally.add(Operation::Upload, FLOAT * outputs);
        tally.is_on_host = true;
        tally.add(Operation::Rowwise, FOR_EACH_OUTPUT * outputs);
        tally.is_on_host = false;
    }
}
