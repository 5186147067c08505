//! Dense algebra through faer. Threads take strips of a fixed width, so sums do not depend on their number.

use faer::linalg::matmul::matmul;
use faer::reborrow::ReborrowMut;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

const STRIP: usize = 192;

/// Rows of `width` values, each seen as one column of a matrix.
pub fn as_columns(rows: &[f32], width: usize) -> MatRef<'_, f32> {
    MatRef::from_column_major_slice(rows, width, rows.len() / width)
}

/// `sum += left · right`.
pub fn add_product(sum: MatMut<f32>, left: MatRef<f32>, right: MatRef<f32>) {
    for_each_strip(sum, |first, strip| {
        let right = right.subcols(first, strip.ncols());
        matmul(strip, Accum::Add, left, right, 1.0, Par::Seq);
    });
}

/// `sum += columns · columnsᵀ`, on and below the diagonal. What lies above it is unspecified.
pub fn add_gram(sum: MatMut<f32>, columns: MatRef<f32>) {
    for_each_strip(sum, |first, mut strip| {
        let (height, width) = (strip.nrows() - first, strip.ncols());
        let (left, right) = (columns.subrows(first, height), columns.subrows(first, width).transpose());
        matmul(strip.rb_mut().subrows_mut(first, height), Accum::Add, left, right, 1.0, Par::Seq);
    });
}

fn for_each_strip(mut matrix: MatMut<f32>, work: impl Fn(usize, MatMut<f32>) + Sync) {
    // Narrow matrices get narrow strips, or one thread would have them all.
    let width = if matrix.ncols() < 6 * STRIP { STRIP / 2 } else { STRIP };
    let mut strips = Vec::new();
    while matrix.ncols() > 0 {
        let taken = width.min(matrix.ncols());
        let (strip, rest) = matrix.split_at_col_mut(taken);
        strips.push((strips.len() * width, strip));
        matrix = rest;
    }
    // The bridge hands strips out in order, so the long ones of a triangle go first.
    strips.into_iter().par_bridge().for_each(|(first, strip)| work(first, strip));
}
