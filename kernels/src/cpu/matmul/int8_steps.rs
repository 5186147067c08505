//! What the kernels for a few tokens share: int8 activations, arranged in the steps that a dot product takes.

use bytemuck::{Pod, cast_slice_mut};
use denforge_formats::Q8_BLOCK;

use super::DOUBLED_ELEMENTS;
use super::rounding::round_block;
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::simd::{IntSimd, Isa};

/// Added to each doubled element, because the byte multiplier wants one side unsigned.
pub const ELEMENT_OFFSET: i8 = 12;

pub const OFFSET_ELEMENTS: [i8; 16] = {
    let mut table = DOUBLED_ELEMENTS;
    let mut code = 0;
    while code < 16 {
        table[code] += ELEMENT_OFFSET;
        code += 1;
    }
    table
};

/// One row of steps for each token, padded with zeros.
pub fn arrange<Step: Pod>(
    isa: Isa,
    x: &Buffer,
    blocks_per_step: usize,
    place: impl Fn(&mut Step, usize, [i8; Q8_BLOCK], f32) + Sync,
) -> Buffer {
    let mut steps =
        Buffer::zeros(x.rows(), x.columns().div_ceil(blocks_per_step * Q8_BLOCK) * size_of::<Step>() / 4);
    steps.for_each_row(
        isa,
        #[inline(always)]
        |token, row| {
            for (step, blocks) in
                cast_slice_mut(row).iter_mut().zip(x.row(token).as_chunks().0.chunks(blocks_per_step))
            {
                for (index, block) in blocks.iter().enumerate() {
                    let (codes, scale) = round_block(block);
                    place(step, index, codes, scale);
                }
            }
        },
    );
    steps
}

pub trait Dot {
    type Step: Pod;
    /// The activations in a step.
    const COLUMNS: usize;

    /// Whether it is meant for these vectors. No code is made for others.
    #[inline(always)]
    fn suits<S: IntSimd>() -> bool {
        true
    }

    /// A vector of partial sums for each token.
    ///
    /// # Safety
    /// `S` suits it, `row` is a row of this type with `columns` weights, a multiple of 64, and each token
    /// has steps for them.
    unsafe fn dot<S: IntSimd, const T: usize>(
        &self,
        simd: S,
        row: *const u8,
        columns: usize,
        steps: [*const Self::Step; T],
    ) -> [S::Floats; T];
}
