//! Calibration's sums over tokens, in bytes, so that a lane takes four terms at a time.
//!
//! Each term is a few percent off. The errors are independent, so they average out far below the
//! sampling noise of the sum itself.

#![expect(clippy::needless_range_loop, reason = "constant bounds vectorise")]

use std::ops::Range;

use denforge_formats::Q8_BLOCK;
use rayon::prelude::*;

use super::ROWS_PER_BATCH_TASK;
use super::int8_batch::{Input, SLAB_VECTORS, TOKEN_TILE};
use crate::cpu::primitives::buffer::{Buffer, Window};
use crate::cpu::primitives::lanes::{self, ROUNDER};
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::{BYTE_OFFSET, IntKernel, IntSimd, Isa, MAX_LANES};

/// Eight products of this with a byte fit an `i16`.
const LARGEST_CODE: f32 = 15.0;
/// Their bytes for a thousand tokens stay in the level 2 cache.
const ROWS_PER_TASK: usize = 5 * TOKEN_TILE;

/// The inner dimension must be whole blocks of 32.
pub fn add_product(isa: Isa, sum: &mut Buffer, left: &Buffer, right: &Buffer, upper_only: bool) {
    let columns_for = |rows: Range<usize>| {
        let first = if upper_only { rows.start } else { 0 };
        spans(first..right.columns(), ROWS_PER_BATCH_TASK).map(move |columns| (rows.clone(), columns))
    };
    let tasks: Vec<_> = spans(0..left.rows(), ROWS_PER_TASK).flat_map(columns_for).collect();
    let left = &Input::new(isa, left);
    let sum = sum.share();
    tasks.into_par_iter().with_max_len(1).for_each(|(rows, columns)| {
        // SAFETY: the tasks are disjoint rectangles of the sum.
        let out = unsafe { sum.window(rows.clone(), columns.clone()) };
        isa.run_int(Task { left, right, rows, columns, upper_only, out });
    });
}

struct Task<'a> {
    left: &'a Input,
    right: &'a Buffer,
    rows: Range<usize>,
    columns: Range<usize>,
    upper_only: bool,
    out: Window<'a>,
}

impl IntKernel for Task<'_> {
    #[inline(always)]
    fn run<S: IntSimd>(self, simd: S) {
        let Self { left, right, rows, columns, upper_only, mut out } = self;
        let width = S::RUNS * S::LANES;
        let blocks = right.rows() / Q8_BLOCK;
        let mut panels = Buffer::new(columns.len().div_ceil(width) * blocks, SLAB_VECTORS * width);
        for block in 0..blocks {
            for (index, part) in spans(columns.clone(), S::LANES).enumerate() {
                let slab = ((index / S::RUNS * blocks + block) * S::RUNS + index % S::RUNS) * SLAB_VECTORS;
                round_slab::<S>(right, block * Q8_BLOCK, part, &mut panels[slab * S::LANES..]);
            }
        }
        let mut sums = Buffer::new(TOKEN_TILE, width);
        for tile in spans(rows.clone(), TOKEN_TILE) {
            let panels = panels.chunks_exact(blocks * SLAB_VECTORS * width);
            for (part, panel) in spans(0..columns.len(), width).zip(panels) {
                if upper_only && columns.start + part.end <= tile.start {
                    continue;
                }
                left.sum_tile(simd, tile.clone(), panel, &mut sums);
                for (row, sums) in tile.clone().zip(sums.chunks_exact(width)) {
                    lanes::add_scaled(&mut out.row(row - rows.start)[part.clone()], 1.0, sums);
                }
            }
        }
    }
}

/// Rounds 32 rows of up to `S::LANES` columns into a slab.
#[inline(always)]
fn round_slab<S: IntSimd>(right: &Buffer, first_row: usize, columns: Range<usize>, slab: &mut [f32]) {
    let mut excess = [0.0; MAX_LANES];
    for group in 0..2 {
        let mut values = [[0.0_f32; MAX_LANES]; 16];
        let mut largest = [0_u32; MAX_LANES];
        for (index, line) in values.iter_mut().enumerate() {
            match &right.row(first_row + 16 * group + index)[columns.clone()] {
                whole if whole.len() == S::LANES => line[..S::LANES].copy_from_slice(whole),
                edge => line[..edge.len()].copy_from_slice(edge),
            }
            for lane in 0..S::LANES {
                largest[lane] = line[lane].abs().to_bits().max(largest[lane]);
            }
        }
        let mut gains = [0.0; MAX_LANES];
        let mut totals = [0; MAX_LANES];
        let scales = largest.map(|bits| f32::from_bits(bits) / LARGEST_CODE);
        for lane in 0..S::LANES {
            gains[lane] = if scales[lane] > 1e-30 { 1.0 / scales[lane] } else { 0.0 };
        }
        for (vector, lines) in values.chunks_exact(4).enumerate() {
            let mut words = [0_u32; MAX_LANES];
            for byte in 0..4 {
                for lane in 0..S::LANES {
                    let code = (lines[byte][lane] * gains[lane] + ROUNDER).to_bits() as i8;
                    words[lane] |= u32::from(code as u8) << (8 * byte);
                    totals[lane] += i32::from(code);
                }
            }
            slab[(4 * group + vector) * S::LANES..][..S::LANES]
                .copy_from_slice(bytemuck::cast_slice(&words[..S::LANES]));
        }
        slab[(8 + group) * S::LANES..][..S::LANES].copy_from_slice(&scales[..S::LANES]);
        for lane in 0..S::LANES {
            excess[lane] -= f32::from(BYTE_OFFSET) * totals[lane] as f32 * scales[lane];
        }
    }
    slab[10 * S::LANES..][..S::LANES].copy_from_slice(&excess[..S::LANES]);
}
