//! Parallel walks over a tensor's decoded rows.

use denforge_formats::{Encoding, Result, Tensor, invalid};
use rayon::prelude::*;

const VALUES_PER_TASK: usize = 1 << 15;

/// Calls `encode` on runs of whole rows, in parallel.
pub fn encode_rows(
    tensor: &Tensor,
    encoding: Encoding,
    encode: impl Fn(&[f32], &mut [u8]) + Sync,
) -> Result<Tensor> {
    let columns = tensor.columns();
    let rows_per_task = VALUES_PER_TASK.div_ceil(columns);
    let row_bytes =
        encoding.row_bytes(columns).ok_or_else(|| invalid!("{encoding} cannot hold rows of {columns}"))?;
    let mut data = vec![0; tensor.rows() * row_bytes];
    let tasks = data.par_chunks_mut(rows_per_task * row_bytes).enumerate();
    tasks.for_each_init(Vec::new, |values, (task, out)| {
        values.resize(out.len() / row_bytes * columns, 0.0);
        tensor.decode_rows(task * rows_per_task, values);
        encode(values, out);
    });
    Tensor::new(encoding, tensor.shape().to_vec(), data)
}

pub fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)))
}

/// Each row's largest magnitude.
pub fn row_peaks(tensor: &Tensor) -> impl IndexedParallelIterator<Item = f32> {
    (0..tensor.rows()).into_par_iter().map_init(
        || vec![0.0; tensor.columns()],
        |values, row| {
            tensor.decode_rows(row, values);
            largest_magnitude(values)
        },
    )
}

pub fn peak(tensor: &Tensor) -> f32 {
    row_peaks(tensor).reduce(|| 0.0, f32::max)
}
