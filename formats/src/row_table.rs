//! A matrix that is too large to load, whose rows are read one at a time from where they lie.

use std::sync::Arc;

use crate::scaled::MX_BLOCK;
use crate::split::decode_narrow;
use crate::{Encoding, Result, Tensor, ensure};

/// Matrices of one width, one below the other.
#[derive(Clone, Default)]
pub struct RowTable {
    pieces: Vec<Piece>,
    change: Option<RowChange>,
}

type RowChange = Arc<dyn Fn(&mut [f32]) + Send + Sync>;

#[derive(Clone)]
struct Piece {
    values: Tensor,
    scales: Option<Tensor>,
}

impl RowTable {
    /// A table of one piece, without scales beside it.
    pub fn of(values: Tensor) -> Self {
        Self { pieces: vec![Piece { values, scales: None }], change: None }
    }

    /// The same table, whose rows go through `change` as they are read.
    pub fn changed(self, change: impl Fn(&mut [f32]) + Send + Sync + 'static) -> Self {
        Self { change: Some(Arc::new(change)), ..self }
    }

    /// `scales` has one for a whole matrix in FP8, or one for each 32 of its values.
    pub fn push(&mut self, values: Tensor, scales: Option<Tensor>) -> Result<()> {
        if let Some(scale) = scales.as_ref().filter(|scales| scales.rows() * scales.columns() == 1) {
            return self.push(values.with_scales(scale.to_f32())?, None);
        }
        let expected = [values.rows(), values.columns().div_ceil(MX_BLOCK)];
        ensure!(
            scales
                .as_ref()
                .is_none_or(|scales| values.encoding() == Encoding::E4M3 && scales.shape() == expected),
            "it is neither floating point nor FP8 with one scale or one for each 32 values; use the released checkpoint"
        );
        self.pieces.push(Piece { values, scales });
        Ok(())
    }

    /// The row must exist, and `out` be as long.
    pub fn decode_row(&self, mut row: usize, out: &mut [f32]) {
        for Piece { values, scales } in &self.pieces {
            if row < values.rows() {
                match scales {
                    Some(scales) => decode_narrow(values, scales, [row, row], out),
                    None => values.decode_rows(row, out),
                }
                return self.change.iter().for_each(|change| change(out));
            }
            row -= values.rows();
        }
        unreachable!("the table's shape has been checked");
    }
}
