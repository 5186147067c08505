//! Cuts matrices into panels, has a solver round them, and packs what it finds.

use std::ops::Range;

use denforge_formats::{Encoding, Result, Tensor};
use denforge_kernels::rounding::{Grid, Lanes, Panel, RoundedPanel, RowSolver, WIDTH};
use faer::MatRef;
use rayon::prelude::*;

use super::host::{matrix, matrix_mut};
use super::numbers::lanes;
use super::ordered::OrderedInputs;
use super::outputs::{Outputs, RowFeedback};
use super::panel::{Packer, read_columns, stretch, units_of};
use super::rows::peak;
use super::target::Target;
use crate::tuning::Tuning;

/// One matrix, and what calibration saw of it.
pub struct Calibrated<'a> {
    pub weights: &'a Tensor,
    /// The largest weight that NVFP4's tensor scale is to suit, if it has one.
    pub scaled_peak: Option<f32>,
    pub inputs: &'a OrderedInputs,
    /// `inputs × outputs`: each quantized-side input times the output error that it comes with.
    pub drift: Option<MatRef<'a, f32>>,
    pub outputs: Option<&'a Outputs>,
}

/// Rows that depend on no others. They fill one panel at each of their steps.
struct Task<'a> {
    matrix: &'a Calibrated<'a>,
    gain: f32,
    max_move: f32,
    rows: Range<usize>,
    out: &'a mut [u8],
    feedback: Option<RowFeedback>,
    /// Of the panel that is being solved.
    in_panel: Vec<usize>,
    units: Vec<[Lanes; 2]>,
}

impl<'a> Task<'a> {
    fn panel(&mut self, grid: &Grid) -> Panel<'a> {
        let Calibrated { weights, inputs, drift, .. } = *self.matrix;
        self.in_panel = self.feedback.as_ref().map_or_else(|| self.rows.clone().collect(), RowFeedback::rows);
        let columns = read_columns(weights, &self.in_panel, self.gain);
        self.units = units_of(grid, &columns);
        let mut weights: Vec<Lanes> = inputs.order.iter().map(|&column| columns[column]).collect();
        if let Some(feedback) = &mut self.feedback {
            feedback.shift(matrix_mut(&mut weights));
        }
        let gain = self.gain / inputs.mean;
        let drift_of = |drift: MatRef<f32>, column: usize| {
            lanes(|lane| self.in_panel.get(lane).map_or(0.0, |&row| gain * drift[(column, row)]))
        };
        let drift = inputs.order.iter().filter_map(|&column| Some(drift_of(drift?, column))).collect();
        let group_starts = inputs.order.iter().step_by(grid.group);
        let units = group_starts.map(|column| self.units[column / grid.block]).collect();
        Panel { factors: &inputs.factors, weights, drift, max_move: self.max_move, units }
    }

    fn keep(&mut self, encoding: Encoding, grid: &Grid, rounded: &RoundedPanel) {
        let inputs = self.matrix.inputs;
        // Feedback across rows has already made up for the bias where it counts.
        let stretch = if self.feedback.is_some() { 1.0 } else { stretch(encoding, inputs.felt_share) };
        let packer = Packer { encoding, grid, places: &inputs.places, units: &self.units, stretch };
        packer.pack(rounded, self.in_panel.iter().map(|row| row - self.rows.start), self.out);
        if let Some(feedback) = &mut self.feedback {
            feedback.record(matrix(&rounded.errors));
        }
    }
}

/// Takes tasks through their steps together.
fn run(solver: &dyn RowSolver, encoding: Encoding, grid: &Grid, tasks: &mut [Task]) -> Result<()> {
    tasks.par_iter_mut().for_each(|task| {
        let columns = task.matrix.weights.columns();
        task.feedback = task.matrix.outputs.map(|outputs| outputs.feedback(task.rows.clone(), columns));
    });
    for _ in 0..tasks[0].matrix.outputs.map_or(1, Outputs::steps) {
        let panels = tasks.par_iter_mut().map(|task| task.panel(grid)).collect();
        let rounded = solver.solve(grid, panels)?;
        tasks.par_iter_mut().zip(rounded).for_each(|(task, rounded)| task.keep(encoding, grid, &rounded));
    }
    for task in tasks {
        task.feedback = None;
        task.units = Vec::new();
    }
    Ok(())
}

/// Rounds matrices of one shape, such as some experts of a stack.
pub fn round_calibrated(
    solver: &dyn RowSolver,
    encoding: Encoding,
    matrices: &[Calibrated],
) -> Result<Vec<Tensor>> {
    let targets = matrices.par_iter().map(|matrix| Target::new(matrix.weights, encoding, matrix.scaled_peak));
    let mut targets = targets.collect::<Result<Vec<_>>>()?;
    let Some(grid) = targets.first().map(|target| target.grid.clone()) else { return Ok(Vec::new()) };
    let mut tasks = Vec::new();
    for (matrix, target) in matrices.iter().zip(&mut targets) {
        let gain = target.gain();
        let max_move = Tuning::MAX_MOVE * gain * peak(matrix.weights);
        let task_rows = matrix.outputs.map_or(WIDTH, Outputs::rows_per_task);
        for (number, out) in target.data.chunks_mut(task_rows * target.row_bytes).enumerate() {
            let rows = number * task_rows..matrix.weights.rows().min((number + 1) * task_rows);
            tasks.push(Task {
                matrix,
                gain,
                max_move,
                rows,
                out,
                feedback: None,
                in_panel: Vec::new(),
                units: Vec::new(),
            });
        }
    }
    let run = |tasks: &mut [Task]| run(solver, encoding, &grid, tasks);
    match solver.panels_at_once(matrices[0].weights.columns()) {
        Some(count) => tasks.chunks_mut(count).try_for_each(run)?,
        None => tasks.par_chunks_mut(1).with_max_len(1).try_for_each(run)?,
    }
    targets.into_iter().map(Target::finish).collect()
}
