//! How far a file's matrix lies from the source's, row by row, and whether its type explains that.

use denforge_formats::{Encoding, Tensor};
use denforge_kernels::Isa;
use denforge_kernels::cpu::lanes;
use rayon::prelude::*;

use super::columns::Columns;
use super::sums::{MATRIX_MARGIN, ROW_MARGIN, Sums, Tally, gain_tolerance};
use crate::precision::{Precision, largest_magnitude};

/// A row that keeps less of the source's row than this is another row.
const MIN_ROW_GAIN: f64 = 0.25;
/// Ternary types round all but a block's largest weights to zero.
const MIN_TERNARY_ROW_GAIN: f64 = 0.01;
/// Error compensation may move a matrix's gain so much further, if the outputs show that it should.
const COMPENSATED_GAIN: f64 = 0.05;
/// Rows are summed in chunks of a fixed size, so that the result does not depend on the threads.
const CHUNK_ROWS: usize = 32;

struct Row {
    sums: Sums,
    peak: f32,
    error_peak: f32,
}

/// What a matrix is held to.
#[derive(Clone, Copy)]
pub struct Rules {
    pub precision: Precision,
    /// Set if the file says that it was rounded by `--method fast`, which only makes the rules stricter.
    pub is_fast: bool,
    pub rows_per_head: usize,
}

impl Rules {
    fn may_compensate(self) -> bool {
        self.precision.encoding.bits() < 8.0 && !self.is_fast
    }

    /// As [`Precision::most_errors`], for what is known of the file.
    fn outer_bounds(self) -> [f64; 2] {
        let bounds = match self.precision.encoding.canonical() {
            Encoding::NVFP4 if self.is_fast => [0.15, 0.35],
            _ => self.precision.most_errors(),
        };
        bounds.map(|bound| bound + ROW_MARGIN * f64::from(self.precision.uncertainty))
    }
}

/// A row that lies further from the source than plain rounding explains.
#[derive(Clone, Copy)]
pub struct DistantRow {
    pub index: usize,
    pub excess: f64,
}

/// One matrix against the source's.
#[derive(Clone)]
pub struct Difference {
    pub sums: Sums,
    /// What is wrong, however the file was rounded.
    pub damage: Option<String>,
    /// What is wrong, unless the matrix's outputs show that it is error compensation.
    pub doubt: Option<String>,
    pub distant_rows: Vec<DistantRow>,
    pub has_odd_gain: bool,
}

/// Takes a matrix run by run.
pub struct Comparer {
    rules: Rules,
    rows: Vec<Row>,
    columns: Columns,
}

impl Comparer {
    pub fn new(rules: Rules, columns: usize) -> Self {
        Self { rules, rows: Vec::new(), columns: Columns::new(columns) }
    }

    pub fn add(&mut self, source: &Tensor, found: &Tensor) {
        let isa = Isa::best();
        let precision = self.rules.precision;
        let compare_chunk = |chunk: usize| {
            let [mut source_row, mut file_row] = [0; 2].map(|_| vec![0.0; source.columns()]);
            let mut columns = Columns::new(source.columns());
            let mut rows = Vec::with_capacity(CHUNK_ROWS);
            for index in chunk * CHUNK_ROWS..source.rows().min((chunk + 1) * CHUNK_ROWS) {
                source.decode_rows(index, &mut source_row);
                found.decode_rows(index, &mut file_row);
                rows.push(isa.vectorize(
                    #[inline(always)]
                    || compare_row(&source_row, &mut file_row, precision, &mut columns),
                ));
            }
            (rows, columns)
        };
        let chunks: Vec<_> =
            (0..source.rows().div_ceil(CHUNK_ROWS)).into_par_iter().map(compare_chunk).collect();
        for (rows, columns) in chunks {
            self.rows.extend(rows);
            self.columns.add(&columns);
        }
    }

    /// The energy of the error that each row is measured by. A small row may take on its head's error.
    fn yardsticks(&self) -> Vec<f64> {
        let together = if self.rules.may_compensate() { self.rules.rows_per_head } else { 1 };
        let of_head = |head: &[Row]| {
            let mean = head.iter().map(|row| row.sums.expected_energy).sum::<f64>() / head.len() as f64;
            Vec::from_iter(head.iter().map(|row| row.sums.expected_energy.max(mean)))
        };
        if together == 1 {
            return self.rows.iter().map(|row| row.sums.expected_energy).collect();
        }
        self.rows.chunks(together).flat_map(of_head).collect()
    }

    /// Rows that no way of rounding explains.
    fn wrong_rows(&self, yardsticks: &[f64]) -> [Option<String>; 3] {
        let precision = self.rules.precision;
        let least_gain = if precision.is_ternary() { MIN_TERNARY_ROW_GAIN } else { MIN_ROW_GAIN };
        let [mut empty, mut unrelated, mut scaled] = [Tally::default(); 3];
        for (index, (Row { sums, .. }, &yardstick)) in self.rows.iter().zip(yardsticks).enumerate() {
            // Every type flushes weights that are small enough to zero.
            if sums.source_energy <= 9.0 * f64::from(precision.floor_energy(sums.weights)) {
                continue;
            }
            empty.note(sums.file_energy == 0.0, index);
            if yardstick > sums.expected_energy.max(sums.source_energy) {
                continue;
            }
            let gain = sums.gain();
            unrelated.note(gain < least_gain && gain + sums.gain_margin() < 1.0, index);
            let noise_share = yardstick / sums.source_energy;
            let slack = f64::from(gain_tolerance(precision, noise_share as f32)) + sums.gain_margin();
            let is_off = !(1.0 - slack - noise_share..=1.0 + slack).contains(&gain);
            scaled.note(is_off && sums.error_energy > yardstick, index);
        }
        [
            empty.describe("row", "all zeros"),
            unrelated.describe("row", "unlike the source's"),
            scaled.describe("row", "larger or smaller than the source's"),
        ]
    }

