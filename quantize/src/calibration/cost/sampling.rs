//! Counts the operations with which a model writes text.

use denforge_formats::Encoding;
use denforge_kernels::Activations;
use denforge_runtime::Phase;
use denforge_runtime::decoder::Seat;

use super::operation::Operation;
use super::tally::{FLOAT, Pass, Tally, Weights};
use super::{Workload, tokens_in};
use crate::calibration::effort::Effort;
use crate::calibration::writer::{RUN_TOKENS, SamplingNeeds};
use crate::texts::embedded_text;

pub fn count(tally: &mut Tally, job: &Workload, effort: Effort) {
    tally.phase = Phase::Sampling;
    let given = job.given_tokens.min(effort.tokens / 2);
    let embedded = effort.embedded_of(effort.tokens - given).min(tokens_in(embedded_text().content.len()));
    write_text(tally, effort.tokens - given - embedded);
}

pub fn write_text(tally: &mut Tally, written: usize) {
    let shapes = tally.shapes;
    if written == 0 {
        return;
    }
    let needs = SamplingNeeds::of(shapes.model, written);
    let runs = written.div_ceil(RUN_TOKENS);
    let on_card = shapes.free_on_card.map(|free| needs.on_card(free));
    let groups = runs.div_ceil(on_card.as_ref().map_or(needs.runs[1], |seating| seating.runs));
    let pass = Pass {
        weights: Weights::All(Encoding::NVFP4),
        activations: Activations::Rough,
        tokens: (runs * RUN_TOKENS) as f64,
        in_batch: runs.div_ceil(groups),
        in_sequence: RUN_TOKENS,
    };
    for (stage, matrices) in shapes.stages[..shapes.head()].iter().enumerate() {
        tally.add(Operation::Encoding(Encoding::NVFP4), matrices.iter().map(|matrix| matrix.weights).sum());
        tally.add(Operation::Copying, needs.stages[stage] as f64);
        if on_card.as_ref().is_some_and(|seating| seating.seats[stage] == Seat::OnHost) {
            tally.add(Operation::Download, FLOAT * pass.tokens * shapes.stream_width());
            tally.add(Operation::Upload, FLOAT * pass.tokens * shapes.stream_width());
            tally.add(Operation::Wait, pass.batches());
            tally.is_on_host = true;
        }
        tally.load(stage, pass.weights, 1.0);
        tally.run(stage, pass);
        tally.is_on_host = false;
    }
    tally.load(shapes.head(), Weights::Source, 1.0);
    tally.run(shapes.head(), Pass { weights: Weights::Source, ..pass });
    // Each step reads every state.
    tally.add(Operation::Rowwise, pass.tokens * shapes.model.arch.state_floats(RUN_TOKENS / 2) as f64);
    tally.add(Operation::Drawing, pass.tokens * shapes.vocabulary());
    tally.add(Operation::Wait, pass.batches());
}
