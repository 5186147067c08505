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
}

impl Layout {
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
            values.push(row[origin - decoded.start]);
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
        match self {
            Self::Same | Self::Softplus | Self::WithoutMiddleAxis => index,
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
