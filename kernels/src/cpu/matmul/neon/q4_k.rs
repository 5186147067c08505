//! Decoding Q4_K, a row at a time.

use std::arch::aarch64::*;

use bytemuck::{Zeroable, must_cast};

use super::running::{Running, Step};
use crate::cpu::matmul::int8_steps::Dot;
use crate::cpu::matmul::stored::PREFETCH_BYTES;
use crate::cpu::simd::neon::{Dotprod, widen_low};
use crate::cpu::simd::{IntSimd, Simd};

const Q4_K_BYTES: usize = 144;

pub struct Q4K(pub Dotprod);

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
        let mut running = [Running::zeroed(); T];
        let mut sums: [[float32x4_t; 2]; T] = Zeroable::zeroed();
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
                        let codes = step.codes.as_chunks().0[half];
                        let scales: [float32x4_t; 2] = must_cast(step.scales);
                        let unscaled = running[token].products(self.0, must_cast(weights), codes);
                        products[token][half] = vmulq_f32(unscaled, scales[half]);
                    }
                }
                for token in 0..T {
                    let totals: [float32x4_t; 2] = must_cast((*steps[token].add(index)).sums);
                    let [first, second] = products[token];
                    let scaled = vfmaq_f32(vmulq_f32(first, multiples[0]), second, multiples[1]);
                    let offsets = vfmaq_f32(vmulq_f32(totals[0], multiples[2]), totals[1], multiples[3]);
                    let sums = &mut sums[token];
                    sums[0] = vfmaq_laneq_f32::<0>(sums[0], scaled, units);
                    sums[1] = vfmsq_laneq_f32::<1>(sums[1], offsets, units);
                }
            }
        }
        assert!(S::LANES == 8);
        // SAFETY: each token's sums are eight lanes.
        sums.map(|sums| unsafe { simd.load(sums.as_ptr().cast()) })
    }
}
