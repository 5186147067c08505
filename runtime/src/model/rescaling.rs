//! Scales for a tensor's rows and columns, which are applied as it is read.

use std::sync::Arc;

use denforge_formats::{Encoding, Result, Tensor, decode_row};
use half::bf16;
use rayon::prelude::*;

/// Each list has the factors of each part, or one set for all parts, or none.
#[derive(Clone, Default)]
pub struct Rescaling {
    pub rows: Vec<Arc<[f32]>>,
    /// A small tensor may have one for each of its values instead.
    pub columns: Vec<Arc<[f32]>>,
    /// Whether BF16 will do for the result, which halves the memory of a stack of experts.
    pub is_coarse: bool,
}

impl Rescaling {
    /// Takes one part's rows from `first` on. Their tensor scale stays apart.
    pub(super) fn apply(&self, rows: &Tensor, part: usize, first: usize) -> Result<Tensor> {
        let [row_factors, column_factors] =
            [&self.rows, &self.columns].map(|all| all.get(part).or(all.first()));
        let encoding = if self.is_coarse { Encoding::Bf16 } else { Encoding::F32 };
        let width = rows.columns();
        let row_bytes = width * encoding.bits() as usize / 8;
        let mut data = vec![0; rows.rows() * row_bytes];
        let rescale = |values: &mut Vec<f32>, (index, out): (usize, &mut [u8])| {
            decode_row(rows.encoding(), rows.row(index), values);
            if let Some(factors) = row_factors {
                values.iter_mut().for_each(|value| *value *= factors[first + index]);
            }
            if let Some(factors) = column_factors {
                let factors = &factors[(first + index) * width % factors.len()..];
                values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
            }
            if self.is_coarse {
                let pairs = out.as_chunks_mut().0.iter_mut().zip(values);
                pairs.for_each(|(out, value)| *out = bf16::from_f32(*value).to_le_bytes());
            } else {
                out.as_chunks_mut()
                    .0
                    .iter_mut()
                    .zip(values)
                    .for_each(|(out, value)| *out = value.to_le_bytes());
            }
        };
        data.par_chunks_mut(row_bytes)
            .with_min_len(64)
            .enumerate()
            .for_each_init(|| vec![0.0; width], rescale);
        rows.release();
        Tensor::new(encoding, rows.shape().to_vec(), data)?.with_scales(rows.scales().to_vec())
    }
}
