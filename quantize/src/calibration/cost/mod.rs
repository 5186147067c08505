//! Estimates what a whole job costs.
//!
//! The shapes say how much of each [`operation`] a job does: [`calibrating`], [`training`] and [`judging`] count that,
//! with the help of [`tally`]. [`timing`] runs each operation briefly on the device, to learn its speed.

mod calibrating;
mod judging;
mod operation;
mod sampling;
mod tally;
mod timing;
mod training;

use std::ops::RangeInclusive;

use denforge_formats::Result;
use denforge_kernels::{Activations, Backend, Cpu, Isa};
use denforge_runtime::{Costs, Model};

use super::effort::Effort;
use crate::Choice;
use tally::{Entry, Shapes, Tally};
use timing::Speeds;

/// What a job does, apart from its effort.
pub struct Workload<'a> {
    /// For each output, a choice for each of the model's specs.
    pub files: Vec<&'a [Choice]>,
    /// Those that it writes.
    pub stages: RangeInclusive<usize>,
    /// The most tokens that a given text can supply.
    pub given_tokens: usize,
    /// The memory in which a CPU keeps calibration's rows.
    pub held_row_bytes: usize,
    /// Whether it measures which matrices matter for a mix.
    pub mixes: bool,
    /// Whether it does so for a share of FP4 activations.
    pub narrows_fp4: bool,
    /// Whether it measures activations for channel scales.
    pub surveys: bool,
    /// `None` unless it measures the KLD.
    pub gate: Option<GateTokens>,
}

#[derive(Clone, Copy)]
pub struct GateTokens {
    pub in_window: usize,
    pub in_all: usize,
}

/// For a text of so many bytes that has not been cut into tokens.
pub fn tokens_in(bytes: usize) -> usize {
    bytes * 2 / 7
}

/// Times each operation once, however many estimates it is asked for.
pub struct Estimator<'a, B: Backend> {
    shapes: Shapes<'a>,
    speeds: Speeds<'a, B>,
    /// For the stages that do not fit a card.
    host_speeds: Speeds<'a, Cpu>,
}

impl<'a, B: Backend> Estimator<'a, B> {
    pub fn new(backend: &B, model: &'a Model) -> Result<Self> {
        Ok(Self {
            shapes: Shapes::of(backend, model)?,
            speeds: Speeds::new(backend, model),
            host_speeds: Speeds::new(&Cpu::new(Isa::best(), Activations::F32), model),
        })
    }

    /// With no effort, nothing is calibrated.
    pub fn estimate(&self, job: &Workload, effort: Option<Effort>) -> Result<Costs> {
        let mut tally = Tally::new(&self.shapes);
        judging::count_measurements(&mut tally, job, effort)?;
        calibrating::count(&mut tally, job, effort);
        judging::count_gate(&mut tally, job);

        let mut costs = Costs::default();
        for Entry { phase, operation, is_on_host, amount } in tally.entries {
            let on_host = || self.host_speeds.seconds_for_one(operation);
            let for_one = match is_on_host {
                true => on_host()?,
                // A card may lack the room for a trial. That is no reason to stop a job, which finds out for itself.
                false => self.speeds.seconds_for_one(operation).or_else(|_| on_host())?,
            };
            let counted = if is_on_host { 0.0 } else { amount };
            costs.add(phase, amount * for_one, B::HAS_OWN_MEMORY.then(|| operation.counts(counted)));
        }
        Ok(costs)
    }
}
