//! Products of two F32 buffers, for the sums that calibration gathers over tokens.

use std::ops::Range;

use rayon::prelude::*;

use super::float::MAX_DEPTH;
use super::tiles::Tiles;
use super::{ROW_UNIT, rough};
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::{Isa, Kernel, Simd};
use crate::{Activations, CrossSum};

const COLUMNS_PER_TASK: usize = 3 * ROW_UNIT;
const ROWS_PER_TASK: usize = 288;

pub fn transpose(x: &Buffer) -> Buffer {
    const SIDE: usize = 16;
    let length = x.rows();
    let mut out = Buffer::new(x.columns(), x.rows());
    out.par_chunks_mut(SIDE * length).enumerate().for_each(|(band, out)| {
        for rows in spans(0..length, SIDE) {
            let mut square = [[0.0; SIDE]; SIDE];
            for (index, row) in rows.clone().enumerate() {
                for (line, &value) in square.iter_mut().zip(&x.row(row)[band * SIDE..]) {
                    line[index] = value;
                }
            }
            for (out, line) in out.chunks_exact_mut(length).zip(&square) {
                out[rows.clone()].copy_from_slice(&line[..rows.len()]);
            }
        }
    });
    out
}

pub fn add_sums(
    isa: Isa,
    activations: Activations,
    x: &Buffer,
    gram: Option<&mut Buffer>,
    cross: Option<CrossSum<Buffer>>,
) {
    assert!(gram.as_ref().is_none_or(|gram| gram.rows() == x.columns() && gram.columns() == x.columns()));
    if let Some(CrossSum { errors, sum }) = &cross {
        assert!(errors.rows() == x.rows() && sum.rows() == x.columns() && sum.columns() == errors.columns());
    }
    if x.is_empty() {
        return;
    }
    if activations != Activations::F32 && isa.has_int_kernels() {
        return rough::add_sums(isa, x, gram, cross);
    }
    let turned = transpose(x);
    if let Some(gram) = gram {
        add_product(isa, gram, &turned, x, true);
    }
    if let Some(CrossSum { errors, sum }) = cross {
        add_product(isa, sum, &turned, errors, false);
    }
}

fn add_product(isa: Isa, sum: &mut Buffer, left: &Buffer, right: &Buffer, upper_only: bool) {
    let rows_for = |columns: Range<usize>| {
        let height = if upper_only { columns.end.min(left.rows()) } else { left.rows() };
        spans(0..height, ROWS_PER_TASK).map(move |rows| (rows, columns.clone()))
    };
    let tasks: Vec<_> = spans(0..right.columns(), COLUMNS_PER_TASK).flat_map(rows_for).collect();
    let sum = sum.share();
    let depth = left.columns().div_ceil(left.columns().div_ceil(MAX_DEPTH));
    tasks.into_par_iter().with_max_len(1).for_each(|(rows, columns)| {
        // SAFETY: the tasks are disjoint rectangles of the sum.
        let mut out = unsafe { sum.window(rows.clone(), columns.clone()) };
        let mut panels = Buffer::new(COLUMNS_PER_TASK, depth);
        for inner in spans(0..left.columns(), depth) {
            isa.run(Pack { right, rows: inner.clone(), columns: columns.clone(), panels: &mut panels });
            let tokens = rows.clone();
            let width = columns.len();
            let panels = &mut *panels;
            let out = &mut out;
            isa.run(Tiles { x: left, tokens, columns: inner, panels, width, accumulate: true, out });
        }
    });
}

/// Copies a block into panels of `[row][S::PANEL columns]`, padded with zeros.
struct Pack<'a> {
    right: &'a Buffer,
    rows: Range<usize>,
    columns: Range<usize>,
    panels: &'a mut [f32],
}

impl Kernel for Pack<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for (index, row) in self.rows.clone().enumerate() {
            for (panel, values) in self.right.row(row)[self.columns.clone()].chunks(S::PANEL).enumerate() {
                let line = &mut self.panels[(panel * self.rows.len() + index) * S::PANEL..][..S::PANEL];
                if values.len() == S::PANEL {
                    line.copy_from_slice(values);
                } else {
                    line.fill(0.0);
                    line[..values.len()].copy_from_slice(values);
                }
            }
        }
    }
}
