//! Multiplies rounded strips: half a strip of the left side times two of the right at a time.

#![expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]

use std::ops::Range;

use super::rounding::{RUN_VECTORS, SCALES_AT, STARTS_AT, WORDS};
use super::{Task, Write};
use crate::cpu::primitives::buffer::{Buffer, LINE_FLOATS};
use crate::cpu::primitives::pair::{self, Pair};
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::{IntKernel, IntSimd, MAX_LANES, Simd};

pub const PANEL_STRIPS: usize = pair::VECTORS;
const MAX_HEIGHT: usize = MAX_LANES / 2;

/// Some runs of a task's product.
pub struct Block<'a, 'b> {
    /// Every run of every strip.
    pub left: &'a Buffer,
    /// These runs of the task's strips.
    pub right: &'a [f32],
    pub runs: Range<usize>,
    pub task: &'a mut Task<'b>,
}

impl IntKernel for Block<'_, '_> {
    #[inline(always)]
    fn run<S: IntSimd>(self, simd: S) {
        let Self { left, right, runs, task: Task { left_lines, right_lines, write, out } } = self;
        let height = S::LANES / 2;
        let width = PANEL_STRIPS * S::LANES;
        let run_floats = RUN_VECTORS * S::LANES;
        let strip_floats = runs.len() * run_floats;
        let adds = *write != Write::Replace || runs.start > 0;
        for first in (left_lines.start / height * height..left_lines.end).step_by(height) {
            let lines = first.max(left_lines.start)..left_lines.end.min(first + height);
            let strip = &left.row(first / S::LANES)[runs.start * run_floats..][..strip_floats];
            let first_lane = first % S::LANES;
            // Each half of a strip fetches half of the next one.
            let mut ahead =
                strip.as_ptr().wrapping_add(left.columns() + first_lane / height * strip_floats / 2);
            let panels = right.chunks_exact(PANEL_STRIPS * strip_floats);
            for (columns, panel) in spans(0..right_lines.len(), width).zip(panels) {
                if *write == Write::AddUpper && right_lines.start + columns.end <= first {
                    continue;
                }
                for line in lines.clone() {
                    let row = &out.row(line - left_lines.start)[columns.clone()];
                    for at in [0, width / 2, width - 1] {
                        simd.prefetch(row.as_ptr().wrapping_add(at).cast());
                    }
                }
                let totals = Tile { strip, first_lane, panel, ahead }.sum(simd);
                ahead = ahead.wrapping_add(2 * LINE_FLOATS * runs.len());
                for row in 0..height {
                    if lines.contains(&(first + row)) {
                        put(
                            simd,
                            &mut out.row(first + row - left_lines.start)[columns.clone()],
                            totals[row],
                            adds,
                        );
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn put<S: Simd>(simd: S, out: &mut [f32], mut totals: Pair<S>, adds: bool) {
    if adds {
        let before = pair::load(simd, out);
        totals = [simd.add(before[0], totals[0]), simd.add(before[1], totals[1])];
    }
    pair::store(simd, out, totals);
}

struct Tile<'a> {
    strip: &'a [f32],
    /// Where the tile's half of the strip starts.
    first_lane: usize,
    panel: &'a [f32],
    /// Two cache lines from here on are prefetched for each run.
    ahead: *const f32,
}

impl Tile<'_> {
    #[inline(always)]
    fn sum<S: IntSimd>(self, simd: S) -> [Pair<S>; MAX_HEIGHT] {
        let Self { strip, first_lane, panel, ahead } = self;
        let height = S::LANES / 2;
        let run_floats = RUN_VECTORS * S::LANES;
        assert!(first_lane + height <= S::LANES && panel.len() == PANEL_STRIPS * strip.len());
        let mut totals = [[simd.splat(0.0); PANEL_STRIPS]; MAX_HEIGHT];
        for run in 0..strip.len() / run_floats {
            for line in 0..2 {
                simd.prefetch_far(ahead.wrapping_add((2 * run + line) * LINE_FLOATS).cast());
            }
            let left = strip.as_ptr().wrapping_add(run * run_floats + first_lane);
            let right = |side: usize, vector: usize| {
                panel.as_ptr().wrapping_add(side * strip.len() + run * run_floats + vector * S::LANES)
            };
            let mut columns = [simd.splat_i32(0); PANEL_STRIPS];
            // SAFETY: every strip has this run whole, and the left one has `height` lanes from `first_lane` on.
            unsafe {
                for side in 0..PANEL_STRIPS {
                    columns[side] = simd.load_ints(right(side, STARTS_AT).cast());
                }
                let mut sums = [columns; MAX_HEIGHT];
                for word in 0..WORDS {
                    for side in 0..PANEL_STRIPS {
                        columns[side] = simd.load_ints(right(side, word).cast());
                    }
                    for row in 0..height {
                        let codes = simd.splat_i32(*left.add(word * S::LANES + row).cast());
                        for side in 0..PANEL_STRIPS {
                            sums[row][side] = simd.add_byte_products(sums[row][side], codes, columns[side]);
                        }
                    }
                }
                for side in 0..PANEL_STRIPS {
                    let right_scales = simd.load(right(side, SCALES_AT));
                    for row in 0..height {
                        let left_scale = simd.splat(*left.add(SCALES_AT * S::LANES + row));
                        let sum = simd.mul(simd.byte_sums_to_floats(sums[row][side]), right_scales);
                        totals[row][side] = simd.mul_add(sum, left_scale, totals[row][side]);
                    }
                }
            }
        }
        totals
    }
}
