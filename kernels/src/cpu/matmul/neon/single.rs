//! Decoding: the activations of a few tokens, for the types that have a kernel of their own on Arm.

use bytemuck::must_cast;
use denforge_formats::Encoding;

use super::q4_k::Q4K;
use super::running::{BLOCKS, Step};
use super::{q8, total};
use crate::cpu::matmul::Share;
use crate::cpu::matmul::int8_single::Rows;
use crate::cpu::matmul::int8_steps::arrange;
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::simd::Isa;

pub struct SingleInput(Buffer);

impl SingleInput {
    pub fn new(isa: Isa, x: &Buffer) -> Self {
        Self(arrange(isa, x, BLOCKS, |step: &mut Step, block, codes, scale| {
            let [first, second] = must_cast(codes);
            step.codes[block] = [first, second];
            step.scales[block] = scale;
            step.sums[block] = scale * (total(first) + total(second)) as f32;
        }))
    }

    pub fn multiply(&self, isa: Isa, share: Share) {
        let simd = isa.byte_products().0.expect("callers ask has_int_kernels");
        let steps = &self.0;
        match share.weight.encoding() {
            Encoding::Q8_0 => q8::multiply(simd, steps, share),
            Encoding::Q4_K => isa.run_int(Rows { steps, share, dot: Q4K(simd) }),
            other => unreachable!("{other} takes another route"),
        }
    }
}
