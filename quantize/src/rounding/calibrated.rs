//! Has a solver round matrices, and packs what it finds.

use denforge_formats::{Result, Tensor};
use denforge_kernels::rounding::{Correction, Problem, RoundedRows, RowCoupling, RowSolver, Schedule};
use rayon::prelude::*;

use super::ordered::OrderedInputs;
use super::rows::peak;
use super::target::Target;
use crate::tuning::Tuning;

const ROWS_PER_TASK: usize = 16;

/// One matrix, and what calibration saw of it.
pub struct Calibrated<'a, S: RowSolver + ?Sized> {
    pub weights: &'a Tensor,
    pub target: Target,
    pub inputs: &'a OrderedInputs<S::Factor>,
    /// `inputs × outputs`: each quantized-side input times the output error that it comes with.
    pub drift: Option<&'a S::Sums>,
    pub coupling: Option<RowCoupling>,
    /// One of [`Tuning::CAUTIONS`].
    pub caution: f32,
}

impl<S: RowSolver + ?Sized> Calibrated<'_, S> {
    fn problem(&self) -> Problem<'_, S::Sums, S::Factor> {
        let Self { weights, target, inputs, drift, coupling, caution } = self;
        let gain = target.gain();
        let correction = drift.zip(inputs.regression.as_ref()).map(|(drift, factor)| Correction {
            drift,
            gain: gain / inputs.mean,
            factor,
            max_move: Tuning::MAX_MOVE / caution * gain * peak(weights),
        });
        Problem {
            weights,
            gain,
            grid: &target.grid,
            order: &inputs.order,
            factor: &inputs.factor,
            correction,
            coupling: coupling.as_ref(),
        }
    }

    fn pack(&self, runs: &[RoundedRows]) -> Result<Tensor> {
        // Feedback across rows has already made up for the bias where it counts.
        let packer = self.target.packer(if self.coupling.is_some() { 0.0 } else { self.inputs.felt_share });
        let row_bytes = self.target.row_bytes;
        let mut data = vec![0; self.weights.rows() * row_bytes];
        let mut rest = &mut data[..];
        let mut tasks = Vec::new();
        for run in runs {
            let (own, later) = rest.split_at_mut(run.codes.len() / self.weights.columns() * row_bytes);
            rest = later;
            tasks.extend(own.chunks_mut(ROWS_PER_TASK * row_bytes).enumerate().map(|task| (run, task)));
        }
        let task_weights = ROWS_PER_TASK * self.weights.columns();
        tasks.into_par_iter().for_each(|(run, (number, out))| packer.pack(run, number * task_weights, out));
        self.target.finish(data)
    }
}

/// The matrices have the same number of inputs. A card takes neighbours of one shape and type together.
pub fn round_calibrated<S: RowSolver + ?Sized>(
    solver: &S,
    matrices: &[Calibrated<S>],
    schedule: Schedule,
) -> Result<Vec<Tensor>> {
    let problems: Vec<_> = matrices.par_iter().map(Calibrated::problem).collect();
    let rounded = solver.round(&problems, schedule)?;
    matrices.par_iter().zip(rounded).map(|(matrix, runs)| matrix.pack(&runs)).collect()
}
