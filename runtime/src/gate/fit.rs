//! Finds the scales for rows and columns that best turn the source's matrix into a file's.

use denforge_formats::Tensor;
use rayon::prelude::*;

use super::rows::ChannelScales;

const MAX_ROUNDS: usize = 12;
/// Rows are summed in chunks of a fixed size, so that the result does not depend on the threads.
const CHUNK_ROWS: usize = 256;

/// What some rows say of each column's scale: it is the product over the energy.
struct ColumnSums {
    products: Vec<f32>,
    energies: Vec<f32>,
    file_energy: f64,
    fitted_energy: f64,
}

impl ColumnSums {
    fn new(columns: usize) -> Self {
        Self {
            products: vec![0.0; columns],
            energies: vec![0.0; columns],
            file_energy: 0.0,
            fitted_energy: 0.0,
        }
    }

    fn add(&mut self, other: &Self) {
        self.products.iter_mut().zip(&other.products).for_each(|(sum, more)| *sum += more);
        self.energies.iter_mut().zip(&other.energies).for_each(|(sum, more)| *sum += more);
        self.file_energy += other.file_energy;
        self.fitted_energy += other.fitted_energy;
    }

    /// Gives the row's own best scale under these column scales.
    fn add_row(&mut self, source: &[f32], file: &[f32], column_scales: &[f32]) -> f32 {
        let mut product = 0.0;
        let mut energy = 0.0;
        let mut file_energy = 0.0;
        for ((weight, scale), &found) in source.iter().zip(column_scales).zip(file) {
            let scaled = f64::from(weight * scale);
            product += scaled * f64::from(found);
            energy += scaled * scaled;
            file_energy += f64::from(found * found);
        }
        if energy == 0.0 || file_energy == 0.0 {
            return 1.0;
        }
        let row_scale = product / energy;
        self.file_energy += file_energy;
        self.fitted_energy += row_scale * row_scale * energy;
        // A row's rounding noise grows with the row, so every row counts the same.
        let share = (1.0 / file_energy) as f32;
        let row_scale = row_scale as f32;
        for (column, (weight, found)) in source.iter().zip(file).enumerate() {
            self.products[column] += share * row_scale * weight * found;
            self.energies[column] += share * (row_scale * weight).powi(2);
        }
        row_scale
    }
}

/// Fits rows and columns in turn by least squares, until no column's scale moves by over `tolerance`.
pub fn channel_scales(source: &Tensor, file: &Tensor, tolerance: f32) -> ChannelScales {
    fit(source, file, vec![1.0; source.columns()], MAX_ROUNDS, tolerance)
}

/// Fits the rows alone, where the columns' scales are known.
pub fn row_scales(source: &Tensor, file: &Tensor, columns: &[f32]) -> ChannelScales {
    fit(source, file, columns.to_vec(), 1, 0.0)
}

fn fit(
    source: &Tensor,
    file: &Tensor,
    mut columns: Vec<f32>,
    rounds: usize,
    tolerance: f32,
) -> ChannelScales {
    let width = source.columns();
    let mut rows = vec![1.0; source.rows()];
    for round in 1.. {
        let sum_chunk = |(chunk, row_scales): (usize, &mut [f32])| {
            let mut sums = ColumnSums::new(width);
            let mut source_row = vec![0.0; width];
            let mut file_row = vec![0.0; width];
            for (index, row_scale) in (chunk * CHUNK_ROWS..).zip(row_scales) {
                source.decode_rows(index, &mut source_row);
                file.decode_rows(index, &mut file_row);
                *row_scale = sums.add_row(&source_row, &file_row, &columns);
            }
            sums
        };
        let chunks: Vec<ColumnSums> = rows.par_chunks_mut(CHUNK_ROWS).enumerate().map(sum_chunk).collect();
        let mut sums = ColumnSums::new(width);
        chunks.iter().for_each(|chunk| sums.add(chunk));

        let ratios = sums.products.iter().zip(&sums.energies);
        let next: Vec<f32> =
            ratios.map(|(product, &energy)| if energy > 0.0 { product / energy } else { 1.0 }).collect();
        let has_settled =
            next.iter().zip(&columns).all(|(new, old)| (new - old).abs() <= tolerance * old.abs());
        if has_settled || round == rounds {
            // Coarse encoders shrink weights, which is part of their error and not of the fold.
            let growth = (sums.file_energy / sums.fitted_energy).sqrt() as f32;
            if growth.is_finite() {
                rows.iter_mut().for_each(|scale| *scale *= growth);
            }
            break;
        }
        columns = next;
    }
    ChannelScales { rows, columns }
}
