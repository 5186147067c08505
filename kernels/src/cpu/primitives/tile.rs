//! The register tile behind every F32 product: up to six rows times one panel of columns.

use std::ops::Range;

use super::buffer::{LINE_FLOATS, Window};
use crate::cpu::simd::{MAX_PANEL_VECTORS, Simd};

pub const TILE_ROWS: usize = 6;

/// Rows that start every `stride` values.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

/// `left` is `rows × depth` and `right` is `depth × S::PANEL`.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: Strided<'a>,
    pub right: Strided<'a>,
    pub depth: usize,
    /// Whether to add to the output or replace it.
    pub accumulate: bool,
}

impl Product<'_> {
    /// Writes the product into `rows` of `out`, at most [`TILE_ROWS`] of them, from `column` on.
    #[inline(always)]
    pub fn write<S: Simd>(self, simd: S, out: &mut Window, rows: Range<usize>, column: usize) {
        match rows.len() {
            1 => self.tile::<S, 1>(simd, out, rows.start, column),
            2 => self.tile::<S, 2>(simd, out, rows.start, column),
            3 => self.tile::<S, 3>(simd, out, rows.start, column),
            4 => self.tile::<S, 4>(simd, out, rows.start, column),
            5 => self.tile::<S, 5>(simd, out, rows.start, column),
            _ => self.tile::<S, TILE_ROWS>(simd, out, rows.start, column),
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    fn tile<S: Simd, const ROWS: usize>(self, simd: S, out: &mut Window, first_row: usize, column: usize) {
        let Self { left, right, depth, accumulate } = self;
        assert!(depth > 0 && left.values.len() >= (ROWS - 1) * left.stride + depth);
        assert!(right.values.len() >= (depth - 1) * right.stride + S::PANEL);
        let (out, out_stride) = out.raw(first_row..first_row + ROWS, column..column + S::PANEL);
        let at = |row: usize, vector: usize| out.wrapping_add(row * out_stride + vector * S::LANES);
        let mut sums = [[simd.splat(0.0); MAX_PANEL_VECTORS]; ROWS];
        for row in 0..ROWS {
            for vector in 0..S::PANEL_VECTORS {
                simd.prefetch(at(row, vector).cast());
            }
        }
        let mut lefts = [left.values.as_ptr(); ROWS];
        for row in 0..ROWS {
            lefts[row] = lefts[row].wrapping_add(row * left.stride);
        }
        // The barrier keeps a pointer for each row, where the compiler would work them out at every step.
        let lefts = std::hint::black_box(lefts);
        let mut from_right = right.values.as_ptr();
        // SAFETY: the assertions and `raw` bound every address that these loops read or write.
        unsafe {
            for stretch in spans(0..depth, LINE_FLOATS) {
                for row in 0..ROWS {
                    // The rows of the next tile, which would otherwise come from the last cache or beyond.
                    simd.prefetch_far(lefts[row].wrapping_add(ROWS * left.stride + stretch.start).cast());
                }
                // Unrolled, this loop would spill a sum from AVX2's sixteen registers, and take twice as long.
                for k in stretch {
                    step(simd, &mut sums, &lefts, k, from_right);
                    from_right = from_right.wrapping_add(right.stride);
                }
            }
            for row in 0..ROWS {
                for vector in 0..S::PANEL_VECTORS {
                    let to = at(row, vector);
                    let sum = sums[row][vector];
                    simd.store(to, if accumulate { simd.add(sum, simd.load(to)) } else { sum });
                }
            }
        }
    }
}

/// Adds one column of the left side times one row of the right.
///
/// # Safety
/// Each row on the left has a `k`th value, and `right` a whole panel's width.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
unsafe fn step<S: Simd, const ROWS: usize>(
    simd: S,
    sums: &mut [[S::Floats; MAX_PANEL_VECTORS]; ROWS],
    lefts: &[*const f32; ROWS],
    k: usize,
    right: *const f32,
) {
    let mut columns = [simd.splat(0.0); MAX_PANEL_VECTORS];
    // SAFETY: the caller vouches for both sides.
    unsafe {
        for vector in 0..S::PANEL_VECTORS {
            if (vector * S::LANES).is_multiple_of(16) {
                simd.prefetch(right.wrapping_add(vector * S::LANES + 8 * S::PANEL).cast());
            }
            columns[vector] = simd.load(right.add(vector * S::LANES));
        }
        for row in 0..ROWS {
            let value = simd.splat(*lefts[row].add(k));
            for vector in 0..S::PANEL_VECTORS {
                sums[row][vector] = simd.mul_add(value, columns[vector], sums[row][vector]);
            }
        }
    }
}

/// Cuts a range into pieces of at most `size`.
#[inline(always)]
pub fn spans(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(size).map(move |start| start..(start + size).min(range.end))
}
