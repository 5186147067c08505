//! Decoding Q8_0 and Q4_K. The sums of four blocks are brought into one register before they are scaled.

#![expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]

use std::arch::aarch64::*;

use bytemuck::{Pod, Zeroable, must_cast};
use denforge_formats::{Encoding, Q8_BLOCK_BYTES};

use crate::cpu::matmul::Share;
use crate::cpu::matmul::int8_single::{Dot, Rows, arrange};
use crate::cpu::matmul::stored::PREFETCH_BYTES;
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::simd::neon::{Dotprod, widen_low};
use crate::cpu::simd::{IntSimd, Isa, Simd};

const Q4_K_BYTES: usize = 144;

/// 256 activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Step {
    codes: [[int8x16_t; 2]; 8],
    scales: [[f32; 4]; 2],
    /// Of the values that each block's codes stand for.
    sums: [[f32; 4]; 2],
}

pub struct SingleInput(Buffer);

impl SingleInput {
    pub fn new(isa: Isa, x: &Buffer) -> Self {
        Self(arrange(isa, x, 8, |step: &mut Step, block, codes, scale| {
            step.codes[block] = must_cast(codes);
            step.scales.as_flattened_mut()[block] = scale;
            step.sums.as_flattened_mut()[block] =
                scale * codes.iter().map(|&code| i32::from(code)).sum::<i32>() as f32;
        }))
    }

    pub fn multiply(&self, isa: Isa, share: Share) {
        let simd = isa.byte_products().0.expect("callers ask has_int_kernels");
        let steps = &self.0;
        match share.weight.encoding() {
            Encoding::Q8_0 => isa.run_int(Rows { steps, share, dot: Q8(simd) }),
            Encoding::Q4_K => isa.run_int(Rows { steps, share, dot: Q4K(simd) }),
            other => unreachable!("{other} takes another route"),
        }
    }
}

/// The product of each of four blocks with its activations, added to `totals`' lanes for that block.
#[inline(always)]
fn add_blocks(
    simd: Dotprod,
    totals: &mut [int32x4_t; 4],
    weights: [[int8x16_t; 2]; 4],
    codes: &[[int8x16_t; 2]],
) -> int32x4_t {
    for block in 0..4 {
        for half in 0..2 {
            totals[block] = simd.sdot(totals[block], weights[block][half], codes[block][half]);
        }
    }
    // SAFETY: every processor has NEON.
    unsafe { vpaddq_s32(vpaddq_s32(totals[0], totals[1]), vpaddq_s32(totals[2], totals[3])) }
}

/// One token's products with a row so far.
#[derive(Clone, Copy, Zeroable)]
struct Running {
    /// They are never cleared, and may wrap: one subtraction of `before` is cheaper than four zeros.
    totals: [int32x4_t; 4],
    before: int32x4_t,
    sums: [float32x4_t; 2],
}

impl Running {
    /// The products of four blocks, times their activations' scales. `half` says which of the step's they meet.
    #[inline(always)]
    fn products(
        &mut self,
        simd: Dotprod,
        weights: [[int8x16_t; 2]; 4],
        step: &Step,
        half: usize,
    ) -> float32x4_t {
        let after = add_blocks(simd, &mut self.totals, weights, &step.codes[4 * half..]);
        let before = std::mem::replace(&mut self.before, after);
        // SAFETY: every processor has NEON.
        unsafe { vmulq_f32(vcvtq_f32_s32(vsubq_s32(after, before)), must_cast(step.scales[half])) }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S) -> S::Floats {
        assert!(S::LANES == 8);
        // SAFETY: the sums are eight lanes.
        unsafe { simd.load(self.sums.as_ptr().cast()) }
    }
}

struct Q8(Dotprod);

impl Q8 {
    /// # Safety
    /// `row` has these blocks.
    #[inline(always)]
    unsafe fn add<const T: usize>(
        &self,
        row: *const u8,
        blocks: [usize; 4],
        steps: [&Step; T],
        half: usize,
        tokens: &mut [Running; T],
    ) {
        // SAFETY: the caller vouches for the blocks.
        unsafe {
            let starts = blocks.map(|block| row.add(block * Q8_BLOCK_BYTES));
            let weights = starts.map(|start| self.0.load_ints(start.add(2)));
            let mut scales = must_cast(vld1q_u8(starts[0]));
            scales = vld1q_lane_u16::<1>(starts[1].cast(), scales);
            scales = vld1q_lane_u16::<2>(starts[2].cast(), scales);
            scales = vld1q_lane_u16::<3>(starts[3].cast(), scales);
            let scales = widen_low(scales);
            for (token, step) in tokens.iter_mut().zip(steps) {
                let products = token.products(self.0, weights, step, half);
                token.sums[half] = vfmaq_f32(token.sums[half], products, scales);
            }
        }
    }
}

impl Dot for Q8 {
    type Step = Step;
    const COLUMNS: usize = 256;

