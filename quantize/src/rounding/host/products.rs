//! Products of panels with a square matrix.

use std::ops::Range;

use denforge_kernels::rounding::{SPAN, runs};
use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};

use crate::rounding::numbers::{Lanes, WIDTH};

/// So many rows of a span stay in the level 2 cache, from one panel to the next.
const DEPTH: usize = 512;
/// Lanes are multiplied in whole vectors.
const VECTOR: usize = 16;

/// The first `rows` lanes, and perhaps some more.
pub fn matrix(columns: &[Lanes], rows: usize) -> MatRef<'_, f32> {
    MatRef::from_column_major_slice(columns.as_flattened(), WIDTH, columns.len())
        .subrows(0, rows.next_multiple_of(VECTOR))
}

pub fn matrix_mut(columns: &mut [Lanes], rows: usize) -> MatMut<'_, f32> {
    let count = columns.len();
    MatMut::from_column_major_slice_mut(columns.as_flattened_mut(), WIDTH, count)
        .subrows_mut(0, rows.next_multiple_of(VECTOR))
}

/// One panel's side of a product, and the sums that it is added to.
pub struct Pull<'a> {
    pub rows: usize,
    pub known: &'a [Lanes],
    pub sums: &'a mut [Lanes],
}

/// Holds a copy of some entries.
#[derive(Default)]
pub struct Products {
    block: Vec<f32>,
}

impl Products {
    /// Adds to each panel's sums `sign` times its known columns times the entries, which are a span wide at most.
    pub fn add(&mut self, pulls: &mut [Pull], entries: MatRef<f32>, sign: f32) {
        for known in runs(0..entries.nrows(), DEPTH) {
            let block = self.near(entries, known.clone());
            for Pull { rows, known: values, sums } in pulls.iter_mut() {
                let values = matrix(&values[known.clone()], *rows);
                matmul(matrix_mut(sums, *rows), Accum::Add, values, block, sign, Par::Seq);
            }
        }
    }

    /// Some rows of the entries. Rows that lie far apart would miss the caches at each step, so they are copied.
    fn near<'a>(&'a mut self, entries: MatRef<'a, f32>, rows: Range<usize>) -> MatRef<'a, f32> {
        /// Keeps the rows out of each other's sets of the cache.
        const PITCH: usize = SPAN + VECTOR;
        let block = entries.get(rows, ..);
        let Some(block) = block.try_as_row_major() else { return block };
        self.block.resize(self.block.len().max(block.nrows() * PITCH), 0.0);
        for (copy, row) in self.block.chunks_exact_mut(PITCH).zip(block.row_iter()) {
            copy[..block.ncols()].copy_from_slice(row.as_slice());
        }
        MatRef::from_row_major_slice_with_stride(&self.block, block.nrows(), block.ncols(), PITCH)
    }
}
