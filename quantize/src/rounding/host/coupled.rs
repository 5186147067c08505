//! Rounds blocks of rows whose errors are fed from row to row. Each step's rows fill one panel.

use std::ops::Range;

use denforge_kernels::rounding::{RoundedRows, RowCoupling};
use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatRef, Par};

use super::panel::rounded_rows;
use super::products::{matrix, matrix_mut};
use super::{Problem, correction, read_panel, round_panels};
use crate::rounding::numbers::{WIDTH, lanes};

/// The rows of as many blocks as fill a panel at each step.
pub fn rows_per_task(coupling: &RowCoupling) -> usize {
    WIDTH / coupling.stride * coupling.block
}

/// `rows` are whole blocks.
pub fn round(problem: &Problem, coupling: &RowCoupling, rows: Range<usize>, passes: usize) -> RoundedRows {
    let RowCoupling { block, .. } = *coupling;
    let grid = problem.grid;
    let firsts = Vec::from_iter(rows.step_by(block));
    // For each block, the corrected weights less their rounded values, by place.
    let mut errors = vec![Mat::<f32>::zeros(block, problem.order.len()); firsts.len()];
    let mut done = Vec::new();
    for step in coupling.steps() {
        let rows = firsts.iter().flat_map(|first| &coupling.rows[first + step.start..first + step.end]);
        let mut panels = [read_panel(problem, rows.copied().collect())];
        correction::correct(problem, &mut panels);
        let mut values = panels[0].values.clone();
        for (index, (first, errors)) in firsts.iter().zip(&errors).enumerate() {
            let carries = MatRef::from_row_major_slice(
                &coupling.carries[first * block..][..block * block],
                block,
                block,
            );
            let weights =
                matrix_mut(&mut panels[0].values, WIDTH).subrows_mut(index * step.len(), step.len());
            matmul(
                weights,
                Accum::Add,
                carries.get(step.clone(), step.end..),
                errors.get(step.end.., ..),
                1.0,
                Par::Seq,
            );
        }
        round_panels(problem, &mut panels, passes);

        let [mut panel] = panels;
        let mut rounded = [[0.0; WIDTH]];
        for (column, values) in values.iter_mut().enumerate() {
            panel.found.decode(grid, column, &mut rounded);
            *values = lanes(|lane| values[lane] - rounded[0][lane]);
        }
        for (index, errors) in errors.iter_mut().enumerate() {
            errors
                .get_mut(step.clone(), ..)
                .copy_from(matrix(&values, WIDTH).subrows(index * step.len(), step.len()));
        }
        panel.values = Vec::new();
        done.push(panel);
    }
    rounded_rows(&done, grid, problem.order)
}
