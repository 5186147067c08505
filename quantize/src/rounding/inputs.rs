//! What the solver is told of a layer's inputs, and the damped factors that it takes from them.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::triangular;
use faer::linalg::matmul::triangular::BlockStructure::{Rectangular, TriangularLower};
use faer::{Accum, Mat, MatRef, Par};

/// Shares of the mean diagonal added besides, tried in turn until the matrix factors.
const FALLBACKS: [f32; 4] = [0.01, 0.1, 1.0, 10.0];
/// Share of its own diagonal added to the first tokens' part, which is much the same in any text.
const FIRST_SHRINKAGE: f32 = 0.01;
/// The most that first tokens may outweigh the rest. Past that, every weight would be bent to serve them.
const MAX_FIRST_SHARE: f32 = 4.0;

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    /// A sum over `tokens`, of which only the upper triangle is read.
    pub gram: MatRef<'a, f32>,
    /// A row for each first token. They join after damping, in which they could drown the rest.
    pub firsts: MatRef<'a, f32>,
    pub tokens: usize,
    pub adds_to_stream: bool,
}

/// What is added to each entry of the diagonal.
#[derive(Clone, Copy)]
pub struct Damping {
    /// A share of the mean entry.
    flat: f32,
    /// A share of the entry itself, which weakens chance correlations of the strongest inputs too.
    own: f32,
}

impl Inputs<'_> {
    fn scarcity(&self) -> f32 {
        self.gram.nrows() as f32 / self.tokens as f32
    }

    /// For pushing rounding errors into other weights.
    pub(super) fn feedback_damping(&self) -> Damping {
        Damping { flat: 0.04, own: (2.0 * self.scarcity()).max(0.15) }
    }

    /// For regressing the error from upstream on the inputs. They explain only a few percent of the
    /// stream's error, or twice that of their own, and with a weaker ridge the rest is fitted as noise.
    pub(super) fn regression_damping(&self) -> Damping {
        let ridge = self.scarcity() * if self.adds_to_stream { 32.0 } else { 16.0 };
        Damping { flat: 0.75 * ridge, own: 0.25 * ridge }
    }

    pub(super) fn mean_diagonal(&self) -> f32 {
        let sum: f64 = self.gram.diagonal().column_vector().iter().copied().map(f64::from).sum();
        sum as f32 / self.gram.nrows() as f32
    }

    /// Each input's sum of squares.
    pub(super) fn strengths(&self) -> Vec<f32> {
        (0..self.gram.nrows())
            .map(|input| self.gram[(input, input)] + self.firsts.col(input).squared_norm_l2())
            .collect()
    }

    /// The lower triangle of the damped Gram matrix over its mean diagonal, with the inputs in this order.
    fn damped(&self, order: &[usize], Damping { flat, own }: Damping) -> Mat<f32> {
        let size = order.len();
        let mean = self.mean_diagonal();
        let gain = ((MAX_FIRST_SHARE * size as f32).sqrt() / self.firsts.norm_l2()).min(1.0 / mean.sqrt());
        let firsts =
            Mat::from_fn(size, self.firsts.nrows(), |at, token| gain * self.firsts[(token, order[at])]);
        let entry = |row: usize, column: usize| match (order[row], order[column]) {
            _ if row < column => 0.0,
            (a, b) if a != b => self.gram[(a.min(b), a.max(b))] / mean,
            (a, _) => {
                (1.0 + own) * self.gram[(a, a)] / mean
                    + flat
                    + FIRST_SHRINKAGE * firsts.row(row).squared_norm_l2()
            }
        };
        let mut matrix = Mat::from_fn(size, size, entry);
        triangular::matmul(
            matrix.as_mut(),
            TriangularLower,
            Accum::Add,
            &firsts,
            Rectangular,
            firsts.transpose(),
            Rectangular,
            1.0,
            Par::Seq,
        );
        matrix
    }

    /// What `factor` makes of the first of ever more damped matrices that it accepts.
    pub(super) fn factored<T>(
        &self,
        order: &[usize],
        Damping { flat, own }: Damping,
        factor: impl Fn(Mat<f32>) -> Option<T>,
    ) -> Option<T> {
        FALLBACKS
            .into_iter()
            .find_map(|fallback| factor(self.damped(order, Damping { flat: flat + fallback, own })))
    }
}

/// The lower factor of a matrix, of which only the lower triangle is read.
pub(super) fn cholesky(mut matrix: Mat<f32>) -> Option<Mat<f32>> {
    let mut scratch =
        MemBuffer::new(cholesky_in_place_scratch::<f32>(matrix.nrows(), Par::Seq, Default::default()));
    let stack = MemStack::new(&mut scratch);
    cholesky_in_place(matrix.as_mut(), Default::default(), Par::Seq, stack, Default::default()).ok()?;
    Some(matrix)
}

/// The symmetric matrix with this lower triangle.
pub(super) fn mirrored(lower: &Mat<f32>) -> Mat<f32> {
    const TILE: usize = 64;
    let size = lower.nrows();
    let mut whole = lower.clone();
    for first in (0..size).step_by(TILE) {
        for column in first..size {
            let rows = first..column.min(first + TILE);
            rows.for_each(|row| whole[(row, column)] = lower[(column, row)]);
        }
    }
    whole
}
