//! Products of two sides that are both rounded to 16-bit integers, so that a lane takes two terms at a time.
//!
//! The inner dimension is cut into blocks. Within one, each row of the left side and each column of the
//! right has its own scale, and neighbouring values share a 32-bit word.

#![expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]

use super::tiles::Tiles;
use super::{ROW_UNIT, ROWS_PER_BATCH_TASK, even_depth};
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::primitives::lanes::{self, ROUNDER};
use crate::cpu::primitives::tile::{TILE_ROWS, spans};
use crate::cpu::simd::{IntKernel, IntSimd, Isa, MAX_PANEL_VECTORS};

const MAX_DEPTH: usize = 512;
/// The product of two blocks of codes with at most this norm fits an `i32`, with room for their rounding.
const LARGEST_NORM: f32 = 46_300.0;
/// So does that of any two whose codes are at most this.
const SAFE_CODE: f32 = 2047.0;

/// The gain and the scale for a block. As integers, magnitudes keep their order and NaN comes out on top,
/// so what is not finite gets a scale that is not either.
#[inline(always)]
fn gain_and_scale(largest_bits: u32, squares: f32) -> (f32, f32) {
    let largest = f32::from_bits(largest_bits);
    // Any of the squares may have underflowed.
    let norm = (squares + MAX_DEPTH as f32 * f32::MIN_POSITIVE).sqrt();
    // A whole number, so that an outlier is exact.
    let largest_code = (LARGEST_NORM * (largest / norm)).floor().clamp(SAFE_CODE, i16::MAX.into());
    (if largest > 1e-30 { largest_code / largest } else { 0.0 }, largest / largest_code)
}

#[inline(always)]
fn code(value: f32) -> u16 {
    (value + ROUNDER).to_bits() as u16
}

/// The rounded left side. Each block has a line for each row: its words, and then its scale.
pub struct Input {
    lines: Buffer,
    rows: usize,
    depth: usize,
}

impl Input {
    pub fn new(isa: Isa, x: &Buffer) -> Self {
        let rows = x.rows();
        let length = x.columns();
        let depth = even_depth(length, MAX_DEPTH);
        let mut lines = Buffer::new(length.div_ceil(depth) * rows, depth / 2 + 1);
        lines.for_each_row(
            isa,
            #[inline(always)]
            |index, line| {
                let first = index / rows * depth;
                let values = &x.row(index % rows)[first..length.min(first + depth)];
                let mut largest = 0;
                for value in values {
                    largest = value.abs().to_bits().max(largest);
                }
                let (gain, scale) = gain_and_scale(largest, lanes::sum_of(values, |value| value * value));
                let codes: &mut [u16] = bytemuck::cast_slice_mut(&mut line[..depth / 2]);
                for (out, value) in codes.iter_mut().zip(values) {
                    *out = code(value * gain);
                }
                codes[values.len()..].fill(0);
                line[depth / 2] = scale;
            },
        );
        Self { lines, rows, depth }
    }

    /// The length of every block but the last.
    pub fn depth(&self) -> usize {
        self.depth
    }
}

/// Rounds the panels in place first.
impl IntKernel for Tiles<'_, '_, &Input> {
    #[inline(always)]
    fn run<S: IntSimd>(self, simd: S) {
        let Self { x, tokens, columns, panels, width, accumulate, out } = self;
        let pairs = columns.len().div_ceil(2);
        let stride = x.lines.columns();
        let mut scales = [0.0; ROWS_PER_BATCH_TASK];
        for (index, scales) in scales.chunks_exact_mut(S::PANEL).take(width.div_ceil(S::PANEL)).enumerate() {
            round_panel::<S>(panels, index, columns.len(), scales);
        }
        let first_line = columns.start / x.depth * x.rows + tokens.start;
        for tile in spans(0..tokens.len(), TILE_ROWS) {
            // Rows past the last repeat it; their products are thrown away.
            let lines: [&[f32]; TILE_ROWS] =
                std::array::from_fn(|row| x.lines.row(first_line + (tile.start + row).min(tile.end - 1)));
            for panel in spans(0..width, S::PANEL) {
                for row in tile.clone() {
                    simd.prefetch(out.row(row)[panel.start..].as_ptr().cast());
                }
                let sums = sum_tile(simd, lines, &panels[panel.start * pairs..][..S::PANEL * pairs]);
                for (row, (line, sums)) in tile.clone().zip(lines.iter().zip(&sums)) {
                    let scale = line[stride - 1];
                    let out = &mut out.row(row)[panel.clone()];
                    for ((out, &sum), &factor) in out.iter_mut().zip(sums).zip(&scales[panel.clone()]) {
                        *out = sum * scale * factor + if accumulate { *out } else { 0.0 };
                    }
                }
            }
        }
    }
}

