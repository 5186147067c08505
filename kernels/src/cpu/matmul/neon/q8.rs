//! Decoding Q8_0. Four rows go side by side, a lane each, and share every load of the activations.

use std::arch::aarch64::*;
use std::arch::asm;
use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, must_cast};
use denforge_formats::{Encoding, Q8_BLOCK_BYTES};

use super::running::{BLOCKS, Running, Step};
use super::unrolled;
use crate::cpu::matmul::Share;
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::neon::{Dotprod, widen_low};

const ROWS: usize = 4;
/// The most tokens whose sums fit in the registers together.
const TOGETHER: usize = 3;
/// So few rows stay in the cache for the next tokens.
const CACHED_ROWS: usize = 8 * ROWS;

/// `steps` has a row of [`Step`]s for each token.
pub fn multiply(simd: Dotprod, steps: &Buffer, mut share: Share) {
    for part in spans(0..share.rows.len(), CACHED_ROWS) {
        for tokens in spans(0..share.tokens.len(), TOGETHER) {
            match tokens.len() {
                1 => multiply_part::<1>(simd, steps, &mut share, part.clone(), tokens.start),
                2 => multiply_part::<2>(simd, steps, &mut share, part.clone(), tokens.start),
                _ => multiply_part::<TOGETHER>(simd, steps, &mut share, part.clone(), tokens.start),
            }
        }
    }
}

/// Multiplies some of the share's rows with `T` of its tokens.
fn multiply_part<const T: usize>(
    simd: Dotprod,
    steps: &Buffer,
    share: &mut Share,
    part: Range<usize>,
    first_token: usize,
) {
    let Share { weight, rows, tokens, out, .. } = share;
    assert!(weight.encoding() == Encoding::Q8_0);
    let row_bytes = weight.row_bytes();
    let scale = weight.scale_of_row(0);
    let data = &weight.data()[rows.start * row_bytes..];
    let steps = std::array::from_fn(|token| cast_slice(steps.row(tokens.start + first_token + token)));
    for four in spans(part, ROWS) {
        let sums =
            products::<T>(simd, &data[four.start * row_bytes..four.end * row_bytes], four.len(), steps);
        for (token, sums) in (first_token..).zip(sums) {
            let products = must_cast::<_, [f32; ROWS]>(sums).map(|sum| scale * sum);
            match &mut out.row(token)[four.clone()] {
                whole if whole.len() == ROWS => whole.copy_from_slice(&products),
                edge => edge.copy_from_slice(&products[..four.len()]),
            }
        }
    }
}

/// For each token, its products with the one to four rows in `data`.
#[inline(always)]
fn products<const T: usize>(
    simd: Dotprod,
    data: &[u8],
    rows: usize,
    steps: [&[Step]; T],
) -> [float32x4_t; T] {
    let row_bytes = data.len() / rows;
    let blocks = row_bytes / Q8_BLOCK_BYTES;
    assert!(steps.iter().all(|steps| steps.len() == blocks.div_ceil(BLOCKS)));
    // Lanes past the last row repeat it.
    let start = |lane: usize| data.as_ptr().wrapping_add(lane.min(rows - 1) * row_bytes);
    let next = [start(0), start(1), start(2), start(3)];

    let mut tile = Tile { simd, next, running: Zeroable::zeroed(), sums: [Zeroable::zeroed(); T] };
    let mut ahead = data.as_ptr_range().end;
    // SAFETY: each row has `blocks` blocks, so many are read, and each token has the steps for them.
    unsafe {
        for index in 0..blocks / BLOCKS {
            let steps = steps.map(|steps| steps.get_unchecked(index));
            prefetch_step(ahead);
            unrolled(
                BLOCKS,
                #[inline(always)]
                |block| tile.add(steps, block),
            );
            ahead = ahead.wrapping_add(BLOCKS * ROWS * Q8_BLOCK_BYTES);
        }
        for block in 0..blocks % BLOCKS {
            tile.add(steps.map(|steps| &steps[blocks / BLOCKS]), block);
        }
    }
    tile.sums
}

