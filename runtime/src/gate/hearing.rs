//! What the outputs of one matrix say of the rows that are in doubt.
//!
//! A row may move to make up for the error that earlier layers hand it. So what counts is how much error the
//! file's row adds to that, on the file's own inputs.

use denforge_formats::Tensor;

use super::inputs::{Inputs, Tapped};
use super::rows::{Difference, DistantRow};
use super::sums::{MATRIX_MARGIN, ROW_MARGIN};
use crate::precision::Precision;
use crate::transform::{matrix, product};

/// So many rows, evenly spaced, stand for a whole matrix.
const SAMPLE_ROWS: usize = 256;
/// A matrix, and a head as attention feels it, may add this many times plain rounding's error to its outputs.
const HEARD_MATRIX_MARGIN: f64 = 1.5;
const HEAD_MARGIN: f64 = 1.0;
/// The same for a row whose error is hardly felt, in such a head.
const UNFELT_ROW_MARGIN: f64 = 8.0;
/// A huge channel has this many times the energy of the median one.
const HUGE: f32 = 25.0;
/// A correction that was fitted on another text may add this share to the error that it is meant to lower.
const MISFIT: f64 = 0.1;
/// A correction moves the outputs of a matrix and of a row by at most these shares of the error that they
/// inherit, and leaves the matrix with hardly more error than that.
const MOST_CORRECTED: f64 = 0.5;
const MOST_CORRECTED_IN_ROW: f64 = 2.0;
const CORRECTION_MISFIT: f64 = 0.05;

/// Of some rows, each with a value for each token.
#[derive(Default)]
struct Outputs {
    /// What the source's weights give for the file's inputs.
    signals: Vec<f32>,
    /// The error that the source's weights would have on them, and the error that the file's have.
    inherited: Vec<f32>,
    errors: Vec<f32>,
    /// For each row, the energy that plain rounding would add.
    plain: Vec<f32>,
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// The error that was added to what was inherited, over plain rounding's. It is no number if they are none.
fn excess(inherited: &[f32], errors: &[f32], plain: f64) -> f64 {
    let added = dot(errors, errors) - (1.0 + MISFIT) * dot(inherited, inherited);
    if added <= 0.0 { 0.0 } else { (added / plain).sqrt() }
}

impl Outputs {
    fn excess(&self) -> f64 {
        excess(&self.inherited, &self.errors, self.plain.iter().copied().map(f64::from).sum())
    }

    /// As [`Self::excess`], for the rows of one head, along these directions.
    fn felt_excess(&self, directions: &[f32]) -> f64 {
        let directions = matrix(directions, self.plain.len());
        let felt = |errors: &[f32]| product(directions, matrix(errors, errors.len() / self.plain.len()));
        let plain = self
            .plain
            .iter()
            .enumerate()
            .map(|(row, plain)| f64::from(plain * directions.col(row).squared_norm_l2()));
        excess(&felt(&self.inherited), &felt(&self.errors), plain.sum())
    }

    /// The energy by which the file's weights move the outputs, over that of the error that they inherit.
    fn moved_share(&self) -> f64 {
        let moves: Vec<f32> =
            self.errors.iter().zip(&self.inherited).map(|(error, inherited)| error - inherited).collect();
        dot(&moves, &moves) / dot(&self.inherited, &self.inherited)
    }

    /// Whether weights that are `gain` times the source's bring the outputs nearer to their true size.
    fn calls_for(&self, gain: f64) -> bool {
        let with = dot(&self.signals, &self.errors);
        let without = with - (gain - 1.0) * dot(&self.signals, &self.signals);
        with.abs() <= without.abs()
    }
}

/// One part of a tensor on both sides.
pub struct Hearing<'a> {
    pub expected: Tensor,
    pub found: Tensor,
    pub precision: Precision,
    /// For each of the equal runs of rows that have inputs of their own.
    pub inputs: &'a [Inputs],
    pub tapped: &'a Tapped,
}

