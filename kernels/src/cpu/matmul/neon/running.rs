//! What the decoding kernels share: four blocks' sums are brought into one register before they are scaled.

use std::arch::aarch64::*;

use bytemuck::{Pod, Zeroable};

use crate::cpu::simd::neon::Dotprod;

/// The blocks of 32 activations in a step.
pub const BLOCKS: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Step {
    pub codes: [[int8x16_t; 2]; BLOCKS],
    pub scales: [f32; BLOCKS],
    /// Of the values that each block's codes stand for.
    pub sums: [f32; BLOCKS],
}

/// One token's products so far.
#[derive(Clone, Copy, Zeroable)]
pub struct Running {
    /// They are never cleared, and may wrap: one subtraction of `before` is cheaper than four zeros.
    totals: [int32x4_t; 4],
    before: int32x4_t,
}

impl Running {
    /// The products of four blocks of weights with four of activations, a lane for each pair.
    #[inline(always)]
    pub fn products(
        &mut self,
        simd: Dotprod,
        weights: [[int8x16_t; 2]; 4],
        codes: [[int8x16_t; 2]; 4],
    ) -> float32x4_t {
        let totals = &mut self.totals;
        for block in 0..4 {
            for half in 0..2 {
                totals[block] = simd.sdot(totals[block], weights[block][half], codes[block][half]);
            }
        }
        // SAFETY: every processor has NEON.
        unsafe {
            let after = vpaddq_s32(vpaddq_s32(totals[0], totals[1]), vpaddq_s32(totals[2], totals[3]));
            let before = std::mem::replace(&mut self.before, after);
            vcvtq_f32_s32(vsubq_s32(after, before))
        }
    }
}
