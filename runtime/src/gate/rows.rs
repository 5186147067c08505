//! How far a file's matrix lies from the source's, row by row, and whether its type explains that.

use denforge_formats::{Encoding, Tensor};
use denforge_kernels::Isa;
use denforge_kernels::cpu::lanes;
use rayon::prelude::*;

use super::precision::Precision;

/// Without error compensation, a matrix and a row may have this many times plain rounding's error.
const MATRIX_MARGIN: f64 = 2.0;
const ROW_MARGIN: f64 = 3.0;
/// A row that keeps less of the source's row than this is another row.
const MIN_ROW_GAIN: f64 = 0.25;
/// Ternary types round all but a block's largest weights to zero.
const MIN_TERNARY_ROW_GAIN: f64 = 0.01;
/// How many standard deviations a gain must be off to be more than chance.
const SIGNIFICANCE: f64 = 6.0;

/// A factor for each row and each column of a matrix.
#[derive(Clone)]
pub struct ChannelScales {
    pub rows: Vec<f32>,
    pub columns: Vec<f32>,
}

/// The source's matrix, as it was before the file's maker rounded it.
pub struct Original<'a> {
    pub tensor: &'a Tensor,
    pub scales: Option<&'a ChannelScales>,
}

impl<'a> Original<'a> {
    pub fn plain(tensor: &'a Tensor) -> Self {
        Self { tensor, scales: None }
    }

    pub fn rows(&self) -> usize {
        self.tensor.rows()
    }

    pub fn columns(&self) -> usize {
        self.tensor.columns()
    }

    pub fn row(&self, index: usize, out: &mut [f32]) {
        self.tensor.decode_rows(index, out);
        if let Some(scales) = self.scales {
            for (weight, column_scale) in out.iter_mut().zip(&scales.columns) {
                *weight *= scales.rows[index] * column_scale;
            }
        }
    }
}

/// How a file's values were chosen, which bounds how far they may have moved.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    /// By `--method fast`, whose search is known.
    Fast,
    /// Each near its own weight, perhaps guided by an importance matrix.
    Nearest,
    /// With error compensation, which moves weights further on purpose.
    Compensated,
}

/// Sums over one row or over many. An energy is a sum of squares.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub source_energy: f64,
    pub file_energy: f64,
    pub error_energy: f64,
    /// Of plain rounding.
    pub expected_energy: f64,
    weights: usize,
}

impl Sums {
    pub fn add(&mut self, other: &Self) {
        self.source_energy += other.source_energy;
        self.file_energy += other.file_energy;
        self.error_energy += other.error_energy;
        self.expected_energy += other.expected_energy;
        self.weights += other.weights;
    }

    /// The error's root mean square over the source's. Weights too small for the type count as its floor.
    pub fn relative_error(&self) -> f64 {
        (self.error_energy / self.source_energy.max(self.expected_energy)).sqrt()
    }

    /// The error over that of plain rounding.
    pub fn excess(&self) -> f64 {
        (self.error_energy / self.expected_energy).sqrt()
    }

    /// The factor by which the source best matches the file.
    fn gain(&self) -> f64 {
        (self.source_energy + self.file_energy - self.error_energy) / (2.0 * self.source_energy)
    }

    /// The energy of the error that the gain leaves.
    pub fn noise_energy(&self) -> f64 {
        (self.error_energy - (self.gain() - 1.0).powi(2) * self.source_energy).max(0.0)
    }

    /// How far such noise moves the gain by chance.
    fn gain_margin(&self) -> f64 {
        SIGNIFICANCE * (self.noise_energy() / self.source_energy / self.weights as f64).sqrt()
    }
}

/// Rows of one kind: how many, and the first.
#[derive(Clone, Copy, Default)]
struct Tally {
    count: usize,
    first: usize,
}

impl Tally {
    fn note(&mut self, applies: bool, row: usize) {
        if applies && self.count == 0 {
            self.first = row;
        }
        self.count += usize::from(applies);
    }

    fn describe(self, state: &str) -> Option<String> {
        match self.count {
            0 => None,
            1 => Some(format!("row {} is {state}", self.first)),
            count => Some(format!("{count} rows are {state}, from row {} on", self.first)),
        }
    }
}

struct Row {
    sums: Sums,
    peak: f32,
    error_peak: f32,
}

/// One matrix against the source's.
pub struct Difference {
    pub precision: Precision,
    pub sums: Sums,
    rows: usize,
    empty: Tally,
    unrelated: Tally,
    distant: Tally,
    peak: f32,
    error_peak: f32,
    worst_row: usize,
}

impl Difference {
    pub fn new(precision: Precision) -> Self {
        Self {
            precision,
            sums: Sums::default(),
            rows: 0,
            empty: Tally::default(),
            unrelated: Tally::default(),
            distant: Tally::default(),
            peak: 0.0,
            error_peak: 0.0,
            worst_row: 0,
        }
    }

