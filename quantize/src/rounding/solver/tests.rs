//! Error compensation on a made-up layer.

use super::*;
use denforge_formats::{Encoding, Tensor};

use crate::rounding::{Guide, Outputs, group_size, integer, nonlinear, nvfp4, peak, round};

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

fn solver(inputs: MatRef<f32>, firsts: usize, group: usize) -> Option<Solver> {
    let (firsts, rest) = inputs.split_at_row(firsts);
    let gram = rest.transpose() * rest;
    Solver::new(Inputs { gram: gram.as_ref(), firsts, tokens: rest.nrows(), adds_to_stream: false }, group)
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
    let (wanted, mut with_huge) = (&inputs * &weights, inputs.clone());
    with_huge[(0, 5)] = 1e6;
    let drift = Mat::zeros(INPUTS, OUTPUTS);
    let [apart, among] = [1, 0].map(|firsts| {
        let solver = solver(with_huge.as_ref(), firsts, 16).unwrap();
        miss(&inputs, &round(&tensor, Encoding::NVFP4, None, guide(&solver, &drift, None)).unwrap(), &wanted)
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
        let best =
            miss(&inputs, &compensated(&inputs, &tensor, encoding, &Mat::zeros(INPUTS, OUTPUTS)), &wanted);
        assert!(best < 0.5 * plain && weighted < plain, "{encoding}: {plain}, {weighted}, {best}");
    }
}

/// The loss before and after descent, both from the packed bytes.
fn descend<G: Grid>(encoding: Encoding) -> [f32; 2] {
    let (inputs, weights, tensor) = problem();
    let (solver, rows) = (solver(inputs.as_ref(), 1, G::GROUP).unwrap(), Vec::from_iter(0..WIDTH));
    [false, true].map(|descends| {
        let mut panel = Panel::<G>::new(&tensor, &rows, 1.0);
        let wanted = solver.corrected(&panel, (Mat::zeros(INPUTS, OUTPUTS).as_ref(), &rows), 1.0, 1.0);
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
    let (solver, drift) = (solver(inputs.as_ref(), 1, 16).unwrap(), Mat::zeros(INPUTS, OUTPUTS));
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
    let (solver, drift) = (solver(inputs.as_ref(), 1, 16).unwrap(), Mat::zeros(INPUTS, OUTPUTS));
    let rounded =
        |outputs| round(&tensor, Encoding::NVFP4, None, guide(&solver, &drift, outputs)).unwrap().to_f32();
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
    assert!(
        encoded.iter().zip(tensor.to_f32()).all(|(a, b)| (a - b).abs() < (MAX_MOVE + 0.5) * peak(&tensor))
    );
}

#[test]
fn inputs_that_are_zero_or_not_finite_give_no_solver() {
    for value in [0.0, f32::NAN, f32::INFINITY] {
        assert!(solver(Mat::from_fn(16, 16, |_, _| value).as_ref(), 1, 16).is_none());
    }
}
