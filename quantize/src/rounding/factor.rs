//! Square matrices, filled and factored in parallel. The pieces do not depend on the number of threads,
//! so neither do the results.

use denforge_kernels::rounding::Square;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

/// The columns in one task.
const STRIP: usize = 128;

pub fn view(square: &Square) -> MatRef<'_, f32> {
    MatRef::from_column_major_slice(&square.values, square.size, square.size)
}

pub fn view_mut(square: &mut Square) -> MatMut<'_, f32> {
    MatMut::from_column_major_slice_mut(&mut square.values, square.size, square.size)
}

fn zeros(size: usize) -> Square {
    Square { size, values: vec![0.0; size * size] }
}

/// Runs of columns, each with the number of its first.
fn strips(mut rest: MatMut<f32>) -> impl ParallelIterator<Item = (usize, MatMut<f32>)> {
    let mut strips = Vec::new();
    while rest.ncols() > 0 {
        let width = STRIP.min(rest.ncols());
        let (strip, later) = rest.split_at_col_mut(width);
        strips.push((strips.len() * STRIP, strip));
        rest = later;
    }
    strips.into_par_iter().with_max_len(1)
}

/// A matrix with these entries on and below the diagonal, and zeros above.
pub fn lower_from(size: usize, entry: impl Fn(usize, usize) -> f32 + Sync) -> Square {
    let mut matrix = zeros(size);
    strips(view_mut(&mut matrix)).for_each(|(first, mut strip)| {
        for column in 0..strip.ncols() {
            (first + column..size).for_each(|row| strip[(row, column)] = entry(row, first + column));
        }
    });
    matrix
}

/// Adds `factor · V Vᵀ` on and below the diagonal. Some entries above it change too.
pub fn add_outer(lower: MatMut<f32>, vectors: MatRef<f32>, factor: f32) {
    let size = lower.nrows();
    strips(lower).for_each(|(first, strip)| {
        let right = vectors.subrows(first, strip.ncols()).transpose();
        let left = vectors.subrows(first, size - first);
        matmul(strip.subrows_mut(first, size - first), Accum::Add, left, right, factor, Par::Seq);
    });
}

/// The symmetric matrix with this lower triangle.
pub fn mirrored(lower: &Square) -> Square {
    let mut whole = zeros(lower.size);
    let lower = view(lower);
    strips(view_mut(&mut whole)).for_each(|(first, mut strip)| {
        let width = strip.ncols();
        strip.copy_from(lower.subcols(first, width));
        for row in 0..first + width {
            for column in (row + 1).max(first)..first + width {
                strip[(row, column - first)] = lower[(column, row)];
            }
        }
    });
    whole
}

/// The lower Cholesky factor. Only the lower triangles of the matrix and of the result mean anything.
pub fn cholesky(mut matrix: Square) -> Option<Square> {
    const BLOCK: usize = 2 * STRIP;
    let size = matrix.size;
    let mut scratch =
        MemBuffer::new(cholesky_in_place_scratch::<f32>(BLOCK.min(size), Par::Seq, Default::default()));
    for first in (0..size).step_by(BLOCK) {
        let width = BLOCK.min(size - first);
        let left = view_mut(&mut matrix).submatrix_mut(first, first, size - first, size - first);
        let (mut corner, _, mut below, rest) = left.split_at_mut(width, width);
        let stack = MemStack::new(&mut scratch);
        cholesky_in_place(corner.as_mut(), Default::default(), Par::Seq, stack, Default::default()).ok()?;
        strips(below.as_mut().transpose_mut())
            .for_each(|(_, rows)| solve_lower_triangular_in_place(corner.as_ref(), rows, Par::Seq));
        add_outer(rest, below.as_ref(), -1.0);
    }
    Some(matrix)
}

#[cfg(test)]
mod tests {
    use faer::Mat;

    use super::*;

    #[test]
    fn the_factor_gives_the_matrix_back_with_the_same_bits_on_any_threads() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in [1, 127, 256, 600] {
            let vectors = Mat::from_fn(size, 2 * size, |_, _| random.f32() - 0.5);
            let expected = &vectors * vectors.transpose() + Mat::<f32>::identity(size, size);
            let [one, three] = [1, 3].map(|threads| {
                rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
                    let mut lower = lower_from(size, |row, column| f32::from(u8::from(row == column)));
                    add_outer(view_mut(&mut lower), vectors.as_ref(), 1.0);
                    assert!((view(&mirrored(&lower)) - &expected).norm_max() < 1e-3);
                    let factor = cholesky(lower).unwrap();
                    view(&lower_from(size, |row, column| view(&factor)[(row, column)])).to_owned()
                })
            });
            assert!(one == three && (&one * one.transpose() - &expected).norm_max() < 1e-3, "{size}");
        }
    }

    #[test]
    fn a_matrix_that_is_not_positive_has_none() {
        let diagonal = |row: usize| if row == 290 { -1.0 } else { 1.0 };
        let matrix = lower_from(300, |row, column| if row == column { diagonal(row) } else { 0.0 });
        assert!(cholesky(matrix).is_none());
    }
}
