//! Orthogonal matrices, and products with them.

use std::sync::Arc;

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;

/// The rows of a product that one task computes.
const STRIP: usize = 128;

/// `left · right`, row by row.
pub(crate) fn product(left: MatRef<f32>, right: MatRef<f32>) -> Vec<f32> {
    let width = right.ncols();
    let mut values = vec![0.0; left.nrows() * width];
    values.par_chunks_mut(STRIP * width).enumerate().for_each(|(strip, out)| {
        let rows = out.len() / width;
        let out = MatMut::from_row_major_slice_mut(out, rows, width);
        matmul(out, Accum::Replace, left.subrows(strip * STRIP, rows), right, 1.0, Par::Seq);
    });
    values
}

pub(crate) fn matrix(values: &[f32], width: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(values, values.len() / width, width)
}

/// Turns a row `x` of channels into `x · R`.
#[derive(Clone)]
pub struct Rotation(Arc<Mat<f32>>);

/// The rotation that best turns rows `a` into rows `b`.
pub struct Fit {
    pub rotation: Rotation,
    /// Its expected relative error, if each row was divided by the standard deviation of its noise.
    pub error: f32,
    /// The sum of the products of the turned rows with their partners.
    pub trace: f32,
}

impl Rotation {
    /// Takes the sum of `aᵀ b`, row by row. `None` if that is not finite.
    pub fn fit(products: &[f32]) -> Option<Fit> {
        let size = products.len().isqrt();
        let largest = products.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
        let scaled = Mat::from_fn(size, size, |row, column| products[row * size + column] / largest);
        let parts = scaled.is_all_finite().then(|| scaled.svd().ok())??;
        let values = product(parts.U(), parts.V().transpose());
        let strengths: Vec<f64> =
            parts.S().column_vector().iter().map(|&value| f64::from(value * largest)).collect();
        // The angle between two directions is known as well as the rows fill both together.
        let variances = (0..size).flat_map(|first| (0..first).map(move |second| (first, second)));
        let variance: f64 =
            variances.map(|(first, second)| 2.0 / (strengths[first] + strengths[second])).sum();
        let rotation = Self(Arc::new(matrix(&values, size).to_owned()));
        Some(Fit {
            rotation,
            error: (variance / size as f64).sqrt() as f32,
            trace: strengths.iter().sum::<f64>() as f32,
        })
    }

    pub(super) fn as_matrix(&self) -> MatRef<'_, f32> {
        (*self.0).as_ref()
    }

    /// The share of a row's energy that it moves to other channels.
    pub(super) fn moved_share(&self) -> f32 {
        1.0 - self.0.diagonal().column_vector().squared_norm_l2() / self.0.nrows() as f32
    }

    /// The order and the signs that it amounts to, if each channel comes almost wholly from one other.
    pub(super) fn as_permutation(&self) -> Option<(Vec<usize>, Vec<f32>)> {
        let origin = |column: usize| {
            let row = self.0.col(column).iter().position(|value| value.abs() > 0.9)?;
            Some((row, self.0[(row, column)].signum()))
        };
        (0..self.0.ncols()).map(origin).collect()
    }

    /// `Rᵀ X`, for each run of rows.
    pub(super) fn of_rows(rotations: &[Self], values: &[f32], width: usize) -> Vec<f32> {
        let runs = values.chunks(rotations[0].0.nrows() * width).zip(rotations.iter().cycle());
        runs.flat_map(|(run, rotation)| product(rotation.0.transpose(), matrix(run, width))).collect()
    }

    /// `X R`, for each run of columns.
    pub(super) fn of_columns(rotations: &[Self], values: &[f32], width: usize) -> Vec<f32> {
        let size = rotations[0].0.nrows();
        let mut rotated = vec![0.0; values.len()];
        let mut out = MatMut::from_row_major_slice_mut(&mut rotated, values.len() / width, width);
        for (first, rotation) in (0..width).step_by(size).zip(rotations.iter().cycle()) {
            let run = matrix(values, width).subcols(first, size);
            matmul(
                out.as_mut().subcols_mut(first, size),
                Accum::Replace,
                run,
                rotation.as_matrix(),
                1.0,
                Par::Seq,
            );
        }
        rotated
    }
}
