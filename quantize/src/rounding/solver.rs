//! Error compensation: each rounding error is pushed into the weights not yet rounded.
//!
//! With the inputs' Gram matrix `H = L Lᵀ`, a row's output error is `‖(w − q) L‖²`, where `w` is
//! already corrected for the error in the layer's input. `L` is lower triangular, so going from the
//! last column to the first, each term of that sum depends on one new weight.

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{Accum, Mat, MatRef, Par};

use super::grid::Grid;
use super::inputs::Inputs;
use super::panel::Panel;
use super::search::{Feedback, Groups, Lanes, MAX_GROUP, WIDTH};

/// How far the correction may move a weight, as a share of the tensor's largest. A few channels of
/// the residual stream hold huge values on a few tokens, and chasing their error would swamp a row.
const MAX_MOVE: f32 = 0.5;

/// The factored inputs of layers that share them.
pub struct Solver {
    /// The column at each position. Groups stay whole; the strongest inputs come last and so are
    /// rounded first, while most weights are still free to absorb their errors.
    order: Vec<usize>,
    factor: Mat<f32>,
    /// The factor under the much stronger damping that the correction needs.
    regression: Mat<f32>,
    feedback: Vec<Feedback>,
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

        let (factor, regression) = rayon::join(
            || inputs.factor(&order, inputs.feedback_damping()),
            || inputs.factor(&order, inputs.regression_damping()),
        );
        let (factor, regression) = (factor?, regression?);
        let feedback_of = |first: usize| {
            let block = factor.submatrix(first, first, group, group);
            let carry = |i: usize| {
                std::array::from_fn(|j| if j < i && i < group { block[(i, j)] / block[(j, j)] } else { 0.0 })
            };
            Feedback {
                cost: std::array::from_fn(|j| if j < group { block[(j, j)].powi(2) / mean } else { 0.0 }),
                carry: Some(Box::new(std::array::from_fn(carry))),
            }
        };
        let feedback = (0..size).step_by(group).map(feedback_of).collect();
        Some(Self { order, factor, regression, feedback })
    }

    /// `drift` has a column for each of the panel's rows. The panel and `peak` are already times `gain`.
    pub(super) fn round<G: Grid>(&self, panel: &mut Panel<G>, drift: MatRef<f32>, gain: f32, peak: f32) {
        let (columns, rows) = (panel.columns, drift.ncols());
        assert_eq!(self.feedback.len() * G::GROUP, columns);
        let in_order = |value: &dyn Fn(usize, usize) -> f32| {
            Mat::from_fn(
                WIDTH,
                columns,
                |lane, at| if lane < rows { value(lane, self.order[at]) } else { 0.0 },
            )
        };
        let mut weights = in_order(&|lane, column| panel.values[lane * columns + column]);
        self.correct(&mut weights, in_order(&|lane, column| gain * drift[(column, lane)]), MAX_MOVE * peak);
        self.round_groups(panel, weights);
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
    fn round_groups<G: Grid>(&self, panel: &mut Panel<G>, mut weights: Mat<f32>) {
        let (size, mut pull) = (self.order.len(), Mat::zeros(WIDTH, G::GROUP));
        let [mut targets, mut moves]: [Groups; 2] = [[[0.0; WIDTH]; MAX_GROUP]; 2];
        for (group, feedback) in self.feedback.iter().enumerate().rev() {
            let (first, end) = (group * G::GROUP, (group + 1) * G::GROUP);
            let (done, coupling) =
                (weights.subcols(end, size - end), self.factor.submatrix(end, first, size - end, G::GROUP));
            matmul(&mut pull, Accum::Replace, done, coupling, 1.0, Par::Seq);

            // The group's best values if it did not have to be rounded.
            for index in (0..G::GROUP).rev() {
                let gain = 1.0 / self.factor[(first + index, first + index)];
                let mut moved: Lanes = std::array::from_fn(|lane| pull[(lane, index)] * gain);
                for (moves, carry) in moves
                    .iter()
                    .zip(feedback.carry.iter().flat_map(|carry| carry.iter()))
                    .take(G::GROUP)
                    .skip(index + 1)
                {
                    moved.iter_mut().zip(moves).for_each(|(moved, earlier)| *moved -= earlier * carry[index]);
                }
                let original = weights.col_as_slice(first + index);
                (targets[index], moves[index]) =
                    (std::array::from_fn(|lane| original[lane] + moved[lane]), moved);
            }

            let found = panel.round(&self.order[first..end], &targets, feedback);
            for index in 0..G::GROUP {
                let errors = weights.col_as_slice_mut(first + index).iter_mut();
                errors.enumerate().for_each(|(lane, error)| *error -= found.value(index, lane));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use denforge_formats::{Encoding, Tensor};

    use crate::rounding::{Guide, group_size, peak, round};

    const INPUTS: usize = 256;
    const TOKENS: usize = 6000;
    const OUTPUTS: usize = 70;

    /// Correlated inputs of uneven strength, with channels that never fire, and weights as `inputs × outputs`.
    fn problem() -> (Mat<f32>, Mat<f32>, Tensor) {
        let mut random = fastrand::Rng::with_seed(1);
        let mut noise = |rows, columns| Mat::from_fn(rows, columns, |_, _| random.f32() + random.f32() - 1.0);
        let mixed = noise(TOKENS, 40) * noise(40, INPUTS) + noise(TOKENS, INPUTS);
        let inputs =
            Mat::from_fn(TOKENS, INPUTS, |token, channel| mixed[(token, channel)] * (channel % 7) as f32);
        let weights = noise(INPUTS, OUTPUTS);
        let values: Vec<f32> = (0..OUTPUTS).flat_map(|row| weights.col_as_slice(row).to_vec()).collect();
        (inputs, weights, Tensor::from_f32(vec![OUTPUTS, INPUTS], &values).unwrap())
    }

    fn miss(inputs: &Mat<f32>, encoded: &Tensor, wanted: &Mat<f32>) -> f32 {
        (inputs * MatRef::from_column_major_slice(&encoded.to_f32(), INPUTS, OUTPUTS) - wanted)
            .squared_norm_l2()
    }

    fn solver(inputs: MatRef<f32>, firsts: usize, group: usize) -> Option<Solver> {
        let (firsts, rest) = inputs.split_at_row(firsts);
        let gram = rest.transpose() * rest;
        Solver::new(
            Inputs { gram: gram.as_ref(), firsts, tokens: rest.nrows(), adds_to_stream: false },
            group,
        )
    }

    fn compensated(inputs: &Mat<f32>, tensor: &Tensor, encoding: Encoding, drift: &Mat<f32>) -> Tensor {
        let solver = solver(inputs.as_ref(), 1, group_size(encoding).unwrap()).unwrap();
        round(tensor, encoding, None, Guide::Compensated(&solver, drift.as_ref())).unwrap()
    }

    #[test]
    fn a_huge_first_token_does_not_spoil_the_others() {
        let (inputs, weights, tensor) = problem();
        let (wanted, mut with_huge) = (&inputs * &weights, inputs.clone());
        with_huge[(0, 5)] = 1e6;
        let drift = Mat::zeros(INPUTS, OUTPUTS);
        let [apart, among] = [1, 0].map(|firsts| {
            let solver = solver(with_huge.as_ref(), firsts, 16).unwrap();
            let guide = Guide::Compensated(&solver, drift.as_ref());
            miss(&inputs, &round(&tensor, Encoding::NVFP4, None, guide).unwrap(), &wanted)
        });
        assert!(apart < 0.5 * among, "{apart}, {among}");
    }

    #[test]
    fn compensation_at_least_halves_the_output_error_of_every_type() {
        let (inputs, weights, tensor) = problem();
        let wanted = &inputs * &weights;
        let importance: Vec<f32> = inputs.col_iter().map(|column| column.squared_norm_l2()).collect();
        for encoding in Encoding::SUPPORTED.into_iter().filter(|&encoding| group_size(encoding).is_some()) {
            let [plain, weighted] = [Guide::Nothing, Guide::Importance(&importance)]
                .map(|guide| miss(&inputs, &round(&tensor, encoding, None, guide).unwrap(), &wanted));
            let best = miss(
                &inputs,
                &compensated(&inputs, &tensor, encoding, &Mat::zeros(INPUTS, OUTPUTS)),
                &wanted,
            );
            assert!(best < 0.5 * plain && weighted < plain, "{encoding}: {plain}, {weighted}, {best}");
        }
    }

    #[test]
    fn drift_pulls_the_outputs_towards_the_sources() {
        let (inputs, weights, tensor) = problem();
        // As if the inputs had shrunk upstream.
        let wanted = &inputs * &weights * 1.3;
        let drift = inputs.transpose() * (&wanted - &inputs * &weights);
        let [with, without] = [drift, Mat::zeros(INPUTS, OUTPUTS)]
            .map(|drift| compensated(&inputs, &tensor, Encoding::NVFP4, &drift));
        assert!(miss(&inputs, &with, &wanted) < 0.4 * miss(&inputs, &without, &wanted));
    }

    #[test]
    fn a_huge_drift_cannot_swamp_the_weights() {
        let (inputs, weights, tensor) = problem();
        let drift = inputs.transpose() * &inputs * &weights * -1000.0;
        let encoded = compensated(&inputs, &tensor, Encoding::NVFP4, &drift).to_f32();
        assert!(
            encoded
                .iter()
                .zip(tensor.to_f32())
                .all(|(a, b)| (a - b).abs() < (MAX_MOVE + 0.5) * peak(&tensor))
        );
    }

    #[test]
    fn inputs_that_are_zero_or_not_finite_give_no_solver() {
        for value in [0.0, f32::NAN, f32::INFINITY] {
            assert!(solver(Mat::from_fn(16, 16, |_, _| value).as_ref(), 1, 16).is_none());
        }
    }
}
