//! Error feedback across rows, for a layer whose outputs are felt in blocks, along a few directions.
//!
//! With those directions' Gram matrix `G` and the inputs' `H`, errors `E` cost `tr(G E H Eᵀ)`. So the
//! factor of `G` carries each row's errors into the rows still to come, as that of `H` does for columns.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_upper_triangular_in_place;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::factor::cholesky;
use super::search::WIDTH;

/// A block is rounded in so many steps. The rows of one step do not help each other, but go side by side.
const STEPS: usize = 16;
/// Shares of each entry of the diagonal, and of their mean, that are added to it.
const OWN_DAMPING: f32 = 0.02;
const FLAT_DAMPING: f32 = 0.005;

/// `G` for each block of rows.
pub struct Outputs {
    block: usize,
    grams: Vec<Mat<f32>>,
}

impl Outputs {
    pub fn new(blocks: usize, block: usize) -> Self {
        Self { block, grams: vec![Mat::zeros(block, block); blocks] }
    }

    /// For each block, directions one after another.
    pub fn add(&mut self, directions: &[Vec<f32>]) {
        for (gram, directions) in self.grams.iter_mut().zip(directions) {
            let directions =
                MatRef::from_row_major_slice(directions, directions.len() / self.block, self.block);
            matmul(gram, Accum::Add, directions.transpose(), directions, 1.0, Par::Seq);
        }
    }

    fn stride(&self) -> usize {
        self.block.div_ceil(STEPS).min(WIDTH)
    }

    /// The rows of as many blocks as fill a panel at each step.
    pub(super) fn rows_per_task(&self) -> usize {
        WIDTH / self.stride() * self.block
    }

    /// Rounds whole blocks of rows. `round` is given some of the rows and how far to shift each, in a
    /// matrix of [`WIDTH`] by `columns`, and returns their errors from the shifted weights.
    pub(super) fn round(
        &self,
        rows: Range<usize>,
        columns: usize,
        mut round: impl FnMut(&[usize], MatRef<f32>) -> Mat<f32>,
    ) {
        let block = |first: usize| Block::new(first, &self.grams[first / self.block], columns);
        let mut blocks: Vec<_> = rows.step_by(self.block).map(block).collect();
        let mut shifts = Mat::zeros(WIDTH, columns);
        for first in (0..self.block).step_by(self.stride()).rev() {
            let step = first..self.block.min(first + self.stride());
            shifts.fill(0.0);
            for (index, block) in blocks.iter().enumerate() {
                block.shift(step.clone(), shifts.subrows_mut(index * step.len(), step.len()));
            }
            let rows: Vec<usize> =
                blocks.iter().flat_map(|block| &block.rows[step.clone()]).copied().collect();
            let errors = round(&rows, shifts.as_ref()) - &shifts;
            for (index, block) in blocks.iter_mut().enumerate() {
                let own = errors.subrows(index * step.len(), step.len());
                block.errors.subrows_mut(first, step.len()).copy_from(own);
            }
        }
    }
}

struct Block {
    /// The most felt come last, and so are rounded first.
    rows: Vec<usize>,
    factor: Mat<f32>,
    errors: Mat<f32>,
}

impl Block {
    /// Where `gram` is zero or not finite, the rows are left to themselves.
    fn new(first_row: usize, gram: &Mat<f32>, columns: usize) -> Self {
        let size = gram.nrows();
        let mut order = Vec::from_iter(0..size);
        order.sort_by(|&a, &b| gram[(a, a)].total_cmp(&gram[(b, b)]));
        let mean = gram.diagonal().column_vector().sum() / size as f32;
        let damped = Mat::from_fn(size, size, |row, column| {
            let entry = gram[(order[row], order[column])] / mean;
            if row == column { (1.0 + OWN_DAMPING) * entry + FLAT_DAMPING } else { entry }
        });
        let factor = Some(damped).filter(|damped| damped.is_all_finite()).and_then(cholesky);
        Self {
            rows: order.into_iter().map(|row| first_row + row).collect(),
            factor: factor.unwrap_or_else(|| Mat::identity(size, size)),
            errors: Mat::zeros(size, columns),
        }
    }

    /// The shifts of a step's rows that best make up for the errors of the rows after them.
    fn shift(&self, step: Range<usize>, shifts: MatMut<f32>) {
        let done = self.rows.len() - step.end;
        let mut carry = self.factor.submatrix(step.end, step.start, done, step.len()).transpose().to_owned();
        let own = self.factor.submatrix(step.start, step.start, step.len(), step.len());
        solve_upper_triangular_in_place(own.transpose(), carry.as_mut(), Par::Seq);
        matmul(shifts, Accum::Replace, &carry, self.errors.subrows(step.end, done), 1.0, Par::Seq);
    }
}
