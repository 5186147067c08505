//! Error compensation: each rounding error is pushed into the weights not yet rounded.
//!
//! With the inputs' Gram matrix `H = L Lᵀ`, a row's output error is `‖(w − q) L + c‖²`, where `c`
//! corrects for the error already in the layer's input. `L` is lower triangular, so going from the
//! last column to the first, each term of that sum depends on one new weight.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Mat, MatRef, Par};

use super::grid::Grid;
use super::panel::Panel;
use super::search::{Feedback, Groups, Lanes, MAX_GROUP, WIDTH};

/// Shares of the mean diagonal added to `H`, tried in turn until it factors.
const DAMPING: [f32; 4] = [0.01, 0.1, 1.0, 10.0];
/// Share of its own diagonal added to each input. It weakens correlations that hold only in the
/// calibration text, which the flat damping does not do for the strongest inputs.
const SHRINKAGE: f32 = 0.1;
/// The share where tokens are scarce, as for an expert: this times the inputs for each token.
const SCARCITY_SHRINKAGE: f32 = 2.0;
/// How much of the upstream error to correct. All of it would fit the calibration text's noise.
const CORRECTION: f32 = 0.5;

/// How far the correction may move a weight, as a share of the tensor's largest. A few channels of
/// the residual stream hold huge values on a few tokens, and chasing their error would swamp a row.
const MAX_MOVE: f32 = 0.5;

/// The factored inputs of layers that share them.
pub struct Solver {
    /// The column at each position. Groups stay whole; the strongest inputs come last and so are
    /// rounded first, while most weights are still free to absorb their errors.
    order: Vec<usize>,
    factor: Mat<f32>,
    feedback: Vec<Feedback>,
}

impl Solver {
    /// Reads the upper triangle of `gram`, a sum over `tokens`. `None` if the inputs were all zero or not finite.
    pub fn new(gram: MatRef<f32>, tokens: usize, group: usize) -> Option<Self> {
        let size = gram.nrows();
        let shrinkage = SHRINKAGE.max(SCARCITY_SHRINKAGE * size as f32 / tokens as f32);
        let strength = |column: usize| gram[(column, column)];
        let mean = (0..size).map(|column| f64::from(strength(column))).sum::<f64>() as f32 / size as f32;
        if !mean.is_normal() {
            return None;
        }
        let mut groups: Vec<Vec<usize>> =
            (0..size).step_by(group).map(|first| (first..first + group).collect()).collect();
        groups.iter_mut().for_each(|group| group.sort_by(|&a, &b| strength(a).total_cmp(&strength(b))));
        groups.sort_by(|a, b| strength(a[group - 1]).total_cmp(&strength(b[group - 1])));
        let order = groups.concat();

        let factor = DAMPING.into_iter().find_map(|damping| {
            let mut matrix = Mat::from_fn(size, size, |row, column| {
                if row < column {
                    return 0.0;
                }
                let (a, b) = (order[row], order[column]);
                gram[(a.min(b), a.max(b))]
                    + if a == b { damping * mean + shrinkage * strength(a) } else { 0.0 }
            });
            let mut scratch =
                MemBuffer::new(cholesky_in_place_scratch::<f32>(size, Par::Seq, Default::default()));
            let factored = cholesky_in_place(
                matrix.as_mut(),
                Default::default(),
                Par::Seq,
                MemStack::new(&mut scratch),
                Default::default(),
            );
            factored.ok().map(|_| matrix)
        })?;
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
        Some(Self { order, factor, feedback })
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
        let weights = in_order(&|lane, column| panel.values[lane * columns + column]);

        let mut pull = in_order(&|lane, column| CORRECTION * gain * drift[(column, lane)]);
        solve_lower_triangular_in_place(self.factor.as_ref(), pull.as_mut().transpose_mut(), Par::Seq);
        self.restrain(&mut pull, MAX_MOVE * peak);
        self.round_groups(panel, weights, pull);
    }

    /// Shrinks each row's correction until it moves no weight by more than `limit`.
    fn restrain(&self, pull: &mut Mat<f32>, limit: f32) {
        let mut moves = pull.clone();
        solve_upper_triangular_in_place(self.factor.transpose(), moves.as_mut().transpose_mut(), Par::Seq);
        let mut largest = [0.0_f32; WIDTH];
        for column in 0..moves.ncols() {
            largest
                .iter_mut()
                .zip(moves.col_as_slice(column))
                .for_each(|(largest, step)| *largest = largest.max(step.abs()));
        }
        let shares = largest.map(|largest| if largest > limit { limit / largest } else { 1.0 });
        for column in 0..pull.ncols() {
            pull.col_as_slice_mut(column).iter_mut().zip(shares).for_each(|(pull, share)| *pull *= share);
        }
    }

    /// `weights` turns into the rounding errors group by group, and `pull`, which starts as `c`, gathers them.
    fn round_groups<G: Grid>(&self, panel: &mut Panel<G>, mut weights: Mat<f32>, mut pull: Mat<f32>) {
        let size = self.order.len();
        let [mut targets, mut moves]: [Groups; 2] = [[[0.0; WIDTH]; MAX_GROUP]; 2];
        for (group, feedback) in self.feedback.iter().enumerate().rev() {
            let (first, end) = (group * G::GROUP, (group + 1) * G::GROUP);
            let (done, coupling) =
                (weights.subcols(end, size - end), self.factor.submatrix(end, first, size - end, G::GROUP));
            let mut pull = pull.subcols_mut(first, G::GROUP);
            matmul(pull.rb_mut(), Accum::Add, done, coupling, 1.0, Par::Seq);

            // The group's best values if it did not have to be rounded.
            for index in (0..G::GROUP).rev() {
                let gain = 1.0 / self.factor[(first + index, first + index)];
                let mut moved: Lanes = std::array::from_fn(|lane| pull.rb()[(lane, index)] * gain);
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

    fn compensated(inputs: &Mat<f32>, tensor: &Tensor, encoding: Encoding, drift: &Mat<f32>) -> Tensor {
        let solver =
            Solver::new((inputs.transpose() * inputs).as_ref(), TOKENS, group_size(encoding).unwrap())
                .unwrap();
        round(tensor, encoding, None, Guide::Compensated(&solver, drift.as_ref())).unwrap()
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
            assert!(Solver::new(Mat::from_fn(16, 16, |_, _| value).as_ref(), 16, 16).is_none());
        }
    }
}
