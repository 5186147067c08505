//! What error compensation must achieve, on a small problem with correlated inputs.

use denforge_formats::{Encoding, Tensor};
use denforge_kernels::rounding::{Grid, Purpose, RowSolver, Schedule};
use faer::{Mat, MatRef};

use super::rows::peak;
use super::*;
use crate::tuning::{Damping, Tuning};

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

type Ordered = OrderedInputs<<HostSolver as RowSolver>::Factor>;

fn row_by_row(matrix: &Mat<f32>) -> Vec<f32> {
    matrix.row_iter().flat_map(|row| row.iter().copied()).collect()
}

fn inputs_of<'a>(gram: &'a [f32], firsts: &'a [f32], tokens: usize, damping: Damping) -> Inputs<'a, [f32]> {
    let diagonal = HostSolver.diagonals(&[gram]).unwrap().remove(0);
    Inputs { gram, addend: None, diagonal, firsts, tokens, damping, caution: 1.0 }
}

fn factored(gram: &[f32], firsts: &[f32], tokens: usize, encoding: Encoding) -> Option<Ordered> {
    let factoring = Factoring {
        felt: inputs_of(gram, firsts, tokens, Tuning::FEEDBACK),
        regressed: Some(inputs_of(gram, firsts, tokens, Tuning::REGRESSION)),
        grouping: Grouping::of(&Grid::of(encoding)?),
        descends: true,
    };
    OrderedInputs::all(&HostSolver, &[factoring]).unwrap().remove(0)
}

fn ordered(inputs: MatRef<f32>, firsts: usize, encoding: Encoding) -> Option<Ordered> {
    let (firsts, rest) = inputs.split_at_row(firsts);
    factored(&row_by_row(&(rest.transpose() * rest)), &row_by_row(&firsts.to_owned()), rest.nrows(), encoding)
}

fn plain_problem<'a>(
    weights: &'a Tensor,
    encoding: Encoding,
    inputs: &'a Ordered,
) -> Calibrated<'a, HostSolver> {
    Calibrated {
        caution: 1.0,
        weights,
        target: Target::new(weights, encoding, None).unwrap(),
        inputs,
        drift: None,
        coupling: None,
    }
}

