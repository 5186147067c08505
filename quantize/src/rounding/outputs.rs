//! Error feedback across rows, for a layer whose outputs are felt in blocks, along a few directions.
//!
//! With those directions' Gram matrix `G` and the inputs' `H`, errors `E` cost `tr(G E H Eᵀ)`. So the
//! factor of `G` carries each row's errors into the rows still to come, as that of `H` does for columns.

use denforge_kernels::rounding::{RowCoupling, runs};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_upper_triangular_in_place;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::numbers::WIDTH;
use super::square::Square;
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

    /// The plan by which a solver rounds the blocks. `caution` multiplies the damping.
    pub fn coupling(&self, caution: f32) -> RowCoupling {
        let Self { block, grams } = self;
        let stride = block.div_ceil(Tuning::ROW_STEPS).min(WIDTH);
        let orders: Vec<_> = grams.iter().map(order_of).collect();
        let mut carries = vec![0.0; grams.len() * block * block];
        carries.par_chunks_mut(block * block).zip(grams).zip(&orders).for_each(|((carries, gram), order)| {
            // Without a factor, the rows are left to themselves.
            if let Some(factor) = factor_of(gram, order, caution) {
                fill_carries(
                    factor.view(),
                    stride,
                    MatMut::from_row_major_slice_mut(carries, *block, *block),
                );
            }
        });
        let rows = orders
            .iter()
            .enumerate()
            .flat_map(|(index, order)| order.iter().map(move |row| index * block + row));
        RowCoupling { block: *block, stride, rows: rows.collect(), carries }
    }
}

/// The most felt rows come last, and so are rounded first.
fn order_of(gram: &Mat<f32>) -> Vec<usize> {
    let mut order = Vec::from_iter(0..gram.nrows());
    order.sort_by(|&a, &b| gram[(a, a)].total_cmp(&gram[(b, b)]));
    order
}

/// `None` where `gram` is zero or not finite.
fn factor_of(gram: &Mat<f32>, order: &[usize], caution: f32) -> Option<Square> {
    let mean = gram.diagonal().column_vector().sum() / order.len() as f32;
    let damped = Square::lower_from(order.len(), |row, column| {
        let entry = gram[(order[row], order[column])] / mean;
        if row == column {
            entry + caution * (Tuning::ROW_OWN_DAMPING * entry + Tuning::ROW_FLAT_DAMPING)
        } else {
            entry
        }
    });
    Some(damped).filter(|damped| damped.view().is_all_finite())?.cholesky()
}

/// For each step's rows, the shifts that best make up for the errors of the rows after them.
fn fill_carries(factor: MatRef<f32>, stride: usize, mut carries: MatMut<f32>) {
    for step in runs(0..factor.nrows(), stride) {
        let done = factor.nrows() - step.end;
        let mut carry = carries.as_mut().submatrix_mut(step.start, step.end, step.len(), done);
        carry.copy_from(factor.submatrix(step.end, step.start, done, step.len()).transpose());
        let own = factor.submatrix(step.start, step.start, step.len(), step.len());
        solve_upper_triangular_in_place(own.transpose(), carry, Par::Seq);
    }
}
