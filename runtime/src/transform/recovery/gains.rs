//! The factor by which a file has each row or column of the source's matrix, and how well that is known.

use denforge_archs::Side;
use rayon::prelude::*;

use super::Pair;

/// Rows are summed in chunks of a fixed size, so that the result does not depend on the threads.
const CHUNK_ROWS: usize = 256;

/// One factor.
#[derive(Clone, Copy)]
pub struct Gain {
    /// Of its magnitude.
    pub log: f64,
    pub is_negative: bool,
    /// The variance that noise gives the logarithm.
    pub chance: f64,
    /// How far an encoder may move the logarithm of every gain alike, as some shrink weights and some do not.
    pub bias: f64,
}

impl Gain {
    pub const ONE: Self = Self { log: 0.0, is_negative: false, chance: 0.0, bias: 0.0 };

    pub fn inverse(self) -> Self {
        Self { log: -self.log, ..self }
    }

    pub fn value(self) -> f32 {
        (if self.is_negative { -self.log.exp() } else { self.log.exp() }) as f32
    }

    pub fn variance(self) -> f64 {
        self.chance + self.bias * self.bias
    }

    /// The best estimate from several of one factor.
    pub fn pooled(gains: &[Self]) -> Option<Self> {
        let total: f64 = gains.iter().map(|gain| gain.variance().recip()).sum();
        let share = |gain: &Self| gain.variance().recip() / total;
        let mean = |of: fn(&Self) -> f64| gains.iter().map(|gain| share(gain) * of(gain)).sum::<f64>();
        (!gains.is_empty()).then(|| Self {
            log: mean(|gain| gain.log),
            is_negative: mean(|gain| f64::from(u8::from(gain.is_negative))) > 0.5,
            chance: gains.iter().map(|gain| share(gain).powi(2) * gain.chance).sum(),
            bias: mean(|gain| gain.bias),
        })
    }
}

#[derive(Clone, Copy, Default)]
pub struct Sums {
    expected: f64,
    product: f64,
    found: f64,
}

impl Sums {
    pub fn of(expected: &[f32], found: &[f32]) -> Self {
        let mut sums = Self::default();
        expected.iter().zip(found).for_each(|(&expected, &found)| sums.add(expected, found, 1.0));
        sums
    }

    fn add(&mut self, expected: f32, found: f32, weight: f64) {
        let [expected, found] = [expected, found].map(f64::from);
        self.expected += weight * expected * expected;
        self.product += weight * expected * found;
        self.found += weight * found * found;
    }

    /// The share of the file's energy that no factor explains. It is not a number if a side is all zeros.
    pub fn unexplained(self) -> f64 {
        1.0 - self.product * self.product / (self.expected * self.found)
    }

    /// `None` if the two sides have too little in common.
    fn gain(self, values: usize, usual_noise: f32) -> Option<Gain> {
        let unexplained = Some(self.unexplained()).filter(|&share| share < 0.8)?;
        // A few values may agree by chance.
        let noise = (unexplained / (1.0 - unexplained)).max(0.25 * f64::from(usual_noise));
        // The ratio of the lengths lies midway between the fits of each side to the other.
        let log = 0.5 * (self.found / self.expected).ln();
        Some(Gain { log, is_negative: self.product < 0.0, chance: noise / values as f64, bias: 0.75 * noise })
    }
}

impl Pair {
    /// Of each row or column of a matrix.
    pub fn gains(&self, side: Side) -> Vec<Option<Gain>> {
        let [rows, width] = [self.found.rows(), self.found.columns()];
        let (sums, values): (Vec<Sums>, usize) = match side {
            Side::Rows => {
                ((0..rows).into_par_iter().map(|row| self.with_row(row, Sums::of)).collect(), width)
            }
            _ => (self.column_sums(), rows),
        };
        sums.into_iter().map(|sums| sums.gain(values, self.noise)).collect()
    }

    /// Of each entry of a norm or a bias.
    pub fn gains_of_entries(&self) -> Vec<Option<Gain>> {
        let [expected, found] = [&self.expected, &self.found].map(|side| side.to_f32());
        let usual = found.iter().map(|value| value * value).sum::<f32>() / found.len() as f32;
        // A small entry has as much noise as the others if it was rotated, or stored as its difference from one.
        let noise = |found: f32| self.noise * (usual / (found * found)).clamp(1.0, 1e12);
        expected
            .into_iter()
            .zip(found)
            .map(|(expected, found)| Sums::of(&[expected], &[found]).gain(1, noise(found)))
            .collect()
    }

    fn with_row<T>(&self, index: usize, take: impl FnOnce(&[f32], &[f32]) -> T) -> T {
        let [expected, found] =
            [&self.expected, &self.found].map(|side| side.slice(index..index + 1).to_f32());
        take(&expected, &found)
    }

    fn column_sums(&self) -> Vec<Sums> {
        let none = vec![Sums::default(); self.found.columns()];
        let sum_chunk = |rows: Vec<usize>| {
            let mut columns = none.clone();
            for row in rows {
                self.with_row(row, |expected, found| {
                    // A row's noise grows with the row, so every row counts the same.
                    let energy: f64 = found.iter().map(|&value| f64::from(value).powi(2)).sum();
                    let weight = if energy > 0.0 { energy.recip() } else { 0.0 };
                    for (sums, (&expected, &found)) in columns.iter_mut().zip(expected.iter().zip(found)) {
                        sums.add(expected, found, weight);
                    }
                });
            }
            columns
        };
        let chunks: Vec<Vec<Sums>> =
            (0..self.found.rows()).into_par_iter().chunks(CHUNK_ROWS).map(sum_chunk).collect();
        let mut columns = none;
        for (column, more) in chunks.iter().flat_map(|chunk| chunk.iter().enumerate()) {
            columns[column].expected += more.expected;
            columns[column].product += more.product;
            columns[column].found += more.found;
        }
        columns
    }
}