fn solved(
    weights: &Tensor,
    encoding: Encoding,
    inputs: &Ordered,
    drift: &Mat<f32>,
    outputs: Option<&Outputs>,
) -> Tensor {
    let drift = row_by_row(drift);
    let coupling = outputs.map(|outputs| outputs.coupling(1.0));
    let matrix = Calibrated { drift: Some(&drift[..]), coupling, ..plain_problem(weights, encoding, inputs) };
    round_calibrated(&HostSolver, &[matrix], Schedule { passes: 3, threads: 1 }).unwrap().remove(0)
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
fn caution_keeps_the_weights_nearer_the_source() {
    let (inputs, weights, tensor) = problem();
    let gram = row_by_row(&(inputs.transpose() * &inputs));
    let distances = Tuning::CAUTIONS.map(|caution| {
        let factoring = Factoring {
            felt: Inputs { caution, ..inputs_of(&gram, &[], TOKENS, Tuning::AVERAGED_FEEDBACK) },
            regressed: None,
            grouping: Grouping::of(&Grid::of(Encoding::Q2_K).unwrap()),
            descends: true,
        };
        let ordered = OrderedInputs::all(&HostSolver, &[factoring]).unwrap().remove(0).unwrap();
        let rounded = solved(&tensor, Encoding::Q2_K, &ordered, &Mat::zeros(INPUTS, OUTPUTS), None);
        miss(&Mat::identity(INPUTS, INPUTS), &rounded, &weights)
    });
    assert!(distances.is_sorted_by(|a, b| a > b), "{distances:?}");
}

#[test]
fn compensation_at_least_halves_the_output_error_of_every_type() {
    let (inputs, weights, tensor) = problem();
    let wanted = &inputs * &weights;
    let importance: Vec<f32> = inputs.col_iter().map(|column| column.squared_norm_l2()).collect();
    for encoding in searched_types() {
        let [plain, weighted] = [None, Some(&importance[..])].map(|importance| {
            miss(
                &inputs,
                &round(&tensor, &Target::new(&tensor, encoding, None).unwrap(), importance).unwrap(),
                &wanted,
            )
        });
        let rounded = compensated(&inputs, &tensor, encoding, &Mat::zeros(INPUTS, OUTPUTS));
        let best = miss(&inputs, &rounded, &wanted);
        assert!(best < 0.5 * plain && weighted < plain, "{encoding}: {plain}, {weighted}, {best}");
    }
}

/// Under the damped Gram matrix, which is built here from its definition.
fn damped_loss(gram: &[f32], tokens: usize, source: &Tensor, rounded: &Tensor) -> f32 {
    let size = source.columns();
    let order = Vec::from_iter(0..size);
    let inputs = inputs_of(gram, &[], tokens, Tuning::FEEDBACK);
    let damped = inputs.damped(&order, Tuning::FALLBACKS[0], Purpose::Regression);
    let matrix =
        Mat::from_fn(
            size,
            size,
            |a, b| if a == b { damped.diagonal[a] } else { damped.gain * gram[a * size + b] },
        );
    let errors: Vec<_> = source.to_f32().iter().zip(rounded.to_f32()).map(|(a, b)| a - b).collect();
    let errors = MatRef::from_row_major_slice(&errors, source.rows(), size);
    (errors * matrix * errors.transpose()).diagonal().column_vector().sum()
}

#[test]
fn descent_lowers_the_loss_of_the_packed_bytes() {
    let (inputs, _, tensor) = problem();
    let gram = row_by_row(&(inputs.transpose() * &inputs));
    for encoding in searched_types() {
        let ordered = factored(&gram, &[], TOKENS, encoding).unwrap();
        let [before, once, after] = [0, 1, 3].map(|passes| {
            let matrices = [plain_problem(&tensor, encoding, &ordered)];
            let rounded = round_calibrated(&HostSolver, &matrices, Schedule { passes, threads: 1 }).unwrap();
            damped_loss(&gram, TOKENS, &tensor, &rounded[0])
        });
        assert!(after < 0.99 * before && after < once, "{encoding}: {before}, {once}, {after}");
    }
}

#[test]
fn wide_panels_give_the_same_bytes_together_as_apart() {
    let (rows, size, rank) = (200, 2112, 64);
    let mut random = fastrand::Rng::with_seed(3);
    let mut noise = |rows, columns| Mat::from_fn(rows, columns, |_, _| random.f32() - 0.5);
    let inputs = noise(rank, size);
    let gram = row_by_row(&(inputs.transpose() * &inputs));
    let ordered = factored(&gram, &[], 10 * size, Encoding::NVFP4).unwrap();
    let tensor = Tensor::from_f32(vec![rows, size], &row_by_row(&noise(rows, size))).unwrap();
    let drift = row_by_row(&(inputs.transpose() * noise(rank, rows) * 0.01));
    let round = |drift, passes, threads| {
        let matrices = [Calibrated { drift, ..plain_problem(&tensor, Encoding::NVFP4, &ordered) }];
        round_calibrated(&HostSolver, &matrices, Schedule { passes, threads }).unwrap().remove(0)
    };
    assert!(round(Some(&drift[..]), 2, 1).data() == round(Some(&drift[..]), 2, 4).data());
    let losses = [0, 1, 2].map(|passes| damped_loss(&gram, 10 * size, &tensor, &round(None, passes, 1)));
    assert!(losses[2] < losses[1] && losses[1] < losses[0], "{losses:?}");
}

#[test]
fn a_row_whose_drift_is_not_finite_goes_without_correction() {
    let (inputs, _, tensor) = problem();
    let mut drift = Mat::zeros(INPUTS, OUTPUTS);
    let expected = compensated(&inputs, &tensor, Encoding::NVFP4, &drift);
    drift[(3, 5)] = f32::NAN;
    drift[(100, 66)] = f32::INFINITY;
    assert!(compensated(&inputs, &tensor, Encoding::NVFP4, &drift).data() == expected.data());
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