/// Asks for as many bytes as four rows have in a step. The offsets are written out, to save an addition each.
#[inline(always)]
fn prefetch_step(from: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe {
        asm!(
            ".irp block, 0, 1, 2, 3, 4, 5, 6, 7",
            r"prfm pldl2keep, [{from}, \block * {stride}]",
            ".endr",
            from = in(reg) from, stride = const ROWS * Q8_BLOCK_BYTES,
            options(readonly, nostack, preserves_flags),
        );
    }
}

#[inline(always)]
fn times_lane(values: float32x4_t, factors: float32x4_t, lane: usize) -> float32x4_t {
    // SAFETY: every processor has NEON.
    unsafe {
        match lane {
            0 => vmulq_laneq_f32::<0>(values, factors),
            1 => vmulq_laneq_f32::<1>(values, factors),
            2 => vmulq_laneq_f32::<2>(values, factors),
            _ => vmulq_laneq_f32::<3>(values, factors),
        }
    }
}

/// Four rows' products with `T` tokens, so far.
struct Tile<const T: usize> {
    simd: Dotprod,
    /// Each row's next block.
    next: [*const u8; ROWS],
    running: [Running; T],
    sums: [float32x4_t; T],
}

impl<const T: usize> Tile<T> {
    /// Adds each row's next block, which meets this block of each token's step.
    ///
    /// # Safety
    /// Each row has another block.
    #[inline(always)]
    unsafe fn add(&mut self, steps: [&Step; T], block: usize) {
        // SAFETY: the caller vouches for the blocks, and every processor has NEON.
        unsafe {
            let (weights, scales) = self.read_blocks();
            for (token, step) in steps.into_iter().enumerate() {
                let products = self.running[token].products(self.simd, weights, [step.codes[block]; ROWS]);
                let scales = times_lane(scales, must_cast::<_, [_; 2]>(step.scales)[block / 4], block % 4);
                self.sums[token] = vfmaq_f32(self.sums[token], products, scales);
            }
        }
    }

    /// Gives the codes and the scale of each row's next block, and moves past it. A block's 34 bytes suit
    /// no offset of a paired load, so the compiler would spend as many instructions again on addresses.
    ///
    /// # Safety
    /// Each row has another block.
    #[inline(always)]
    unsafe fn read_blocks(&mut self) -> ([[int8x16_t; 2]; ROWS], float32x4_t) {
        let mut codes: [[int8x16_t; 2]; ROWS] = Zeroable::zeroed();
        let scales;
        // SAFETY: it reads those blocks and nothing else.
        unsafe {
            asm!(
                "ldr {scales:h}, [{a}], #2",
                "ld1 {{{scales:v}.h}}[1], [{b}], #2",
                "ld1 {{{scales:v}.h}}[2], [{c}], #2",
                "ld1 {{{scales:v}.h}}[3], [{d}], #2",
                "ldp {a_low:q}, {a_high:q}, [{a}], #32",
                "ldp {b_low:q}, {b_high:q}, [{b}], #32",
                "ldp {c_low:q}, {c_high:q}, [{c}], #32",
                "ldp {d_low:q}, {d_high:q}, [{d}], #32",
                scales = out(vreg) scales,
                a = inout(reg) self.next[0], a_low = out(vreg) codes[0][0], a_high = out(vreg) codes[0][1],
                b = inout(reg) self.next[1], b_low = out(vreg) codes[1][0], b_high = out(vreg) codes[1][1],
                c = inout(reg) self.next[2], c_low = out(vreg) codes[2][0], c_high = out(vreg) codes[2][1],
                d = inout(reg) self.next[3], d_low = out(vreg) codes[3][0], d_high = out(vreg) codes[3][1],
                options(pure, readonly, nostack, preserves_flags),
            );
        }
        (codes, widen_low(scales))
    }
}