    #[inline(always)]
    unsafe fn dot<S: IntSimd, const T: usize>(
        &self,
        simd: S,
        mut row: *const u8,
        columns: usize,
        steps: [*const Step; T],
    ) -> [S::Floats; T] {
        let mut tokens = [Running::zeroed(); T];
        let whole = columns / 256;
        let left = columns % 256 / 32;
        // SAFETY: `row` advances by eight blocks for each step, and no block past its last is named.
        unsafe {
            for index in 0..whole {
                let steps = steps.map(|steps| &*steps.add(index));
                for half in 0..2 {
                    self.0.prefetch(row.wrapping_add(PREFETCH_BYTES + 128 * half));
                    self.add(row, [0, 1, 2, 3].map(|block| 4 * half + block), steps, half, &mut tokens);
                }
                row = row.add(8 * Q8_BLOCK_BYTES);
            }
            for half in 0..2 {
                if 4 * half < left {
                    // The last block may be read again; its copies meet the padding's zeros.
                    let blocks = [0, 1, 2, 3].map(|block| (4 * half + block).min(left - 1));
                    self.add(row, blocks, steps.map(|steps| &*steps.add(whole)), half, &mut tokens);
                }
            }
        }
        tokens.map(|token| token.finish(simd))
    }
}

struct Q4K(Dotprod);

/// The eight steps' multiples of a block's unit, and then the eight offsets', from its first sixteen bytes.
#[inline(always)]
fn multiples(head: uint8x16_t) -> [float32x4_t; 4] {
    let lows: [u8; 16] = [4, 5, 6, 7, 12, 13, 14, 15, 8, 9, 10, 11, 12, 13, 14, 15];
    let highs: [u8; 16] = [4, 5, 6, 7, 4, 5, 6, 7, 8, 9, 10, 11, 8, 9, 10, 11];
    // SAFETY: every processor has NEON.
    unsafe {
        let lows = vshlq_u32(must_cast(vqtbl1q_u8(head, must_cast(lows))), must_cast([0, 0, 0, -4]));
        let highs = vshlq_u32(must_cast(vqtbl1q_u8(head, must_cast(highs))), must_cast([0, -2, 0, -2]));
        let joined = vbslq_u8(vdupq_n_u8(0x0F), must_cast(lows), must_cast(highs));
        let bytes = vandq_u8(joined, vdupq_n_u8(0x3F));
        // An index past the table gives zero, so each byte becomes a lane. `map` would not be inlined here.
        let widened = |first: u32| {
            let picks = [first, first + 1, first + 2, first + 3];
            let picks = vorrq_u32(must_cast(picks), vdupq_n_u32(0xFFFF_FF00));
            vcvtq_f32_u32(must_cast(vqtbl1q_u8(bytes, must_cast(picks))))
        };
        [widened(0), widened(4), widened(8), widened(12)]
    }
}

impl Dot for Q4K {
    type Step = Step;
    const COLUMNS: usize = 256;

    #[inline(always)]
    unsafe fn dot<S: IntSimd, const T: usize>(
        &self,
        simd: S,
        row: *const u8,
        columns: usize,
        steps: [*const Step; T],
    ) -> [S::Floats; T] {
        let mut tokens = [Running::zeroed(); T];
        for index in 0..columns / 256 {
            // SAFETY: the row has a block, and each token a step, for each 256 columns.
            unsafe {
                let block = row.add(index * Q4_K_BYTES);
                self.0.prefetch(block.wrapping_add(PREFETCH_BYTES));
                let head = vld1q_u8(block);
                let units = widen_low(must_cast(head));
                let multiples = multiples(head);
                let mut products = [[vdupq_n_f32(0.0); 2]; T];
                for half in 0..2 {
                    let uint8x16x4_t(a, b, c, d) = vld1q_u8_x4(block.add(16 + 64 * half));
                    let low = |bytes| vandq_u8(bytes, vdupq_n_u8(0xF));
                    let high = |bytes| vshrq_n_u8::<4>(bytes);
                    let weights =
                        [[low(a), low(b)], [high(a), high(b)], [low(c), low(d)], [high(c), high(d)]];
                    for token in 0..T {
                        let step = &*steps[token].add(index);
                        products[token][half] =
                            tokens[token].products(self.0, must_cast(weights), step, half);
                    }
                }
                for token in 0..T {
                    let totals: [float32x4_t; 2] = must_cast((*steps[token].add(index)).sums);
                    let [first, second] = products[token];
                    let scaled = vfmaq_f32(vmulq_f32(first, multiples[0]), second, multiples[1]);
                    let offsets = vfmaq_f32(vmulq_f32(totals[0], multiples[2]), totals[1], multiples[3]);
                    let sums = &mut tokens[token].sums;
                    sums[0] = vfmaq_laneq_f32::<0>(sums[0], scaled, units);
                    sums[1] = vfmsq_laneq_f32::<1>(sums[1], offsets, units);
                }
            }
        }
        tokens.map(|token| token.finish(simd))
    }
}
