//! Error compensation: each rounding error is pushed into the weights not yet rounded.
//!
//! With the inputs' Gram matrix `H = L Lᵀ`, a row's output error is `‖(w − q) L‖²`, where `w` is
//! already corrected for the error in the layer's input. `L` is lower triangular, so going from the
//! last column to the first, each term of that sum depends on one new weight.

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{Accum, Mat, MatRef, Par};

use super::descent::Descent;
use super::feedback::Feedback;
use super::grid::Grid;
use super::inputs::{Inputs, cholesky, mirrored};
use super::panel::Panel;
use super::search::{Groups, MAX_GROUP, SPAN, WIDTH};

/// How far the correction may move a weight, as a share of the tensor's largest. A few channels of
/// the residual stream hold huge values on a few tokens, and chasing their error would swamp a row.
const MAX_MOVE: f32 = 0.5;

/// Each costs about twice the first rounding, and gains half as much as the one before.
const DESCENT_PASSES: usize = 3;

/// The factored inputs of layers that share them.
pub struct Solver {
    /// The column at each position. Groups stay whole; the strongest inputs come last and so are
    /// rounded first, while most weights are still free to absorb their errors.
    order: Vec<usize>,
    factor: Mat<f32>,
    /// The factor under the much stronger damping that the correction needs.
    regression: Mat<f32>,
    /// What both factors' matrices were divided by.
    mean: f32,
    feedback: Vec<Feedback>,
    descent: Descent,
}

impl Solver {
    /// `None` if the inputs were all zero or not finite.
    pub fn new(inputs: Inputs, group: usize) -> Option<Self> {
        let (strengths, mean) = (inputs.strengths(), inputs.mean_diagonal());
        if !mean.is_normal() || !strengths.iter().all(|strength| strength.is_finite()) {
            return None;
        }
        let (size, strength) = (strengths.len(), |column: usize| strengths[column]);
        let mut groups: Vec<Vec<usize>> =
            (0..size).step_by(group).map(|first| (first..first + group).collect()).collect();
        groups.iter_mut().for_each(|group| group.sort_by(|&a, &b| strength(a).total_cmp(&strength(b))));
        groups.sort_by(|a, b| strength(a[group - 1]).total_cmp(&strength(b[group - 1])));
        let order = groups.concat();

        let with_descent = |lower: Mat<f32>| Some((Descent::new(mirrored(&lower), group)?, cholesky(lower)?));
        let (factors, regression) = rayon::join(
            || inputs.factored(&order, inputs.feedback_damping(), with_descent),
            || inputs.factored(&order, inputs.regression_damping(), cholesky),
        );
        let ((descent, factor), regression) = (factors?, regression?);
        let feedback_of = |first: usize| Feedback::of_factor(factor.submatrix(first, first, group, group));
        let feedback = (0..size).step_by(group).map(feedback_of).collect();
        Some(Self { order, factor, regression, mean, feedback, descent })
    }

    /// The weights to approximate, in the solver's order. `rows` are the panel's, among the drift's columns.
    /// The panel and `peak` are already times `gain`.
    pub(super) fn corrected<G: Grid>(
        &self,
        panel: &Panel<G>,
        (drift, rows): (MatRef<f32>, &[usize]),
        gain: f32,
        peak: f32,
    ) -> Mat<f32> {
        let columns = panel.columns;
        assert_eq!(self.feedback.len() * G::GROUP, columns);
        let in_order =
            |value: &dyn Fn(usize, usize) -> f32| {
                Mat::from_fn(WIDTH, columns, |lane, at| {
                    if lane < rows.len() { value(lane, self.order[at]) } else { 0.0 }
                })
            };
        let mut weights = in_order(&|lane, column| panel.values[lane * columns + column]);
        let drift = in_order(&|lane, column| drift[(column, rows[lane])] / self.mean * gain);
        self.correct(&mut weights, drift, MAX_MOVE * peak);
        weights
    }

    /// Returns the errors: `weights` less their rounded values.
    pub(super) fn round<G: Grid>(&self, panel: &mut Panel<G>, weights: &Mat<f32>) -> Mat<f32> {
        let mut errors = self.round_groups(panel, weights.clone());
        for _ in 0..DESCENT_PASSES {
            self.descent.improve(panel, &self.order, weights, &mut errors);
        }
        errors
    }

    /// Regresses the error from upstream on the inputs. No row's weights move by more than `limit`.
    fn correct(&self, weights: &mut Mat<f32>, mut moves: Mat<f32>, limit: f32) {
        solve_lower_triangular_in_place(self.regression.as_ref(), moves.as_mut().transpose_mut(), Par::Seq);
        solve_upper_triangular_in_place(
            self.regression.transpose(),
            moves.as_mut().transpose_mut(),
            Par::Seq,
        );
        let mut largest = [0.0_f32; WIDTH];
        for column in 0..moves.ncols() {
            largest
                .iter_mut()
                .zip(moves.col_as_slice(column))
                .for_each(|(largest, step)| *largest = largest.max(step.abs()));
        }
        let shares = largest.map(|largest| if largest > limit { limit / largest } else { 1.0 });
        for column in 0..moves.ncols() {
            let steps = moves.col_as_slice(column).iter().zip(shares);
            weights
                .col_as_slice_mut(column)
                .iter_mut()
                .zip(steps)
                .for_each(|(weight, (step, share))| *weight += step * share);
        }
    }

    /// `weights` turns into the rounding errors group by group.
    fn round_groups<G: Grid>(&self, panel: &mut Panel<G>, mut weights: Mat<f32>) -> Mat<f32> {
        let (size, mut pulls) = (self.order.len(), Mat::zeros(WIDTH, SPAN));
        let mut targets: Groups = [[0.0; WIDTH]; MAX_GROUP];
        for start in (0..size).step_by(SPAN).rev() {
            let span = SPAN.min(size - start);
            let done = size - start - span;
            let coupling = self.factor.submatrix(start + span, start, done, span);
            matmul(
                pulls.subcols_mut(0, span),
                Accum::Replace,
                weights.subcols(start + span, done),
                coupling,
                1.0,
                Par::Seq,
            );
            for offset in (0..span).step_by(G::GROUP).rev() {
                let (first, feedback) = (start + offset, &self.feedback[(start + offset) / G::GROUP]);
                // The group's best values if it did not have to be rounded.
                for (index, moves) in targets[..G::GROUP].iter_mut().enumerate() {
                    let (pulls, gain) = (
                        pulls.col_as_slice(offset + index),
                        1.0 / self.factor[(first + index, first + index)],
                    );
                    *moves = std::array::from_fn(|lane| pulls[lane] * gain);
                }
                feedback.uncarry::<G>(&mut targets);
                for (index, targets) in targets[..G::GROUP].iter_mut().enumerate() {
                    let weights = weights.col_as_slice(first + index);
                    targets.iter_mut().zip(weights).for_each(|(target, weight)| *target += weight);
                }

                let found = panel.round(&self.order[first..first + G::GROUP], &targets, feedback);
                for index in 0..G::GROUP {
                    let errors = weights.col_as_slice_mut(first + index).iter_mut();
                    errors.enumerate().for_each(|(lane, error)| *error -= found.value(index, lane));
                }
                let coupling = self.factor.submatrix(first, start, G::GROUP, offset);
                matmul(
                    pulls.subcols_mut(0, offset),
                    Accum::Add,
                    weights.subcols(first, G::GROUP),
                    coupling,
                    1.0,
                    Par::Seq,
                );
            }
        }
        weights
    }
}

#[cfg(test)]
mod tests;
