//! Eight rows times four tokens, with all the sums in registers.
//!
//! A register of sums is four rows of one token under `sdot`, and two rows of two tokens under `smmla`.

use std::arch::aarch64::*;

use bytemuck::{Pod, Zeroable, must_cast};

use super::{total, unrolled};
use crate::cpu::simd::neon::{Dotprod, I8mm};

pub const ROWS: usize = 8;
pub const TOKENS: usize = 4;

/// A value for each of the eight rows.
pub type Column = [float32x4_t; 2];
/// A register for each group of rows and each group of tokens.
pub type Sums = [float32x4_t; 8];

/// Thirty-two columns of the rows, in the order in which the product reads them. A weight is
/// `step * code + offset`, with a step and an offset for each sixteen columns.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Slab {
    codes: [int8x16_t; 16],
    steps: [[float32x4_t; 4]; 2],
    offsets: [[float32x4_t; 4]; 2],
}

/// Thirty-two activations of each of the tokens.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    codes: [int8x8_t; 16],
    scales: [f32; TOKENS],
    /// Of the values that all the codes stand for, and that each sixteen do.
    sums: [[f32; TOKENS]; 3],
}

impl Block {
    #[inline(always)]
    pub fn set<M: Multiplier>(&mut self, token: usize, codes: [int8x16_t; 2], scale: f32) {
        let first = token / M::SHARED * 4 * M::SHARED + token % M::SHARED;
        for (index, eight) in must_cast::<_, [int8x8_t; 4]>(codes).into_iter().enumerate() {
            self.codes[first + index * M::SHARED] = eight;
        }
        let halves = codes.map(total);
        self.scales[token] = scale;
        for (sums, total) in self.sums.iter_mut().zip([halves[0] + halves[1], halves[0], halves[1]]) {
            sums[token] = scale * total as f32;
        }
    }
}

/// An instruction that multiplies bytes, and the lanes that it needs.
pub trait Multiplier: Copy {
    /// The tokens in a register of sums.
    const SHARED: usize;
    const ROW_GROUPS: usize = 2 * Self::SHARED;
    const TOKEN_GROUPS: usize = TOKENS / Self::SHARED;

    /// Lays out eight words of four columns, each of which has a lane for each row.
    fn codes(words: [Column; 8]) -> [Column; 8];
    /// A register for each group of rows.
    fn of_rows(values: Column) -> [float32x4_t; 4];
    fn of_tokens(values: &[f32; TOKENS], group: usize) -> float32x4_t;
    /// Adds the products of the first or the second sixteen columns.
    fn add(self, sums: int32x4_t, rows: &[int8x16_t], tokens: &[int8x16_t], half: usize) -> int32x4_t;
    fn by_token(sums: &Sums) -> [Column; TOKENS];

    #[inline(always)]
    fn slab(words: [Column; 8], steps: [Column; 2], offsets: [Column; 2]) -> Slab {
        let codes = must_cast(Self::codes(words));
        Slab { codes, steps: steps.map(Self::of_rows), offsets: offsets.map(Self::of_rows) }
    }
}

impl Multiplier for Dotprod {
    const SHARED: usize = 1;

    #[inline(always)]
    fn codes(words: [Column; 8]) -> [Column; 8] {
        must_cast([words.map(|word| word[0]), words.map(|word| word[1])])
    }

    #[inline(always)]
    fn of_rows([first, second]: Column) -> [float32x4_t; 4] {
        [first, second, first, second]
    }

    #[inline(always)]
    fn of_tokens(values: &[f32; TOKENS], group: usize) -> float32x4_t {
        must_cast([values[group]; 4])
    }

    #[inline(always)]
    fn add(self, sums: int32x4_t, rows: &[int8x16_t], tokens: &[int8x16_t], half: usize) -> int32x4_t {
        let sums = self.sdot_lane::<0>(sums, rows[4 * half], tokens[half]);
        let sums = self.sdot_lane::<1>(sums, rows[4 * half + 1], tokens[half]);
        let sums = self.sdot_lane::<2>(sums, rows[4 * half + 2], tokens[half]);
        self.sdot_lane::<3>(sums, rows[4 * half + 3], tokens[half])
    }

