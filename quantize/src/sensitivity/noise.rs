//! The error of each type on a matrix's weights, without calibration.

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Encoding, Result, RowTable, Source, Tensor, TensorInfo};
use denforge_runtime::Model;
use rayon::prelude::*;

use crate::rounding::sum_of_squares;
use crate::{Choice, encode};

/// Rows on which a type's error is measured.
const SAMPLE_ROWS: usize = 64;
/// One of them counts for at most so many times the median row.
const MOST_ROW_ENERGY: f64 = 4.0;

fn choice(tensor: &Tensor, encoding: Encoding, scaled: bool) -> Choice {
    let target = TensorInfo { encoding, scaled: scaled && encoding == Encoding::NVFP4, ..tensor.info("") };
    Choice::new(target, tensor.encoding())
}

/// The parts of a tensor in this type. Of a table it gives one row.
pub fn rounded_plainly(model: &Model, spec: &TensorSpec, encoding: Encoding) -> Result<Vec<Tensor>> {
    let round = |index: usize| {
        let part = if spec.role == Role::Table { sample(model, spec, 1) } else { model.part(spec, index) }?;
        encode(part.clone(), &choice(&part, encoding, false))
    };
    (0..spec.parts()).into_par_iter().map(round).collect()
}

/// Up to so many rows from all over its first matrix, in F32.
fn sample(model: &Model, spec: &TensorSpec, most: usize) -> Result<Tensor> {
    let (matrix, all) = match spec.role {
        Role::Table => (model.table(&spec.name)?, spec.shape[0]),
        _ => model.part(spec, 0).map(|matrix| (RowTable::of(matrix.clone()), matrix.rows()))?,
    };
    let rows = all.min(most);
    let columns = spec.shape[spec.shape.len() - 1];
    let mut values = vec![0.0; rows * columns];
    for (row, out) in values.chunks_exact_mut(columns).enumerate() {
        matrix.decode_row(row * all / rows, out);
    }
    Tensor::from_f32(vec![rows, columns], &values)
}

/// The root mean square of rows from all over the matrix.
pub fn usual_weight(model: &Model, spec: &TensorSpec) -> Result<f32> {
    let values = sample(model, spec, SAMPLE_ROWS)?.to_f32();
    Ok((sum_of_squares(&values) / values.len() as f64).sqrt() as f32)
}

/// Each type's squared error, without calibration, over what it keeps of rows from all over the matrix.
pub fn noises(model: &Model, spec: &TensorSpec, types: &[Encoding]) -> Result<Vec<f64>> {
    let sample = sample(model, spec, SAMPLE_ROWS)?;
    let values = sample.to_f32();
    let source = model.info(spec)?.encoding;
    let noise = |&encoding: &Encoding| {
        let choice = choice(&sample, encoding, spec.takes_scale);
        let from_source = Choice { source, ..choice.clone() };
        if !from_source.rounds() || from_source.repacks_mxfp4() {
            return Ok(0.0);
        }
        let lost = distance_of_rows(&encode(sample.clone(), &choice)?.to_f32(), &values, sample.columns());
        Ok(lost / (1.0 - lost).max(0.5))
    };
    types.par_iter().map(noise).collect()
}

/// Squared, and over the square of `expected`.
pub fn relative_distance(found: &[f32], expected: &[f32]) -> f64 {
    let error: f64 = found.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    error / sum_of_squares(expected).max(1e-60)
}

/// As [`relative_distance`], but no row counts for much more than a usual one. One huge weight would otherwise
/// hide the error of all the others, and a coarse type might hit it by chance.
fn distance_of_rows(found: &[f32], expected: &[f32], columns: usize) -> f64 {
    let mut energies: Vec<f64> =
        expected.chunks(columns).map(sum_of_squares).filter(|&energy| energy > 0.0).collect();
    energies.sort_by(f64::total_cmp);
    let most = MOST_ROW_ENERGY * energies.get(energies.len() / 2).unwrap_or(&0.0);
    let weight = |row: &[f32]| sum_of_squares(row).min(most);
    let rows = found.chunks(columns).zip(expected.chunks(columns));
    let error: f64 =
        rows.map(|(found, expected)| weight(expected) * relative_distance(found, expected)).sum();
    error / expected.chunks(columns).map(weight).sum::<f64>().max(1e-60)
}
