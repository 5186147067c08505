//! Square matrices, filled and factored in parallel. The pieces do not depend on the number of threads,
//! so neither do the results.

use denforge_kernels::rounding::{SPAN, runs};
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

/// The rows that are filled together. Inputs are put in order by groups, so their entries share cache lines.
const TILE: usize = 32;

/// Runs of columns, each with the number of its first.
fn strips(mut rest: MatMut<f32>) -> impl ParallelIterator<Item = (usize, MatMut<f32>)> {
    let mut strips = Vec::new();
    while rest.ncols() > 0 {
        let width = SPAN.min(rest.ncols());
        let (strip, later) = rest.split_at_col_mut(width);
        strips.push((strips.len() * SPAN, strip));
        rest = later;
    }
    strips.into_par_iter().with_max_len(1)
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

pub struct Square {
    pub size: usize,
    /// Column after column.
    values: Vec<f32>,
}

impl Square {
    /// A matrix with these entries on and below the diagonal, and zeros above.
    pub fn lower_from(size: usize, entry: impl Fn(usize, usize) -> f32 + Sync) -> Self {
        let mut values = vec![0.0; size * size];
        values.par_chunks_mut(TILE * size).enumerate().for_each(|(index, strip)| {
            let first = index * TILE;
            for rows in runs(first..size, TILE) {
                for (column, values) in (first..).zip(strip.chunks_exact_mut(size)) {
                    let rows = rows.start.max(column)..rows.end;
                    values[rows.clone()]
                        .iter_mut()
                        .zip(rows)
                        .for_each(|(value, row)| *value = entry(row, column));
                }
            }
        });
        Self { size, values }
    }

    pub fn view(&self) -> MatRef<'_, f32> {
        MatRef::from_column_major_slice(&self.values, self.size, self.size)
    }

    pub fn view_mut(&mut self) -> MatMut<'_, f32> {
        MatMut::from_column_major_slice_mut(&mut self.values, self.size, self.size)
    }

    pub fn column(&self, column: usize) -> &[f32] {
        &self.values[column * self.size..][..self.size]
    }

    /// The lower Cholesky factor of a matrix from [`lower_from`](Self::lower_from) and [`add_outer`].
    pub fn cholesky(mut self) -> Option<Self> {
        const BLOCK: usize = 2 * SPAN;
        let size = self.size;
        let mut scratch =
            MemBuffer::new(cholesky_in_place_scratch::<f32>(BLOCK.min(size), Par::Seq, Default::default()));
        for block in runs(0..size, BLOCK) {
            let left = self.view_mut().get_mut(block.start.., block.start..);
            let (mut corner, _, mut below, rest) = left.split_at_mut(block.len(), block.len());
            let stack = MemStack::new(&mut scratch);
            cholesky_in_place(corner.as_mut(), Default::default(), Par::Seq, stack, Default::default())
                .ok()?;
            (1..block.len())
                .for_each(|column| corner.as_mut().col_mut(column).subrows_mut(0, column).fill(0.0));
            strips(below.as_mut().transpose_mut())
                .for_each(|(_, rows)| solve_lower_triangular_in_place(corner.as_ref(), rows, Par::Seq));
            add_outer(rest, below.as_ref(), -1.0);
        }
        Some(self)
    }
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
                    let mut lower =
                        Square::lower_from(size, |row, column| f32::from(u8::from(row == column)));
                    add_outer(lower.view_mut(), vectors.as_ref(), 1.0);
                    lower.cholesky().unwrap().view().to_owned()
                })
            });
            assert!(one == three && (&one * one.transpose() - &expected).norm_max() < 1e-3, "{size}");
        }
    }

    #[test]
    fn a_matrix_that_is_not_positive_has_none() {
        let diagonal = |row: usize| if row == 290 { -1.0 } else { 1.0 };
        let matrix = Square::lower_from(300, |row, column| if row == column { diagonal(row) } else { 0.0 });
        assert!(matrix.cholesky().is_none());
    }
}