    /// Takes the matrix's next rows.
    pub fn add(&mut self, original: &Original, found: &Tensor) {
        let isa = Isa::best();
        let precision = self.precision;
        let compare = |[source, file]: &mut [Vec<f32>; 2], index| {
            original.row(index, source);
            found.decode_rows(index, file);
            isa.vectorize(
                #[inline(always)]
                || compare_row(source, file, precision),
            )
        };
        let buffers = || [0; 2].map(|_| vec![0.0; original.columns()]);
        let rows: Vec<Row> = (0..original.rows()).into_par_iter().map_init(buffers, compare).collect();
        let least_gain = if precision.is_ternary() { MIN_TERNARY_ROW_GAIN } else { MIN_ROW_GAIN };
        for Row { sums, peak, error_peak } in rows {
            // Every type flushes weights that are small enough to zero.
            let matters = sums.source_energy > 9.0 * f64::from(precision.floor_energy(sums.weights));
            let is_unrelated = sums.gain() < least_gain && sums.gain() + sums.gain_margin() < 1.0;
            self.empty.note(matters && sums.file_energy == 0.0, self.rows);
            self.unrelated.note(matters && is_unrelated, self.rows);
            self.distant.note(sums.excess() > ROW_MARGIN, self.rows);
            if error_peak > self.error_peak {
                self.error_peak = error_peak;
                self.worst_row = self.rows;
            }
            self.peak = self.peak.max(peak);
            self.sums.add(&sums);
            self.rows += 1;
        }
    }

    /// Whether something is gone, which no change to other tensors can make up for.
    pub fn has_lost_values(&self) -> bool {
        self.empty.count > 0 || !self.sums.error_energy.is_finite()
    }

    /// Whether most rows are not the source's, as after a reordering.
    pub fn is_rearranged(&self) -> bool {
        2 * self.unrelated.count.max(self.distant.count) > self.rows
    }

    /// What its type does not explain.
    pub fn problem(&self, rounding: Rounding) -> Option<String> {
        let encoding = self.precision.encoding;
        if !self.sums.error_energy.is_finite() {
            return Some("its weights are not numbers, or far too large".to_owned());
        }
        let is_compensated = rounding == Rounding::Compensated && encoding.bits() < 8.0;
        let too_far = format!("further from the source than {encoding} explains");
        self.empty
            .describe("all zeros")
            .or_else(|| self.wrong_gain(is_compensated))
            .or_else(|| self.unrelated.describe("unlike the source's"))
            .or_else(|| self.too_large(rounding, is_compensated))
            .or_else(|| self.distant.describe(&too_far).filter(|_| !is_compensated))
    }

    fn wrong_gain(&self, is_compensated: bool) -> Option<String> {
        let sums = &self.sums;
        let expected = (sums.expected_energy / sums.source_energy).sqrt();
        // A least-squares encoder shrinks weights by its noise's share of their energy.
        let shrinkage = sums.noise_energy() / sums.source_energy;
        // Weights that were quantized before take few values, whose rounding errors do not average out.
        let slack = 0.4 * expected + sums.gain_margin() + if is_compensated { 0.05 } else { 0.0 };
        let allowed = 1.0 - 1.5 * shrinkage - slack..=1.0 + 0.5 * shrinkage + slack;
        let is_scaled = expected < 0.5 && !allowed.contains(&sums.gain()) && sums.excess() > 0.5;
        let is_coarse = self.precision.encoding.bits() < 16.0;
        (is_scaled && (is_coarse || sums.excess() > MATRIX_MARGIN))
            .then(|| format!("its weights are {:.3} times the source's", sums.gain()))
    }

    fn too_large(&self, rounding: Rounding, is_compensated: bool) -> Option<String> {
        let encoding = self.precision.encoding;
        let (most, most_for_one) = outer_bounds(encoding, rounding);
        let error = self.sums.relative_error();
        let excess = self.sums.excess();
        if excess > MATRIX_MARGIN && !is_compensated || error > most && excess > 1.0 {
            let expected = error / excess;
            return Some(format!(
                "its relative error is {error:.2e}, where {encoding} explains {expected:.2e}"
            ));
        }
        let floor = self.precision.floor_energy(25).sqrt();
        (f64::from(self.error_peak - floor) > most_for_one * f64::from(self.peak)).then(|| {
            let Self { worst_row, error_peak, .. } = self;
            format!("a weight in row {worst_row} is off by {error_peak:.3e}, more than {encoding} explains")
        })
    }
}

/// The most error of a matrix relative to its weights, and of one weight relative to the largest.
fn outer_bounds(encoding: Encoding, rounding: Rounding) -> (f64, f64) {
    match encoding.canonical() {
        Encoding::F16 => (1e-3, 1e-3),
        Encoding::Bf16 => (4e-3, 4e-3),
        Encoding::Q8_0 => (0.03, 0.01),
        Encoding::NVFP4 if rounding == Rounding::Fast => (0.15, 0.35),
        _ if encoding.is_integer() || encoding.bits() >= 32.0 => (1e-6, 1e-6),
        _ if encoding.bits() >= 5.0 => (0.2, 0.5),
        _ if encoding.bits() >= 3.0 => (0.7, 2.0),
        _ => (0.95, 2.0),
    }
}

/// Uses both rows as scratch.
#[inline(always)]
fn compare_row(source: &mut [f32], file: &mut [f32], precision: Precision) -> Row {
    let source_energy = lanes::sum_of(source, |weight| weight * weight);
    let file_energy = lanes::sum_of(file, |weight| weight * weight);
    let expected_energy = precision.expected_error(source, source_energy);
    for (weight, error) in source.iter_mut().zip(file.iter_mut()) {
        *error = (*error - *weight).abs();
        *weight = weight.abs();
    }
    let sums = Sums {
        source_energy: source_energy.into(),
        file_energy: file_energy.into(),
        error_energy: lanes::sum_of(file, |error| error * error).into(),
        expected_energy: expected_energy.into(),
        weights: source.len(),
    };
    Row { sums, peak: lanes::max(source), error_peak: lanes::max(file) }
}