/// Turns the `index`th panel into words, which follow those of the panel before.
#[inline(always)]
fn round_panel<S: IntSimd>(panels: &mut [f32], index: usize, depth: usize, scales: &mut [f32]) {
    let from = index * depth * S::PANEL;
    let to = index * depth.div_ceil(2) * S::PANEL;
    let mut largest = [0_u32; ROW_UNIT];
    let mut squares = [0.0; ROW_UNIT];
    let mut gains = [0.0; ROW_UNIT];
    for line in panels[from..][..depth * S::PANEL].chunks_exact(S::PANEL) {
        for lane in 0..S::PANEL {
            largest[lane] = line[lane].abs().to_bits().max(largest[lane]);
            squares[lane] += line[lane] * line[lane];
        }
    }
    for lane in 0..S::PANEL {
        (gains[lane], scales[lane]) = gain_and_scale(largest[lane], squares[lane]);
    }
    for pair in 0..depth.div_ceil(2) {
        // An odd last line stands in for its missing neighbour, which meets zeros on the left.
        let line = |at: usize| &panels[from + at.min(depth - 1) * S::PANEL..][..S::PANEL];
        let low = line(2 * pair);
        let high = line(2 * pair + 1);
        let mut words = [0.0; ROW_UNIT];
        for lane in 0..S::PANEL {
            let low = code(low[lane] * gains[lane]);
            let high = code(high[lane] * gains[lane]);
            words[lane] = f32::from_bits(u32::from(low) | u32::from(high) << 16);
        }
        panels[to + pair * S::PANEL..][..S::PANEL].copy_from_slice(&words[..S::PANEL]);
    }
}

/// Each line's sums of products with the columns of a panel of words.
#[inline(always)]
fn sum_tile<S: IntSimd>(simd: S, lines: [&[f32]; TILE_ROWS], panel: &[f32]) -> [[f32; ROW_UNIT]; TILE_ROWS] {
    let pairs = panel.len() / S::PANEL;
    assert!(lines.iter().all(|line| line.len() >= pairs));
    let mut sums = [[simd.splat_i32(0); MAX_PANEL_VECTORS]; TILE_ROWS];
    let mut out = [[0.0; ROW_UNIT]; TILE_ROWS];
    // SAFETY: the panel has `pairs` whole lines, each line on the left `pairs` words, and each row of
    // `out` room for a panel.
    unsafe {
        for pair in 0..pairs {
            let mut columns = [simd.splat_i32(0); MAX_PANEL_VECTORS];
            for vector in 0..S::PANEL_VECTORS {
                columns[vector] =
                    simd.load_ints(panel.as_ptr().add(pair * S::PANEL + vector * S::LANES).cast());
            }
            for row in 0..TILE_ROWS {
                let word = simd.splat_i32(*lines[row].as_ptr().add(pair).cast());
                for vector in 0..S::PANEL_VECTORS {
                    sums[row][vector] = simd.add_pairs(sums[row][vector], word, columns[vector]);
                }
            }
        }
        for row in 0..TILE_ROWS {
            for vector in 0..S::PANEL_VECTORS {
                simd.store(out[row].as_mut_ptr().add(vector * S::LANES), simd.to_floats(sums[row][vector]));
            }
        }
    }
    out
}
