//! Whether a file has each column of a matrix at its strength. A few lost columns hardly show in any row.
//!
//! Error compensation adds noise to a column from the others, which leaves its own gain near one.

use denforge_formats::Q8_BLOCK;

use super::sums::{Tally, gain_tolerance};
use crate::precision::{Precision, SIGNIFICANCE, largest_magnitude};

/// Fewer rows say too little of a column.
const LEAST_ROWS: usize = 16;
/// A column with more noise than this share of its energy may round to nothing.
const MOST_NOISE: f32 = 0.25;
/// An importance matrix lets an encoder clip a column with so many times the usual energy.
const OUTLIER: f32 = 2.0;
/// It may also fit a block's scale to one column with huge inputs, and clip all the others. That column then
/// has less than this share of plain rounding's error, which no column has by chance.
const SERVED: f32 = 0.1;
/// A clipped column keeps its signs, and so some of its gain.
const MOST_CLIPPED: f32 = 0.97;
/// The weights that share their signs' parity, or an entry of a codebook.
const CODEBOOK_GROUP: usize = 8;
const COLUMNS_PER_HUGE_CHANNEL: usize = 256;

/// Sums down each column. A row's noise grows with the row, so each is first scaled to the same noise.
#[derive(Clone)]
pub struct Columns {
    source_energies: Vec<f32>,
    /// Of the source with the error.
    products: Vec<f32>,
    error_energies: Vec<f32>,
    /// For each block of columns, the energy of plain rounding's error in one of them.
    noises: Vec<f32>,
    rows: usize,
}

fn add(sums: &mut [f32], more: &[f32]) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}

impl Columns {
    pub fn new(columns: usize) -> Self {
        let zeros = vec![0.0; columns];
        let noises = vec![0.0; columns.div_ceil(Q8_BLOCK)];
        Self {
            source_energies: zeros.clone(),
            products: zeros.clone(),
            error_energies: zeros,
            noises,
            rows: 0,
        }
    }

    /// `expected_energy` is that of plain rounding's error in this row.
    #[inline(always)]
    pub fn add_row(&mut self, source: &[f32], errors: &[f32], expected_energy: f32, precision: Precision) {
        let weight = source.len() as f32 / expected_energy;
        let sums = self.source_energies.iter_mut().zip(&mut self.products).zip(&mut self.error_energies);
        for (((source_energy, product), error_energy), (source, error)) in sums.zip(source.iter().zip(errors))
        {
            *source_energy += weight * source * source;
            *product += weight * source * error;
            *error_energy += weight * error * error;
        }
        if !precision.encoding.is_float() {
            for (noise, block) in self.noises.iter_mut().zip(source.as_chunks::<Q8_BLOCK>().0) {
                *noise += weight * precision.step_noise(largest_magnitude(block));
            }
        }
        self.rows += 1;
    }

    pub fn add(&mut self, other: &Self) {
        add(&mut self.source_energies, &other.source_energies);
        add(&mut self.products, &other.products);
        add(&mut self.error_energies, &other.error_energies);
        add(&mut self.noises, &other.noises);
        self.rows += other.rows;
    }

    fn serves_one_column(&self, block: usize) -> bool {
        let mut columns =
            self.error_energies.iter().zip(&self.source_energies).skip(block * Q8_BLOCK).take(Q8_BLOCK);
        // A column that is too small to matter has little error too.
        columns.any(|(&error, &energy)| error < SERVED * self.noises[block] && error < MOST_NOISE * energy)
    }

    /// How a column's gain differs from one, if that is more than rounding and clipping explain.
    fn odd_change(&self, column: usize, usual_energy: f32, precision: Precision) -> Option<f32> {
        let rows = self.rows as f32;
        let energy = self.source_energies[column];
        let noise_share = self.noises[column / Q8_BLOCK].max(rows) / energy;
        if noise_share > MOST_NOISE {
            return None;
        }
        let change = self.products[column] / energy;
        let left = (self.error_energies[column] / energy - change * change).max(0.0);
        let slack = gain_tolerance(precision, noise_share) + SIGNIFICANCE as f32 * (left / rows).sqrt();
        let is_clipped = || {
            let has_cause = energy > OUTLIER * usual_energy || self.serves_one_column(column / Q8_BLOCK);
            has_cause && precision.encoding.bits() < 8.0 && -change < MOST_CLIPPED
        };
        (change > slack || (-change > slack + noise_share && !is_clipped()) || self.is_zero(column))
            .then_some(change)
    }

    fn is_zero(&self, column: usize) -> bool {
        let energy = self.source_energies[column];
        self.products[column] == -energy && self.error_energies[column] == energy
    }

    pub fn problem(&self, precision: Precision) -> Option<String> {
        if self.rows < LEAST_ROWS {
            return None;
        }
        let count = self.source_energies.len();
        let usual_energy = self.source_energies.iter().sum::<f32>() / count as f32;
        let changes: Vec<Option<f32>> =
            (0..count).map(|column| self.odd_change(column, usual_energy, precision)).collect();
        let few_are_odd = changes.iter().flatten().count() <= count.div_ceil(COLUMNS_PER_HUGE_CHANNEL);
        let mut lost = Tally::default();
        let mut scaled = Tally::default();
        for (column, change) in changes.iter().enumerate() {
            let Some(change) = change else { continue };
            // A codebook's entry fits the important columns of its group, and may give the others any size and sign.
            let group = changes.iter().skip(column / CODEBOOK_GROUP * CODEBOOK_GROUP).take(CODEBOOK_GROUP);
            let is_neglected = precision.has_codebook()
                && change.abs() < 1.25
                && 2 * group.flatten().count() < CODEBOOK_GROUP;
            // A correction of earlier layers may rescale the column of one of the stream's huge channels.
            let is_corrected = precision.encoding.bits() < 8.0 && change.abs() < 1.25 && few_are_odd;
            lost.note(self.is_zero(column), column);
            scaled.note(!is_neglected && !is_corrected, column);
        }
        lost.describe("column", "all zeros")
            .or_else(|| scaled.describe("column", "larger or smaller than the source's"))
    }
}
