//! What error compensation must achieve, on a small problem with correlated inputs.

use denforge_formats::{Encoding, Tensor};
use denforge_kernels::rounding::Grid;
use faer::{Mat, MatRef};

use super::factor::view;
use super::rows::peak;
use super::*;
use crate::tuning::Tuning;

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
    (inputs * MatRef::from_column_major_slice(&encoded.to_f32(), INPUTS, OUTPUTS) - wanted).squared_norm_l2()
}

fn ordered(inputs: MatRef<f32>, firsts: usize, encoding: Encoding) -> Option<OrderedInputs> {
    let (firsts, rest) = inputs.split_at_row(firsts);
    let gram = rest.transpose() * rest;
    let inputs = Inputs { gram: gram.as_ref(), firsts, tokens: rest.nrows(), damping: Tuning::REGRESSION };
    let felt = Inputs { damping: Tuning::FEEDBACK, ..inputs };
    OrderedInputs::new(inputs, felt, Grouping::of(&Grid::of(encoding)?), Tuning::PASSES, true)
}

fn solved(
    weights: &Tensor,
    encoding: Encoding,
    inputs: &OrderedInputs,
    drift: &Mat<f32>,
    outputs: Option<&Outputs>,
) -> Tensor {
    let matrix = Calibrated { weights, scaled_peak: None, inputs, drift: Some(drift.as_ref()), outputs };
    round_calibrated(&HostSolver, encoding, &[matrix]).unwrap().remove(0)
}

fn compensated(inputs: &Mat<f32>, tensor: &Tensor, encoding: Encoding, drift: &Mat<f32>) -> Tensor {
    solved(tensor, encoding, &ordered(inputs.as_ref(), 1, encoding).unwrap(), drift, None)
}

fn searched_types() -> impl Iterator<Item = Encoding> {
    Encoding::SUPPORTED.into_iter().filter(|&encoding| Grid::of(encoding).is_some())
}

#[test]
fn a_huge_first_token_does_not_spoil_the_others() {
    let (inputs, weights, tensor) = problem();
    let wanted = &inputs * &weights;
    let mut with_huge = inputs.clone();
    with_huge[(0, 5)] = 1e6;
    let drift = Mat::zeros(INPUTS, OUTPUTS);
    let [apart, among] = [1, 0].map(|firsts| {
        let ordered = ordered(with_huge.as_ref(), firsts, Encoding::NVFP4).unwrap();
        let rounded = solved(&tensor, Encoding::NVFP4, &ordered, &drift, None);
        miss(&inputs, &rounded, &wanted)
    });
    assert!(apart < 0.5 * among, "{apart}, {among}");
}

#[test]
fn compensation_at_least_halves_the_output_error_of_every_type() {
    let (inputs, weights, tensor) = problem();
    let wanted = &inputs * &weights;
    let importance: Vec<f32> = inputs.col_iter().map(|column| column.squared_norm_l2()).collect();
    for encoding in searched_types() {
        let [plain, weighted] = [None, Some(&importance[..])]
            .map(|importance| miss(&inputs, &round(&tensor, encoding, None, importance).unwrap(), &wanted));
        let rounded = compensated(&inputs, &tensor, encoding, &Mat::zeros(INPUTS, OUTPUTS));
        let best = miss(&inputs, &rounded, &wanted);
        assert!(best < 0.5 * plain && weighted < plain, "{encoding}: {plain}, {weighted}, {best}");
    }
}

#[test]
fn descent_lowers_the_loss_of_the_packed_bytes() {
    let (inputs, weights, tensor) = problem();
    for encoding in searched_types() {
        let mut ordered = ordered(inputs.as_ref(), 1, encoding).unwrap();
        let [before, after] = [0, 3].map(|passes| {
            ordered.factors.descent_passes = passes;
            let found = solved(&tensor, encoding, &ordered, &Mat::zeros(INPUTS, OUTPUTS), None).to_f32();
            let errors = Mat::from_fn(OUTPUTS, INPUTS, |row, at| {
                weights[(ordered.order[at], row)] - found[row * INPUTS + ordered.order[at]]
            });
            let losses =
                &errors * view(&ordered.factors.descent.as_ref().unwrap().matrix) * errors.transpose();
            losses.diagonal().column_vector().sum()
        });
        assert!(after < 0.99 * before, "{encoding}: {before}, {after}");
    }
}

#[test]
fn feedback_across_rows_halves_the_error_along_the_directions_that_are_felt() {
    let (inputs, weights, tensor) = problem();
    let ordered = ordered(inputs.as_ref(), 1, Encoding::NVFP4).unwrap();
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
            let found = solved(&tensor, Encoding::NVFP4, &ordered, &drift, outputs).to_f32();
            let errors = MatRef::from_column_major_slice(&found, INPUTS, OUTPUTS) - &weights;
            (&inputs * errors * &felt).squared_norm_l2()
        });
        assert!(with < 0.5 * without, "{block}: {with}, {without}");
    }
}

#[test]
fn directions_that_are_zero_or_not_finite_leave_the_rows_to_themselves() {
    let (inputs, _, tensor) = problem();
    let ordered = ordered(inputs.as_ref(), 1, Encoding::NVFP4).unwrap();
    let drift = Mat::zeros(INPUTS, OUTPUTS);
    let rounded = |outputs| solved(&tensor, Encoding::NVFP4, &ordered, &drift, outputs).to_f32();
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
    let limit = (Tuning::MAX_MOVE + 0.5) * peak(&tensor);
    assert!(encoded.iter().zip(tensor.to_f32()).all(|(a, b)| (a - b).abs() < limit));
}

#[test]
fn inputs_that_are_zero_or_not_finite_have_no_factors() {
    for value in [0.0, f32::NAN, f32::INFINITY] {
        assert!(ordered(Mat::from_fn(16, 16, |_, _| value).as_ref(), 1, Encoding::NVFP4).is_none());
    }
}
