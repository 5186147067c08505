//! Heads that GGUF lists in another order than checkpoints do. Nothing is rounded on the way.

use denforge_formats::{Encoding, Result, Tensor};
use rayon::prelude::*;

/// Runs of rows or columns that a checkpoint lays out as `[outer][inner]`, and GGUF as `[inner][outer]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transposition {
    pub axis: Axis,
    pub outer: usize,
    pub inner: usize,
    /// The rows or columns in each run.
    pub run: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Axis {
    /// Those before `first` stay where they are.
    Rows {
        first: usize,
    },
    Columns,
}

impl Transposition {
    /// `None` if nothing would move.
    pub fn unless_trivial(self) -> Option<Self> {
        (self.outer > 1 && self.inner > 1).then_some(self)
    }

    pub fn inverse(self) -> Self {
        Self { outer: self.inner, inner: self.outer, ..self }
    }

    fn origin(self, run: usize) -> usize {
        run % self.outer * self.inner + run / self.outer
    }

    /// Whether the stored bytes can move as they are. If runs of columns cut through blocks, F32 takes over.
    pub fn keeps(self, encoding: Encoding) -> bool {
        encoding.fills_blocks(self.run) || matches!(self.axis, Axis::Rows { .. })
    }

    pub fn apply(self, tensor: &Tensor) -> Result<Tensor> {
        if let Axis::Rows { first } = self.axis {
            let moved = |offset: usize| first + self.origin(offset / self.run) * self.run + offset % self.run;
            return Ok(tensor.reordered(|row| row.checked_sub(first).map_or(row, moved)));
        }
        if !self.keeps(tensor.encoding()) {
            return self.apply(&Tensor::from_f32(tensor.shape().to_vec(), &tensor.to_f32())?);
        }
        let runs = self.outer * self.inner;
        let mut data = Vec::with_capacity(tensor.data().len());
        let bytes = tensor.row_bytes() / runs;
        for row in tensor.data().chunks_exact(tensor.row_bytes()) {
            (0..runs).for_each(|run| data.extend_from_slice(&row[self.origin(run) * bytes..][..bytes]));
        }
        Tensor::new(tensor.encoding(), tensor.shape().to_vec(), data)?.with_scales(tensor.scales().to_vec())
    }
}

/// Rows become columns. A quantized matrix becomes F32.
pub fn transposed(matrix: &Tensor) -> Result<Tensor> {
    columns_as_rows(matrix, matrix.columns(), |column| column)
}

/// The same for so many rows, of which the `i`th is the column `origin(i)`.
pub(super) fn columns_as_rows(
    matrix: &Tensor,
    count: usize,
    origin: impl Fn(usize) -> usize,
) -> Result<Tensor> {
    let origins = Vec::from_iter((0..count).map(origin));
    let shape = vec![count, matrix.rows()];
    match matrix.encoding() {
        Encoding::F16 | Encoding::Bf16 => {
            Tensor::new(matrix.encoding(), shape, gather::<2>(matrix, &origins))
        }
        Encoding::F32 => Tensor::new(Encoding::F32, shape, gather::<4>(matrix, &origins)),
        _ => {
            let decoded = Tensor::from_f32(matrix.shape().to_vec(), &matrix.to_f32())?;
            Tensor::new(Encoding::F32, shape, gather::<4>(&decoded, &origins))
        }
    }
}

/// A band of columns at a time, so that each line of the cache is read once.
fn gather<const BYTES: usize>(matrix: &Tensor, columns: &[usize]) -> Vec<u8> {
    const BAND: usize = 32;
    let rows = matrix.rows();
    let mut out = vec![[0; BYTES]; columns.len() * rows];
    out.par_chunks_mut(BAND * rows).zip(columns.par_chunks(BAND)).for_each(|(out, columns)| {
        for row in 0..rows {
            let values = matrix.row(row).as_chunks().0;
            for (index, &column) in columns.iter().enumerate() {
                out[index * rows + row] = values[column];
            }
        }
    });
    out.into_flattened()
}
