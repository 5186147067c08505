//! What the solver is told of a layer's inputs, and the damped factors that it takes from them.

use denforge_kernels::rounding::Square;
use faer::{Mat, MatRef};

use super::factor::{add_outer, lower_from, view_mut};
use crate::tuning::{Damping, Tuning};

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    /// A sum over `tokens`, of which only the upper triangle is read.
    pub gram: MatRef<'a, f32>,
    /// A row for each first token. They join after damping, in which they could drown the rest.
    pub firsts: MatRef<'a, f32>,
    pub tokens: usize,
    pub damping: Damping,
}

impl Inputs<'_> {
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
    fn damped(&self, order: &[usize], fallback: f32) -> Square {
        let size = order.len();
        let scarcity = size as f32 / self.tokens as f32;
        let Damping { flat, own } = self.damping;
        let flat = flat[0] + flat[1] * scarcity + fallback;
        let own = own[0].max(own[1] * scarcity);
        let mean = self.mean_diagonal();
        let gain =
            ((Tuning::MAX_FIRST_SHARE * size as f32).sqrt() / self.firsts.norm_l2()).min(1.0 / mean.sqrt());
        let firsts =
            Mat::from_fn(size, self.firsts.nrows(), |at, token| gain * self.firsts[(token, order[at])]);
        let entry = |row: usize, column: usize| match (order[row], order[column]) {
            (a, b) if a != b => self.gram[(a.min(b), a.max(b))] / mean,
            (a, _) => {
                (1.0 + own) * self.gram[(a, a)] / mean
                    + flat
                    + Tuning::FIRST_SHRINKAGE * firsts.row(row).squared_norm_l2()
            }
        };
        let mut matrix = lower_from(size, entry);
        add_outer(view_mut(&mut matrix), firsts.as_ref(), 1.0);
        matrix
    }

    /// What `factor` makes of the first of ever more damped matrices that it accepts.
    pub(super) fn factored<T>(&self, order: &[usize], factor: impl Fn(Square) -> Option<T>) -> Option<T> {
        Tuning::FALLBACKS.into_iter().find_map(|fallback| factor(self.damped(order, fallback)))
    }
}
