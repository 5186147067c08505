//! Error compensation: each rounding error is pushed into the weights not yet rounded.
//!
//! With the inputs' Gram matrix `H = L Lᵀ`, a row's output error is `‖(w − q) L‖²`, where `w` is
//! already corrected for the error in the layer's input. `L` is lower triangular, so going from the
//! last column to the first, each term of that sum depends on one new weight.

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{Accum, Mat, MatRef, Par};

use super::descent::Descent;
use super::factor::{cholesky, mirrored};
use super::feedback::Feedback;
use super::grid::Grid;
use super::inputs::Inputs;
use super::panel::Panel;
use super::search::{Groups, MAX_GROUP, SPAN, WIDTH};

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
    /// What the regression's matrix was divided by.
    mean: f32,
    feedback: Vec<Feedback>,
    descent: Descent,
    descent_passes: usize,
}

impl Solver {
    /// `None` if the inputs were all zero or not finite.
    pub fn new(inputs: Inputs, group: usize) -> Option<Self> {
        Self::felt_on(inputs, inputs, group)
    }

    /// The error from upstream is regressed on `inputs`, and that of rounding is judged on `felt`.
    pub fn felt_on(inputs: Inputs, felt: Inputs, group: usize) -> Option<Self> {
        let strengths = felt.strengths();
        let mean = inputs.mean_diagonal();
        if !mean.is_normal() || !strengths.iter().all(|strength| strength.is_finite()) {
            return None;
        }
        let size = strengths.len();
        let strength = |column: usize| strengths[column];
        let mut groups: Vec<Vec<usize>> =
            (0..size).step_by(group).map(|first| (first..first + group).collect()).collect();
        groups.iter_mut().for_each(|group| group.sort_by(|&a, &b| strength(a).total_cmp(&strength(b))));
        groups.sort_by(|a, b| strength(a[group - 1]).total_cmp(&strength(b[group - 1])));
        let order = groups.concat();

        let with_descent = |lower: Mat<f32>| Some((Descent::new(mirrored(&lower), group)?, cholesky(lower)?));
        let (factors, regression) = rayon::join(
            || felt.factored(&order, felt.feedback_damping(), with_descent),
            || inputs.factored(&order, inputs.regression_damping(), cholesky),
        );
        let (descent, factor) = factors?;
        let regression = regression?;
        let feedback_of = |first: usize| Feedback::of_factor(factor.submatrix(first, first, group, group));
        let feedback = (0..size).step_by(group).map(feedback_of).collect();
        Some(Self {
            order,
            factor,
            regression,
            mean,
            feedback,
            descent,
            descent_passes: inputs.descent_passes(),
        })
    }

    /// The weights to approximate, in the solver's order. `rows` are the panel's, among the drift's columns.
    /// The panel and `peak` are already times `gain`.
    pub(super) fn corrected<G: Grid>(
        &self,
        panel: &Panel<G>,
        drift: MatRef<f32>,
        rows: &[usize],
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
        for _ in 0..self.descent_passes {
            self.descent.improve(panel, &self.order, weights, &mut errors);
        }
        errors
    }

    /// Regresses the error from upstream on the inputs. No row's weights move by more than `limit`.
    fn correct(&self, weights: &mut Mat<f32>, mut moves: Mat<f32>, limit: f32) {
        solve_lower_triangular_in_place(self.regression.as_ref(), moves.as_mut().transpose_mut(), Par::Seq);
        let upper = self.regression.transpose();
        solve_upper_triangular_in_place(upper, moves.as_mut().transpose_mut(), Par::Seq);
        let mut largest = [0.0_f32; WIDTH];
        for column in 0..moves.ncols() {
            for (largest, step) in largest.iter_mut().zip(moves.col_as_slice(column)) {
                *largest = largest.max(step.abs());
            }
        }
        let shares = largest.map(|largest| if largest > limit { limit / largest } else { 1.0 });
        for column in 0..moves.ncols() {
            let steps = moves.col_as_slice(column).iter().zip(shares);
            for (weight, (step, share)) in weights.col_as_slice_mut(column).iter_mut().zip(steps) {
                *weight += step * share;
            }
        }
    }

