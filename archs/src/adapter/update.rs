//! What an adapter does to one matrix, applied to any of its rows in F32.

use std::ops::Range;
use std::sync::OnceLock;

use denforge_formats::{Result, Tensor, decode_row, row_runs};
use denforge_kernels::Isa;
use rayon::prelude::*;

/// A matrix with one side of the rank's length, anywhere within a tensor of floats.
#[derive(Clone)]
pub struct Factor {
    pub tensor: Tensor,
    pub first: usize,
    /// From one row or column of the weight to the next.
    pub stride: usize,
    pub rank_stride: usize,
}

impl Factor {
    fn at(&self, index: usize, along_rank: usize) -> f32 {
        let size = self.tensor.row_bytes() / self.tensor.columns();
        let place = self.first + index * self.stride + along_rank * self.rank_stride;
        let mut value = [0.0];
        decode_row(self.tensor.encoding(), &self.tensor.data()[place * size..][..size], &mut value);
        value[0]
    }
}

#[derive(Clone)]
pub enum Update {
    LowRank {
        of_rows: Factor,
        of_columns: Factor,
        rank: usize,
        scale: f32,
    },
    /// DoRA: the length that each row is given.
    RowLengths(Tensor),
    /// DoRA on an embedding. The factors that give these lengths need the whole table, and so are kept.
    ColumnLengths(Tensor, OnceLock<Vec<f32>>),
    /// New values for some tokens.
    Rows(Vec<usize>, Tensor),
    /// A vector's change, and its scale.
    Added(Tensor, f32),
}

/// A tensor of the base, and what is done to it in turn.
pub struct Merge<'a> {
    /// Gives some of the base's rows.
    pub base: &'a dyn Fn(Range<usize>) -> Result<Vec<f32>>,
    pub rows: usize,
    pub columns: usize,
    pub updates: &'a [Update],
}

impl Merge<'_> {
    /// A row's values do not depend on which others are asked for.
    pub fn rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let columns = self.columns;
        let mut values = (self.base)(rows.clone())?;
        for (index, update) in self.updates.iter().enumerate() {
            match update {
                Update::LowRank { of_rows, of_columns, rank, scale } => {
                    let directions =
                        (0..rank * columns).map(|at| scale * of_columns.at(at % columns, at / columns));
                    let directions: Vec<f32> = directions.collect();
                    values.par_chunks_mut(columns).zip(rows.clone()).for_each(|(values, row)| {
                        for (along_rank, direction) in directions.chunks(columns).enumerate() {
                            add_multiple(values, of_rows.at(row, along_rank), direction);
                        }
                    });
                }
                Update::RowLengths(lengths) => {
                    for (row, length) in values.chunks_mut(columns).zip(&lengths.to_f32()[rows.clone()]) {
                        let factor =
                            factor_for(*length, row.iter().map(|&value| f64::from(value).powi(2)).sum());
                        row.iter_mut().for_each(|value| *value *= factor);
                    }
                }
                Update::ColumnLengths(lengths, kept) => {
                    let factors = match kept.get() {
                        Some(factors) => factors,
                        None => {
                            let factors =
                                Merge { updates: &self.updates[..index], ..*self }.column_factors(lengths)?;
                            kept.get_or_init(|| factors)
                        }
                    };
                    values
                        .iter_mut()
                        .zip(factors.iter().cycle())
                        .for_each(|(value, factor)| *value *= factor);
                }
                Update::Rows(tokens, new) => {
                    for (place, token) in tokens.iter().enumerate().filter(|(_, token)| rows.contains(token))
                    {
                        new.decode_rows(place, &mut values[(token - rows.start) * columns..][..columns]);
                    }
                }
                Update::Added(change, scale) => add_multiple(&mut values, *scale, &change.to_f32()),
            }
        }
        Ok(values)
    }

    fn column_factors(&self, lengths: &Tensor) -> Result<Vec<f32>> {
        let mut squares = vec![0.0; self.columns];
        for run in row_runs(self.rows, self.columns, 1) {
            for row in self.rows(run)?.chunks(self.columns) {
                squares.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
            }
        }
        Ok(lengths
            .to_f32()
            .into_iter()
            .zip(squares)
            .map(|(length, square)| factor_for(length, square))
            .collect())
    }
}

/// Zeros stay zeros.
fn factor_for(length: f32, square: f64) -> f32 {
    if square > 0.0 { (f64::from(length) / square.sqrt()) as f32 } else { 0.0 }
}

fn add_multiple(values: &mut [f32], factor: f32, direction: &[f32]) {
    Isa::best().vectorize(
        #[inline(always)]
        || values.iter_mut().zip(direction).for_each(|(value, step)| *value += factor * step),
    );
}