impl Hearing<'_> {
    fn outputs(&self, rows: &[usize]) -> Outputs {
        let rows_per_input = self.found.rows() / self.inputs.len();
        let mut outputs = Outputs::default();
        for rows in rows.chunk_by(|a, b| a / rows_per_input == b / rows_per_input) {
            self.add_outputs(rows, &self.inputs[rows[0] / rows_per_input], &mut outputs);
        }
        outputs
    }

    fn add_outputs(&self, rows: &[usize], inputs: &Inputs, outputs: &mut Outputs) {
        let width = self.found.columns();
        let decode =
            |side: &Tensor| Vec::from_iter(rows.iter().flat_map(|&row| side.slice(row..row + 1).to_f32()));
        let [expected, found] = [&self.expected, &self.found].map(decode);
        let moves: Vec<f32> = found.iter().zip(&expected).map(|(found, expected)| found - expected).collect();
        let times = |weights: &[f32], inputs: &[f32]| {
            product(matrix(weights, width), matrix(inputs, width).transpose())
        };

        let mut inherited = times(&expected, &inputs.errors);
        for (&row, errors) in rows.iter().zip(inherited.chunks_mut(inputs.tokens)) {
            let of_stream = inputs.stream_errors.iter().skip(row).step_by(self.found.rows());
            errors.iter_mut().zip(of_stream).for_each(|(error, more)| *error += more);
        }
        outputs.errors.extend(
            times(&moves, &inputs.found).iter().zip(&inherited).map(|(added, inherited)| added + inherited),
        );
        outputs.inherited.extend(inherited);
        outputs.signals.extend(times(&expected, &inputs.found));
        outputs.plain.extend(
            expected.chunks(width).map(|row| self.precision.expected_output_error(row, &inputs.energies)),
        );
    }

    /// Whether attention feels little of this head's error, and none of these rows of it strays without bound.
    fn upholds_in_head(&self, head: usize, rows: &[usize]) -> bool {
        let directions = &self.tapped.directions[head];
        let size = self.found.rows() / self.tapped.directions.len();
        let all = self.outputs(&Vec::from_iter(head * size..(head + 1) * size));
        let usual = all.plain.iter().sum::<f32>() / size as f32;
        let is_bounded = |&row: &usize| {
            // A query's gates do not reach the scores, so these directions say nothing of them.
            let is_felt = directions.iter().skip(row % size).step_by(size).any(|&value| value != 0.0);
            let mut own = self.outputs(&[row]);
            own.plain[0] = own.plain[0].max(usual);
            is_felt && own.excess() <= UNFELT_ROW_MARGIN
        };
        all.felt_excess(directions) <= HEAD_MARGIN && rows.iter().all(is_bounded)
    }

    /// Such a row is corrected for a few tokens with huge values, which the text may lack.
    fn is_huge_channel(&self, row: usize) -> bool {
        let energies = &self.tapped.channel_energies;
        let Some(&own) = energies.get(row) else { return false };
        2 * energies.iter().filter(|&&energy| HUGE * energy < own).count() > energies.len()
    }

    fn upholds_rows(&self, rows: &[DistantRow], is_correction: bool) -> bool {
        let is_upheld = |row: usize| {
            let outputs = self.outputs(&[row]);
            let excess = outputs.excess();
            excess <= ROW_MARGIN
                || (is_correction && outputs.moved_share() <= MOST_CORRECTED_IN_ROW)
                || self.is_huge_channel(row)
        };
        let left: Vec<usize> = rows.iter().map(|row| row.index).filter(|&row| !is_upheld(row)).collect();
        let Some(size) = self.found.rows().checked_div(self.tapped.directions.len()) else {
            return left.is_empty();
        };
        left.chunk_by(|a, b| a / size == b / size).all(|rows| self.upholds_in_head(rows[0] / size, rows))
    }

    pub fn upholds(&self, difference: &Difference) -> bool {
        let rows = self.found.rows();
        let sample = self.outputs(&Vec::from_iter((0..rows).step_by(rows.div_ceil(SAMPLE_ROWS) | 1)));
        let sums = &difference.sums;
        let allowed = sums.allowed_gains();
        let gain_beyond = (sums.gain() - sums.gain().clamp(*allowed.start(), *allowed.end())).abs();
        // After coarse layers, a whole matrix moves far to correct them. On another text that lowers its error,
        // but not every row's.
        let is_correction = gain_beyond < sums.correction()
            && sample.moved_share() <= MOST_CORRECTED
            && dot(&sample.errors, &sample.errors)
                <= (1.0 + CORRECTION_MISFIT) * dot(&sample.inherited, &sample.inherited);
        let is_near = sums.excess() <= MATRIX_MARGIN || sample.excess() <= HEARD_MATRIX_MARGIN;
        let has_its_gain = !difference.has_odd_gain || is_correction || sample.calls_for(sums.gain());
        is_near && has_its_gain && self.upholds_rows(&difference.distant_rows, is_correction)
    }
}