    #[inline(always)]
    fn by_token(sums: &Sums) -> [Column; TOKENS] {
        [0, 1, 2, 3].map(|token| [sums[token], sums[TOKENS + token]])
    }
}

/// Takes turns between the lanes of two registers.
#[inline(always)]
fn interleave(a: float32x4_t, b: float32x4_t) -> Column {
    // SAFETY: every processor has NEON.
    unsafe { [vzip1q_f32(a, b), vzip2q_f32(a, b)] }
}

impl Multiplier for I8mm {
    const SHARED: usize = 2;

    #[inline(always)]
    fn codes(words: [Column; 8]) -> [Column; 8] {
        let mut codes = [[words[0][0]; 4]; 4];
        for four in 0..2 {
            for index in 0..4 {
                let pairs = interleave(words[2 * index][four], words[2 * index + 1][four]);
                codes[2 * four][index] = pairs[0];
                codes[2 * four + 1][index] = pairs[1];
            }
        }
        must_cast(codes)
    }

    #[inline(always)]
    fn of_rows([first, second]: Column) -> [float32x4_t; 4] {
        must_cast([interleave(first, first), interleave(second, second)])
    }

    #[inline(always)]
    fn of_tokens(values: &[f32; TOKENS], group: usize) -> float32x4_t {
        must_cast([must_cast::<_, [u64; 2]>(*values)[group]; 2])
    }

    #[inline(always)]
    fn add(self, sums: int32x4_t, rows: &[int8x16_t], tokens: &[int8x16_t], half: usize) -> int32x4_t {
        let sums = self.smmla(sums, rows[2 * half], tokens[2 * half]);
        self.smmla(sums, rows[2 * half + 1], tokens[2 * half + 1])
    }

    #[inline(always)]
    fn by_token(sums: &Sums) -> [Column; TOKENS] {
        // SAFETY: every processor has NEON.
        let pick = |token: usize, a, b| unsafe {
            if token.is_multiple_of(2) { vuzp1q_f32(a, b) } else { vuzp2q_f32(a, b) }
        };
        [0, 1, 2, 3].map(|token| {
            [0, 4].map(|first| pick(token, sums[first + token / 2], sums[first + 2 + token / 2]))
        })
    }
}

/// Adds the products of slabs with as many blocks. `GROUP` weights share a step.
pub fn accumulate<M: Multiplier, const GROUP: usize, const OFFSETS: bool>(
    multiplier: M,
    slabs: &[Slab],
    blocks: &[Block],
    out: &mut Sums,
) {
    let mut sums = *out;
    for (slab, block) in slabs.iter().zip(blocks) {
        let codes: [int8x16_t; 8] = must_cast(block.codes);
        unrolled(
            M::ROW_GROUPS,
            #[inline(always)]
            |row_group| {
                let rows = &slab.codes[row_group * 16 / M::ROW_GROUPS..];
                let steps = [slab.steps[0][row_group], slab.steps[1][row_group]];
                for token_group in 0..M::TOKEN_GROUPS {
                    let tokens = &codes[token_group * 8 / M::TOKEN_GROUPS..];
                    let sum = &mut sums[row_group * M::TOKEN_GROUPS + token_group];
                    // SAFETY: every processor has NEON.
                    unsafe {
                        let first = multiplier.add(vdupq_n_s32(0), rows, tokens, 0);
                        let products = if GROUP == 32 {
                            vmulq_f32(vcvtq_f32_s32(multiplier.add(first, rows, tokens, 1)), steps[0])
                        } else {
                            let second = vcvtq_f32_s32(multiplier.add(vdupq_n_s32(0), rows, tokens, 1));
                            vfmaq_f32(vmulq_f32(vcvtq_f32_s32(first), steps[0]), second, steps[1])
                        };
                        *sum = vfmaq_f32(*sum, products, M::of_tokens(&block.scales, token_group));
                        for group in 0..if OFFSETS { 32 / GROUP } else { 0 } {
                            let totals = &block.sums[if GROUP == 32 { 0 } else { 1 + group }];
                            *sum = vfmaq_f32(
                                *sum,
                                slab.offsets[group][row_group],
                                M::of_tokens(totals, token_group),
                            );
                        }
                    }
                }
            },
        );
    }
    *out = sums;
}
