//! What the solver is told of a layer's inputs, and the damped factors that it takes from them.

use denforge_kernels::rounding::Square;
use faer::{Mat, MatRef};

use super::factor::{add_outer, lower_from, view_mut};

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
    pub kind: InputKind,
}

/// Which layer the inputs are for. That decides how far their statistics can be trusted on other texts.
#[derive(Clone, Copy, PartialEq)]
pub enum InputKind {
    Plain,
    /// For a layer that adds to the residual stream.
    Joining,
    /// For attention's values, partly averaged.
    Averaged,
    /// For an expert's gate and up.
    Expert,
    /// For an expert's down.
    ExpertHidden,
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
        let scarcity = self.scarcity();
        let own = (2.0 * scarcity).max(0.15);
        match self.kind {
            InputKind::Plain | InputKind::Joining => Damping { flat: 0.04, own },
            InputKind::Averaged => Damping { flat: 0.0, own: scarcity.max(0.05) },
            InputKind::Expert => Damping { flat: 0.2, own },
            // A neuron that slept through calibration may be the one that another text wakes.
            InputKind::ExpertHidden => Damping { flat: 1.0 + 2.0 * scarcity, own },
        }
    }

    /// For regressing the error from upstream on the inputs. They explain only a few percent of the
    /// stream's error, or twice that of their own, and with a weaker ridge the rest is fitted as noise.
    pub(super) fn regression_damping(&self) -> Damping {
        let ridge = self.scarcity() * if self.kind == InputKind::Joining { 32.0 } else { 16.0 };
        Damping { flat: 0.75 * ridge, own: 0.25 * ridge }
    }

    /// Each pass costs about twice the first rounding, and gains half as much as the one before. Experts
    /// have most of the weights, and statistics too rough to be worth fitting closely.
    pub(super) fn descent_passes(&self) -> usize {
        if matches!(self.kind, InputKind::Expert | InputKind::ExpertHidden) { 1 } else { 3 }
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
    fn damped(&self, order: &[usize], Damping { flat, own }: Damping) -> Square {
        let size = order.len();
        let mean = self.mean_diagonal();
        let gain = ((MAX_FIRST_SHARE * size as f32).sqrt() / self.firsts.norm_l2()).min(1.0 / mean.sqrt());
        let firsts =
            Mat::from_fn(size, self.firsts.nrows(), |at, token| gain * self.firsts[(token, order[at])]);
        let entry = |row: usize, column: usize| match (order[row], order[column]) {
            (a, b) if a != b => self.gram[(a.min(b), a.max(b))] / mean,
            (a, _) => {
                (1.0 + own) * self.gram[(a, a)] / mean
                    + flat
                    + FIRST_SHRINKAGE * firsts.row(row).squared_norm_l2()
            }
        };
        let mut matrix = lower_from(size, entry);
        add_outer(view_mut(&mut matrix), firsts.as_ref(), 1.0);
        matrix
    }

    /// What `factor` makes of the first of ever more damped matrices that it accepts.
    pub(super) fn factored<T>(
        &self,
        order: &[usize],
        Damping { flat, own }: Damping,
        factor: impl Fn(Square) -> Option<T>,
    ) -> Option<T> {
        FALLBACKS
            .into_iter()
            .find_map(|fallback| factor(self.damped(order, Damping { flat: flat + fallback, own })))
    }
}