    fn wrong_gain(&self, sums: &Sums, extra: f64) -> Option<String> {
        let allowed = sums.allowed_gains();
        let is_off = !(allowed.start() - extra..=allowed.end() + extra).contains(&sums.gain());
        let is_scaled = is_off && sums.expected_energy < 0.25 * sums.source_energy && sums.excess() > 0.5;
        let is_coarse = self.rules.precision.encoding.bits() < 16.0;
        (is_scaled && (is_coarse || sums.excess() > MATRIX_MARGIN))
            .then(|| format!("its weights are {:.3} times the source's", sums.gain()))
    }

    fn wrong_weight(&self) -> Option<String> {
        let precision = self.rules.precision;
        let peak = self.rows.iter().fold(0.0, |peak: f32, row| peak.max(row.peak));
        let (index, worst) =
            self.rows.iter().enumerate().rev().max_by(|a, b| a.1.error_peak.total_cmp(&b.1.error_peak))?;
        let over_floor = worst.error_peak - precision.floor_energy(25).sqrt();
        (f64::from(over_floor) > self.rules.outer_bounds()[1] * f64::from(peak)).then(|| {
            format!(
                "a weight in row {index} is off by {:.3e}, more than {} explains",
                worst.error_peak, precision.name
            )
        })
    }

    pub fn finish(self) -> Difference {
        let Rules { precision, .. } = self.rules;
        let encoding = precision.name;
        let mut sums = Sums::default();
        self.rows.iter().for_each(|row| sums.add(&row.sums));
        let yardsticks = self.yardsticks();
        let rows = self.rows.iter().zip(&yardsticks).enumerate().map(|(index, (row, &yardstick))| {
            DistantRow { index, excess: (row.sums.error_energy / yardstick).sqrt() }
        });
        let distant_rows: Vec<DistantRow> = rows.filter(|row| row.excess > ROW_MARGIN).collect();
        let mut distant = Tally::default();
        distant_rows.iter().for_each(|row| distant.note(true, row.index));

        let error = sums.relative_error();
        let too_large = || {
            format!(
                "its relative error is {error:.2e}, where {encoding} explains {:.2e}",
                error / sums.excess()
            )
        };
        let odd_gain = self.wrong_gain(&sums, 0.0);
        let has_odd_gain = odd_gain.is_some();
        let mut doubt = odd_gain.or_else(|| (sums.excess() > MATRIX_MARGIN).then(too_large)).or_else(|| {
            distant.describe("row", &format!("further from the source than {encoding} explains"))
        });
        let [empty, unrelated, scaled] = self.wrong_rows(&yardsticks);
        let may_compensate = self.rules.may_compensate();
        let damage = (!sums.error_energy.is_finite())
            .then(|| "its weights are not numbers, or far too large".to_owned())
            .or(empty)
            .or_else(|| {
                self.wrong_gain(
                    &sums,
                    if may_compensate { COMPENSATED_GAIN + sums.correction() } else { 0.0 },
                )
            })
            .or(unrelated)
            .or_else(|| (error > self.rules.outer_bounds()[0] && sums.excess() > 1.0).then(too_large))
            .or(scaled)
            .or_else(|| self.columns.problem(precision))
            .or_else(|| self.wrong_weight())
            .or_else(|| doubt.take_if(|_| !may_compensate));
        Difference { sums, doubt: doubt.filter(|_| damage.is_none()), damage, distant_rows, has_odd_gain }
    }
}

/// Whether the gate would refuse a calibrated matrix on its weights alone.
pub fn looks_damaged(source: &Tensor, rounded: &Tensor, rows_per_head: usize) -> bool {
    let precision = Precision::of(rounded.encoding(), !rounded.scales().is_empty());
    let mut comparer = Comparer::new(Rules { precision, is_fast: false, rows_per_head }, source.columns());
    comparer.add(source, rounded);
    comparer.finish().damage.is_some()
}

/// Leaves the errors in `file`.
#[inline(always)]
fn compare_row(source: &[f32], file: &mut [f32], precision: Precision, columns: &mut Columns) -> Row {
    let source_energy = lanes::sum_of(source, |weight| weight * weight);
    let file_energy = lanes::sum_of(file, |weight| weight * weight);
    let expected_energy = precision.expected_error(source, source_energy);
    file.iter_mut().zip(source).for_each(|(value, weight)| *value -= weight);
    columns.add_row(source, file, expected_energy, precision);
    let sums = Sums {
        source_energy: source_energy.into(),
        file_energy: file_energy.into(),
        error_energy: lanes::sum_of(file, |error| error * error).into(),
        expected_energy: expected_energy.into(),
        weights: source.len(),
    };
    Row { sums, peak: largest_magnitude(source), error_peak: largest_magnitude(file) }
}
