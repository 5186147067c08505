//! Error feedback across rows, for a layer whose outputs are felt in blocks, along a few directions.
//!
//! With those directions' Gram matrix `G` and the inputs' `H`, errors `E` cost `tr(G E H Eᵀ)`. So the
//! factor of `G` carries each row's errors into the rows still to come, as that of `H` does for columns.

use std::ops::Range;

use denforge_kernels::rounding::{Square, WIDTH};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_upper_triangular_in_place;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::factor::{cholesky, lower_from, view};
use crate::tuning::Tuning;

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
        self.block.div_ceil(Tuning::ROW_STEPS).min(WIDTH)
    }

    /// The rows of as many blocks as fill a panel at each step.
    pub(super) fn rows_per_task(&self) -> usize {
        WIDTH / self.stride() * self.block
    }

    pub(super) fn steps(&self) -> usize {
        self.block.div_ceil(self.stride())
    }

    /// For whole blocks of rows.
    pub(super) fn feedback(&self, rows: Range<usize>, columns: usize) -> RowFeedback {
        let block = |first: usize| Block::new(first, &self.grams[first / self.block], columns);
        let step = (self.steps() - 1) * self.stride()..self.block;
        RowFeedback { blocks: rows.step_by(self.block).map(block).collect(), stride: self.stride(), step }
    }
}

/// Some blocks while they are rounded. Each step's rows are shifted, rounded and then recorded.
pub struct RowFeedback {
    blocks: Vec<Block>,
    stride: usize,
    /// The places, in each block, of the rows that come next.
    step: Range<usize>,
}

impl RowFeedback {
    pub fn rows(&self) -> Vec<usize> {
        self.blocks.iter().flat_map(|block| &block.rows[self.step.clone()]).copied().collect()
    }

    /// Moves the step's rows to make up for the errors so far.
    pub fn shift(&mut self, mut weights: MatMut<f32>) {
        let Range { start, end } = self.step;
        for (index, block) in self.blocks.iter_mut().enumerate() {
            block.shift(start..end);
            let mut own = weights.as_mut().subrows_mut(index * (end - start), end - start);
            own -= block.errors.subrows(start, end - start);
        }
    }

    /// Takes the errors from the shifted weights, and goes to the next step.
    pub fn record(&mut self, errors: MatRef<f32>) {
        let Range { start, end } = self.step;
        for (index, block) in self.blocks.iter_mut().enumerate() {
            let mut own = block.errors.subrows_mut(start, end - start);
            own += errors.subrows(index * (end - start), end - start);
        }
        self.step = start.saturating_sub(self.stride)..start;
    }
}

struct Block {
    /// The most felt come last, and so are rounded first.
    rows: Vec<usize>,
    factor: Square,
    errors: Mat<f32>,
}

impl Block {
    /// Where `gram` is zero or not finite, the rows are left to themselves.
    fn new(first_row: usize, gram: &Mat<f32>, columns: usize) -> Self {
        let size = gram.nrows();
        let mut order = Vec::from_iter(0..size);
        order.sort_by(|&a, &b| gram[(a, a)].total_cmp(&gram[(b, b)]));
        let mean = gram.diagonal().column_vector().sum() / size as f32;
        let damped = lower_from(size, |row, column| {
            let entry = gram[(order[row], order[column])] / mean;
            if row == column {
                (1.0 + Tuning::ROW_OWN_DAMPING) * entry + Tuning::ROW_FLAT_DAMPING
            } else {
                entry
            }
        });
        let factor = Some(damped).filter(|damped| view(damped).is_all_finite()).and_then(cholesky);
        Self {
            rows: order.into_iter().map(|row| first_row + row).collect(),
            factor: factor.unwrap_or_else(|| lower_from(size, |row, column| f32::from(row == column))),
            errors: Mat::zeros(size, columns),
        }
    }

    /// Starts a step's errors at minus the shifts that best make up for the errors of the rows after them.
    fn shift(&mut self, step: Range<usize>) {
        let factor = view(&self.factor);
        let (coming, done) = self.errors.as_mut().split_at_row_mut(step.end);
        let mut carry =
            factor.submatrix(step.end, step.start, done.nrows(), step.len()).transpose().to_owned();
        let own = factor.submatrix(step.start, step.start, step.len(), step.len());
        solve_upper_triangular_in_place(own.transpose(), carry.as_mut(), Par::Seq);
        matmul(coming.subrows_mut(step.start, step.len()), Accum::Replace, &carry, done, -1.0, Par::Seq);
    }
}
