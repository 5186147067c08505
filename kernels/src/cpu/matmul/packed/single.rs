//! Decoding: each row is unpacked in registers and meets a few tokens. A token's sums never depend on its company.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast_slice};

use super::bits::{Bits, array};
use super::{Codes, ForType, Packed, TILE, Unpacked, dispatch};
use crate::cpu::matmul::int8_steps::arrange;
use crate::cpu::matmul::{FEW_TOKENS, Share};
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::{ByteKernel, ByteSimd, Isa};

/// The activations that meet half a tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Half {
    codes: [u8; TILE / 2],
    /// For each group of 16, in the lanes of the weights' steps.
    scales: [f32; 8],
    sums: [f32; 8],
}

impl Half {
    #[inline(always)]
    fn add_product<P: Packed, S: ByteSimd>(
        &self,
        simd: S,
        weights: &Unpacked<S>,
        sum: S::Floats,
    ) -> S::Floats {
        let pairs: [_; 4] = array!(|run| {
            let pair = [weights.codes[run], simd.run_at(&self.codes, 32 * run)];
            if P::CODES == Codes::Signed { simd.move_signs(pair[0], pair[1]) } else { pair }
        });
        let products = simd.sum_halves(
            array!(|run| pairs[run][0]),
            array!(|run| pairs[run][1]),
            P::CODES == Codes::UpTo32,
        );
        // SAFETY: each array is a vector of eight lanes.
        let [scales, sums] = unsafe { [simd.load(self.scales.as_ptr()), simd.load(self.sums.as_ptr())] };
        let sum = if P::CODES == Codes::Signed { sum } else { simd.mul_add(weights.offsets, sums, sum) };
        simd.mul_add(simd.to_floats(products), simd.mul(weights.steps, scales), sum)
    }
}

pub struct SingleInput(Buffer);

impl SingleInput {
    pub fn new(isa: Isa, x: &Buffer) -> Self {
        Self(arrange(
            isa,
            x,
            TILE / 32,
            #[inline(always)]
            |tile: &mut [Half; 2], block, codes, scale| {
                let half = &mut tile[block / 4];
                let run = block % 4;
                half.codes[32 * run..][..32].copy_from_slice(cast_slice(&codes));
                for (group, codes) in codes.as_chunks::<16>().0.iter().enumerate() {
                    half.scales[4 * group + run] = scale;
                    half.sums[4 * group + run] =
                        scale * codes.iter().map(|&code| i32::from(code)).sum::<i32>() as f32;
                }
            },
        ))
    }

    pub fn multiply(&self, isa: Isa, share: Share) {
        dispatch(share.weight.encoding(), Rows { isa, input: self, share });
    }
}

struct Rows<'a> {
    isa: Isa,
    input: &'a SingleInput,
    share: Share<'a>,
}

impl ForType for Rows<'_> {
    fn run<P: Packed>(self) {
        self.isa.run_bytes(Typed(self, PhantomData::<P>));
    }
}

struct Typed<'a, P>(Rows<'a>, PhantomData<P>);

impl<P: Packed> ByteKernel for Typed<'_, P> {
    #[inline(always)]
    fn run<S: ByteSimd>(self, simd: S) {
        let Rows { input, share: Share { weight, rows, tokens, mut out, .. }, .. } = self.0;
        let scale = weight.scale_of_row(0);
        let row_bytes = weight.row_bytes();
        let data = &weight.data()[rows.start * row_bytes..rows.end * row_bytes];
        for together in spans(0..tokens.len(), FEW_TOKENS) {
            let mut halves: [&[Half]; FEW_TOKENS] = [&[]; FEW_TOKENS];
            for (halves, token) in halves.iter_mut().zip(together.clone()) {
                *halves = cast_slice(input.0.row(tokens.start + token));
            }
            for (index, row) in data.chunks_exact(row_bytes).enumerate() {
                // One token's sum stays in a register.
                if together.len() == 1 {
                    let mut sum = simd.splat(0.0);
                    P::for_each_half(
                        simd,
                        row,
                        #[inline(always)]
                        |at, weights| sum = halves[0][at].add_product::<P, S>(simd, &weights, sum),
                    );
                    out.row(together.start)[index] = scale * simd.sum(sum);
                    continue;
                }
                let sums = &mut [simd.splat(0.0); FEW_TOKENS][..together.len()];
                P::for_each_half(
                    simd,
                    row,
                    #[inline(always)]
                    |at, weights| {
                        for (sum, halves) in sums.iter_mut().zip(&halves) {
                            *sum = halves[at].add_product::<P, S>(simd, &weights, *sum);
                        }
                    },
                );
                for (token, &mut sum) in together.clone().zip(sums) {
                    out.row(token)[index] = scale * simd.sum(sum);
                }
            }
        }
    }
}