    /// `weights` turns into the rounding errors group by group.
    fn round_groups<G: Grid>(&self, panel: &mut Panel<G>, mut weights: Mat<f32>) -> Mat<f32> {
        let size = self.order.len();
        let mut pulls = Mat::zeros(WIDTH, SPAN);
        let mut targets: Groups = [[0.0; WIDTH]; MAX_GROUP];
        for start in (0..size).step_by(SPAN).rev() {
            let span = SPAN.min(size - start);
            let done = size - start - span;
            let coupling = self.factor.submatrix(start + span, start, done, span);
            let errors = weights.subcols(start + span, done);
            matmul(pulls.subcols_mut(0, span), Accum::Replace, errors, coupling, 1.0, Par::Seq);
            for offset in (0..span).step_by(G::GROUP).rev() {
                let first = start + offset;
                let feedback = &self.feedback[first / G::GROUP];
                // The group's best values if it did not have to be rounded.
                for (index, moves) in targets[..G::GROUP].iter_mut().enumerate() {
                    let pulls = pulls.col_as_slice(offset + index);
                    let gain = 1.0 / self.factor[(first + index, first + index)];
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
                let errors = weights.subcols(first, G::GROUP);
                matmul(pulls.subcols_mut(0, offset), Accum::Add, errors, coupling, 1.0, Par::Seq);
            }
        }
        weights
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use denforge_formats::{Encoding, Tensor};

    use crate::rounding::{Guide, InputKind, Outputs, group_size, integer, nonlinear, nvfp4, peak, round};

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
        let inputs = Inputs { gram: gram.as_ref(), firsts, tokens: rest.nrows(), kind: InputKind::Plain };
        Solver::new(inputs, group)
    }

    fn guide<'a>(solver: &'a Solver, drift: &'a Mat<f32>, outputs: Option<&'a Outputs>) -> Guide<'a> {
        Guide::Compensated { solver, drift: drift.as_ref(), outputs }
    }

    fn compensated(inputs: &Mat<f32>, tensor: &Tensor, encoding: Encoding, drift: &Mat<f32>) -> Tensor {
        let solver = solver(inputs.as_ref(), 1, group_size(encoding).unwrap()).unwrap();
        round(tensor, encoding, None, guide(&solver, drift, None)).unwrap()
    }

    #[test]
    fn a_huge_first_token_does_not_spoil_the_others() {
        let (inputs, weights, tensor) = problem();
        let wanted = &inputs * &weights;
        let mut with_huge = inputs.clone();
        with_huge[(0, 5)] = 1e6;
        let drift = Mat::zeros(INPUTS, OUTPUTS);
        let [apart, among] = [1, 0].map(|firsts| {
            let solver = solver(with_huge.as_ref(), firsts, 16).unwrap();
            let rounded = round(&tensor, Encoding::NVFP4, None, guide(&solver, &drift, None)).unwrap();
            miss(&inputs, &rounded, &wanted)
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
            let rounded = compensated(&inputs, &tensor, encoding, &Mat::zeros(INPUTS, OUTPUTS));
            let best = miss(&inputs, &rounded, &wanted);
            assert!(best < 0.5 * plain && weighted < plain, "{encoding}: {plain}, {weighted}, {best}");
        }
    }

    /// The loss before and after descent, both from the packed bytes.
    fn descend<G: Grid>(encoding: Encoding) -> [f32; 2] {
        let (inputs, weights, tensor) = problem();
        let solver = solver(inputs.as_ref(), 1, G::GROUP).unwrap();
        let rows = Vec::from_iter(0..WIDTH);
        [false, true].map(|descends| {
            let mut panel = Panel::<G>::new(&tensor, &rows, 1.0);
            let wanted = solver.corrected(&panel, Mat::zeros(INPUTS, OUTPUTS).as_ref(), &rows, 1.0, 1.0);
            let told = if descends {
                solver.round(&mut panel, &wanted)
            } else {
                solver.round_groups(&mut panel, wanted)
            };
            let row_bytes = encoding.row_bytes(INPUTS).unwrap();
            let mut data = vec![0; WIDTH * row_bytes];
            data.chunks_mut(row_bytes).enumerate().for_each(|(lane, row)| panel.pack(lane, row));
            let decoded = Tensor::new(encoding, vec![WIDTH, INPUTS], data).unwrap().to_f32();
            let errors = Mat::from_fn(WIDTH, INPUTS, |row, at| {
                weights[(solver.order[at], row)] - decoded[row * INPUTS + solver.order[at]]
            });
            assert!((&errors - told).norm_max() < 1e-5, "{encoding}");
            let lower = Mat::from_fn(INPUTS, INPUTS, |i, j| if i < j { 0.0 } else { solver.factor[(i, j)] });
            (errors * lower).squared_norm_l2()
        })
    }

    #[test]
    fn descent_lowers_the_loss_and_its_errors_are_those_of_the_bytes() {
        for [before, after] in [
            descend::<nvfp4::Nvfp4>(Encoding::NVFP4),
            descend::<nonlinear::Iq4<32>>(Encoding::IQ4_NL),
            descend::<nonlinear::Iq4<256>>(Encoding::IQ4_XS),
            descend::<integer::Q5>(Encoding::Q5_0),
            descend::<integer::Q6K>(Encoding::Q6_K),
            descend::<integer::WithOffsets<15>>(Encoding::Q4_K),
        ] {
            assert!(after < 0.99 * before, "{before}, {after}");
        }
    }

    #[test]
    fn feedback_across_rows_halves_the_error_along_the_directions_that_are_felt() {
        let (inputs, weights, tensor) = problem();
        let solver = solver(inputs.as_ref(), 1, 16).unwrap();
        let drift = Mat::zeros(INPUTS, OUTPUTS);
        let mut random = fastrand::Rng::with_seed(2);
        // Steps of one row, and steps that do not divide the block.
        for block in [14, 35, 70] {
            let directions: Vec<Vec<f32>> =
                (0..OUTPUTS / block).map(|_| (0..2 * block).map(|_| random.f32() - 0.5).collect()).collect();
            let mut outputs = Outputs::new(directions.len(), block);
            outputs.add(&directions);
            let felt = Mat::from_fn(OUTPUTS, 2 * directions.len(), |row, at| {
                if at / 2 == row / block { directions[at / 2][at % 2 * block + row % block] } else { 0.0 }
            });
            let [with, without] = [Some(&outputs), None].map(|outputs| {
                let found =
                    round(&tensor, Encoding::NVFP4, None, guide(&solver, &drift, outputs)).unwrap().to_f32();
                let errors = MatRef::from_column_major_slice(&found, INPUTS, OUTPUTS) - &weights;
                (&inputs * errors * &felt).squared_norm_l2()
            });
            assert!(with < 0.5 * without, "{block}: {with}, {without}");
        }
    }

    #[test]
    fn directions_that_are_zero_or_not_finite_leave_the_rows_to_themselves() {
        let (inputs, _, tensor) = problem();
        let solver = solver(inputs.as_ref(), 1, 16).unwrap();
        let drift = Mat::zeros(INPUTS, OUTPUTS);
        let rounded = |outputs| {
            round(&tensor, Encoding::NVFP4, None, guide(&solver, &drift, outputs)).unwrap().to_f32()
        };
        let useless = [0.0, f32::NAN, f32::INFINITY].map(|value| {
            let mut outputs = Outputs::new(5, 14);
            outputs.add(&vec![vec![value; 14]; 5]);
            outputs
        });
        assert!(useless.iter().all(|outputs| rounded(Some(outputs)) == rounded(None)));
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
        let limit = (MAX_MOVE + 0.5) * peak(&tensor);
        assert!(encoded.iter().zip(tensor.to_f32()).all(|(a, b)| (a - b).abs() < limit));
    }

    #[test]
    fn inputs_that_are_zero_or_not_finite_give_no_solver() {
        for value in [0.0, f32::NAN, f32::INFINITY] {
            assert!(solver(Mat::from_fn(16, 16, |_, _| value).as_ref(), 1, 16).is_none());
        }
    }
}
