//! The memory that training takes, by the model's shapes.

use denforge_archs::{Memory, TensorSpec};
use denforge_formats::Encoding;
use denforge_runtime::{Model, sweep};

use super::adam::Adam;
use super::{WINDOWS_PER_SWEEP, scales};
use crate::calibration::WINDOW_TOKENS;

/// A head's state is seldom larger.
const STATE_FLOATS_IN_HEAD: usize = 128 * 128;

pub struct TrainingNeeds {
    /// The tokens of one step.
    pub tokens: usize,
    /// The bytes that it holds whatever the stage.
    pub throughout: usize,
}

impl TrainingNeeds {
    pub fn of(model: &Model) -> Self {
        let spans_of = |spec: &TensorSpec| {
            let span = scales::span(Encoding::Q4_0, *spec.shape.last()?)?;
            Some(spec.shape.iter().product::<usize>() / span)
        };
        let spans: usize = model.specs.iter().filter_map(spans_of).sum();
        let stages = sweep::steps_per_token(model) as usize;
        // A step keeps each stage's input, and a sweep its windows.
        let streams =
            stages.max(2 * WINDOWS_PER_SWEEP) * WINDOW_TOKENS * model.arch.dimensions().stream_width;
        // A recurrence goes backward through the states of every token, a head to each thread.
        let state_of = |memory: &Memory| match *memory {
            Memory::Recent { columns, .. } => columns.min(STATE_FLOATS_IN_HEAD),
            _ => 0,
        };
        let state = (0..stages).flat_map(|stage| model.arch.memories(stage)).map(state_of).max().unwrap_or(0);
        let states = rayon::current_num_threads() * WINDOW_TOKENS * state;
        let floats = (Adam::FLOATS_PER_SPAN + 1) * spans + streams + states;
        Self { tokens: WINDOW_TOKENS, throughout: size_of::<f32>() * floats }
    }
}
