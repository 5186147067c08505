//! The orders in which llama.cpp wants a tower's values.

use std::ops::Range;

use denforge_formats::Tensor;

#[derive(Clone, Copy)]
pub enum Layout {
    Same,
    /// A convolution over two frames becomes one for each.
    Frame(usize),
    /// The last axis has pixels of three channels, and becomes three planes.
    Planes,
    /// The same, with each plane as a square.
    SquarePlanes,
    SwappedOuterAxes,
    WithoutMiddleAxis,
    Softplus,
    /// The last axis has two frames of three square planes, which are added up.
    SummedFrames,
    /// In each of so many heads, the two halves of the rows become adjacent pairs.
    InterleavedHeads(usize),
    /// Queries, keys and values of so many heads. In the first two, pairs for the width and for the height take
    /// turns, and are sorted into two halves.
    SortedPairs(usize),
    /// This row alone.
    Row(usize),
}

impl Layout {
    /// Whether a matrix's bias must move as its rows do.
    pub fn moves_rows(self) -> bool {
        matches!(self, Self::InterleavedHeads(_) | Self::SortedPairs(_))
    }

    pub fn shape(self, stored: &[usize]) -> Option<Vec<usize>> {
        match (self, stored) {
            (Self::Same | Self::Softplus, _) => Some(stored.to_vec()),
            (Self::Frame(_), &[rows, channels, 2, height, width]) => {
                Some(vec![rows, channels, height, width])
            }
            (Self::Planes, [.., columns]) if columns % 3 == 0 => Some(stored.to_vec()),
            (Self::SquarePlanes, &[rows, columns]) => {
                let side = (columns / 3).isqrt();
                (3 * side * side == columns).then(|| vec![rows, 3, side, side])
            }
            (Self::SwappedOuterAxes, &[first, second, columns]) => Some(vec![second, first, columns]),
            (Self::WithoutMiddleAxis, &[rows, 1, columns]) => Some(vec![rows, columns]),
            (Self::SummedFrames, &[rows, columns]) if columns % 2 == 0 => {
                Self::SquarePlanes.shape(&[rows, columns / 2])
            }
            (Self::InterleavedHeads(heads), [rows] | [rows, _]) if rows % (2 * heads) == 0 => {
                Some(stored.to_vec())
            }
            (Self::SortedPairs(heads), [rows] | [rows, _]) if rows % (12 * heads) == 0 => {
                Some(stored.to_vec())
            }
            (Self::Row(row), &[rows, columns]) if row < rows => Some(vec![columns]),
            _ => None,
        }
    }

    /// The values at these indices, from the tensor as the checkpoint has it.
    pub fn arrange(self, stored: &Tensor, indices: Range<usize>) -> Vec<f32> {
        let columns = stored.columns();
        let mut values = Vec::with_capacity(indices.len());
        let mut row = vec![0.0; columns];
        let mut decoded = 0..0;
        for index in indices {
            let origin = self.origin(stored.shape(), index);
            if !decoded.contains(&origin) {
                let start = origin - origin % columns;
                stored.decode_rows(start / columns, &mut row);
                decoded = start..start + columns;
            }
            let column = origin - decoded.start;
            values.push(match self {
                Self::SummedFrames => row[column] + row[column + columns / 2],
                _ => row[column],
            });
        }
        if let Self::Softplus = self {
            values.iter_mut().for_each(|value| *value = value.max(0.0) + (-value.abs()).exp().ln_1p());
        }
        values
    }

    /// Where the source has the value at `index`.
    fn origin(self, stored: &[usize], index: usize) -> usize {
        let columns = stored[stored.len() - 1];
        let column = index % columns;
        // A bias has one value for each row.
        let each = if stored.len() == 1 { 1 } else { columns };
        let within_heads = |head_dim: usize, origin: fn(usize, usize) -> usize| {
            let within = index / each % head_dim;
            index - within * each + origin(within, head_dim / 2) * each
        };
        match self {
            Self::Same | Self::Softplus | Self::WithoutMiddleAxis => index,
            Self::SummedFrames => index / (columns / 2) * columns + index % (columns / 2),
            Self::InterleavedHeads(heads) => {
                within_heads(stored[0] / heads, |row, half| row / 2 + row % 2 * half)
            }
            Self::SortedPairs(_) if index / each >= stored[0] / 3 * 2 => index,
            Self::SortedPairs(heads) => {
                within_heads(stored[0] / 3 / heads, |row, half| row % half / 2 * 4 + row / half * 2 + row % 2)
            }
            Self::Row(row) => row * columns + index,
            Self::Frame(frame) => {
                let pixels = stored[3] * columns;
                (2 * (index / pixels) + frame) * pixels + index % pixels
            }
            Self::Planes | Self::SquarePlanes => {
                let pixels = columns / 3;
                index - column + 3 * (column % pixels) + column / pixels
            }
            Self::SwappedOuterAxes => {
                let row = index / columns;
                (row % stored[0] * stored[1] + row / stored[0]) * columns + column
            }
        }
    }
}
