//! The sums by which rows, columns and whole matrices are judged, and the margins that they share.

use std::ops::RangeInclusive;

use crate::precision::{Precision, SIGNIFICANCE};

/// Without error compensation, a matrix and a row may have this many times plain rounding's error.
pub const MATRIX_MARGIN: f64 = 2.0;
pub const ROW_MARGIN: f64 = 3.0;

/// How far the gain of one row or column may lie from one, chance apart.
pub fn gain_tolerance(precision: Precision, noise_share: f32) -> f32 {
    if precision.encoding.bits() < 8.0 { 0.3 + noise_share } else { ROW_MARGIN as f32 * noise_share.sqrt() }
}

/// Sums over one row or over many. An energy is a sum of squares.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub source_energy: f64,
    pub file_energy: f64,
    pub error_energy: f64,
    /// Of plain rounding.
    pub expected_energy: f64,
    pub weights: usize,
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
    pub fn gain(&self) -> f64 {
        (self.source_energy + self.file_energy - self.error_energy) / (2.0 * self.source_energy)
    }

    /// The energy of the error that the gain leaves.
    fn noise_energy(&self) -> f64 {
        (self.error_energy - (self.gain() - 1.0).powi(2) * self.source_energy).max(0.0)
    }

    /// How far such noise moves the gain by chance.
    pub fn gain_margin(&self) -> f64 {
        SIGNIFICANCE * (self.noise_energy() / self.source_energy / self.weights as f64).sqrt()
    }

    /// The noise beyond plain rounding's, relative to the source. Scaling a matrix adds none, but a correction of
    /// earlier layers' errors does, and changes the gain by less than that.
    pub fn correction(&self) -> f64 {
        ((self.noise_energy() - self.expected_energy).max(0.0) / self.source_energy).sqrt()
    }

    /// The gains that rounding a whole matrix explains.
    pub fn allowed_gains(&self) -> RangeInclusive<f64> {
        let expected = (self.expected_energy / self.source_energy).sqrt();
        // A least-squares encoder shrinks weights by its noise's share of their energy.
        let shrinkage = self.noise_energy() / self.source_energy;
        // Weights that were quantized before take few values, whose rounding errors do not average out.
        let slack = 0.4 * expected + self.gain_margin();
        1.0 - 1.5 * shrinkage - slack..=1.0 + 0.5 * shrinkage + slack
    }
}

/// Rows or columns of one kind: how many, and the first.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    count: usize,
    first: usize,
}

impl Tally {
    pub fn note(&mut self, applies: bool, index: usize) {
        if applies && self.count == 0 {
            self.first = index;
        }
        self.count += usize::from(applies);
    }

    pub fn describe(self, noun: &str, state: &str) -> Option<String> {
        match self.count {
            0 => None,
            1 => Some(format!("{noun} {} is {state}", self.first)),
            count => Some(format!("{count} {noun}s are {state}, from {noun} {} on", self.first)),
        }
    }
}
