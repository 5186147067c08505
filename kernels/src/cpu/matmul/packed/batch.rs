//! Prefill: thirty-two columns of a panel sit in registers while a tile of tokens streams past.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use denforge_formats::Q8_BLOCK;

use super::bits::array;
use super::panel::{HALF_WORDS, OFFSETS_AT, Panel, STEPS_AT, Unpacker};
use super::{Codes, ForType, Packed, dispatch};
use crate::cpu::matmul::Share;
use crate::cpu::matmul::int8_batch::TOKEN_TILE;
use crate::cpu::matmul::rounding::round_block;
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::{IntKernel, IntSimd, Isa};

const MAX_VECTORS: usize = 2;

/// Thirty-two activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Block {
    codes: [i32; 8],
    scale: f32,
    /// Of the values that each sixteen codes stand for, and of all.
    sums: [f32; 3],
}

/// One row for each tile of tokens, holding `[block][token]`.
pub struct BatchInput(Buffer);

impl BatchInput {
    pub fn new(isa: Isa, x: &Buffer) -> Self {
        let floats = x.columns() / Q8_BLOCK * TOKEN_TILE * size_of::<Block>() / 4;
        let mut tiles = Buffer::new(x.rows().div_ceil(TOKEN_TILE), floats);
        tiles.for_each_row(
            isa,
            #[inline(always)]
            |tile, row| {
                let blocks: &mut [Block] = cast_slice_mut(row);
                for token in tile * TOKEN_TILE..x.rows().min((tile + 1) * TOKEN_TILE) {
                    for (index, values) in x.row(token).as_chunks().0.iter().enumerate() {
                        let (codes, scale) = round_block(values);
                        let [first, second] = array!(|group| codes[16 * group..][..16]
                            .iter()
                            .map(|&code| i32::from(code))
                            .sum::<i32>());
                        let sums = [first, second, first + second].map(|sum| scale * sum as f32);
                        blocks[index * TOKEN_TILE + token % TOKEN_TILE] =
                            Block { codes: bytemuck::cast(codes), scale, sums };
                    }
                }
            },
        );
        Self(tiles)
    }

    pub fn multiply(&self, isa: Isa, share: Share) {
        dispatch(share.weight.encoding(), Product { isa, input: self, share });
    }
}

struct Product<'a> {
    isa: Isa,
    input: &'a BatchInput,
    share: Share<'a>,
}

impl ForType for Product<'_> {
    fn run<P: Packed>(self) {
        let unpack = Unpacker::of::<P>();
        // Types that sum alike share their code.
        let isa = self.isa;
        match (P::CODES, P::GROUP) {
            (Codes::UpTo32, 32) => isa.run_int(Panels::<4, 32>(self, unpack)),
            (Codes::UpTo32, _) => isa.run_int(Panels::<4, 16>(self, unpack)),
            (Codes::UpTo64, _) => isa.run_int(Panels::<2, 16>(self, unpack)),
            (Codes::UpTo128, _) => isa.run_int(Panels::<1, 16>(self, unpack)),
            (Codes::Signed, _) => isa.run_int(Panels::<0, 32>(self, unpack)),
        }
    }
}

/// `DEPTH` vectors' products may be summed in sixteen bits. Zero stands for signed codes.
struct Panels<'a, const DEPTH: usize, const GROUP: usize>(Product<'a>, Unpacker);

impl<const DEPTH: usize, const GROUP: usize> IntKernel for Panels<'_, DEPTH, GROUP> {
    #[inline(always)]
    fn run<S: IntSimd>(self, simd: S) {
        let Self(Product { isa, input, share: Share { weight, rows, tokens, mut out, .. } }, unpack) = self;
        // Thirty-two registers hold two vectors of rows, sixteen hold one.
        let width = S::RUNS * S::LANES;
        let mut panel = Panel::new(unpack, width, weight.columns());
        let mut sums = Buffer::new(TOKEN_TILE, width);
        let scale = weight.scale_of_row(0);
        for part in spans(0..rows.len(), width) {
            panel.fill(simd, isa, weight, rows.start + part.start..rows.start + part.end);
            for whole in spans(tokens.start / TOKEN_TILE * TOKEN_TILE..tokens.end, TOKEN_TILE) {
                let tile = whole.start.max(tokens.start)..whole.end;
                sums[..tile.len() * width].fill(0.0);
                let columns =
                    cast_slice::<f32, Block>(input.0.row(tile.start / TOKEN_TILE)).chunks_exact(TOKEN_TILE);
                for (run, blocks) in columns.enumerate() {
                    let blocks = &blocks[tile.start % TOKEN_TILE..][..tile.len()];
                    Self::accumulate(simd, panel.half(run / 4), run % 4, blocks, &mut sums);
                }
                for (token, sums) in tile.zip(sums.chunks_exact(width)) {
                    let out = &mut out.row(token - tokens.start)[part.clone()];
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out = scale * sum);
                }
            }
        }
    }
}

impl<const DEPTH: usize, const GROUP: usize> Panels<'_, DEPTH, GROUP> {
    /// Each row's sum over sixteen columns.
    #[inline(always)]
    fn dot<S: IntSimd>(simd: S, weights: [S::Ints; 4], codes: [S::Ints; 4]) -> S::Ints {
        if DEPTH == 4 {
            return simd.dot_bytes(weights, codes);
        }
        let [first, second] = array!(|pair| {
            let [a, b] = [2 * pair, 2 * pair + 1];
            if DEPTH == 2 {
                return simd.dot_bytes([weights[a], weights[b]], [codes[a], codes[b]]);
            }
            let [one, other] = array!(|at| {
                let sides = [weights[a + at], codes[a + at]];
                let [unsigned, signed] = if DEPTH == 0 { simd.move_signs(sides[0], sides[1]) } else { sides };
                simd.dot_bytes([unsigned], [signed])
            });
            simd.add_i32(one, other)
        });
        simd.add_i32(first, second)
    }

    /// Adds the products of one run of a half to each token's sums.
    #[inline(always)]
    fn accumulate<S: IntSimd>(simd: S, half: &[f32], run: usize, blocks: &[Block], sums: &mut [f32]) {
        let width = S::RUNS * S::LANES;
        assert!(half.len() == HALF_WORDS * width && run < 4);
        let mut weights = [[[simd.splat_i32(0); 4]; 2]; MAX_VECTORS];
        let [mut steps, mut offsets] = [[[simd.splat(0.0); 2]; MAX_VECTORS]; 2];
        // SAFETY: `half` has `S::RUNS` vectors for each word, and so has `sums` for each token.
        unsafe {
            for vector in 0..S::RUNS {
                let first = half.as_ptr().add(vector * S::LANES);
                for group in 0..2 {
                    weights[vector][group] =
                        array!(|at| simd.load_ints(first.add((8 * run + 4 * group + at) * width).cast()));
                    steps[vector][group] = simd.load(first.add((STEPS_AT + 4 * group + run) * width));
                    offsets[vector][group] = simd.load(first.add((OFFSETS_AT + 4 * group + run) * width));
                }
            }
            for (block, sums) in blocks.iter().zip(sums.chunks_exact_mut(width)) {
                let mut dots = [[simd.splat_i32(0); 2]; MAX_VECTORS];
                for group in 0..2 {
                    let codes = array!(|at| simd.splat_i32(block.codes[4 * group + at]));
                    for vector in 0..S::RUNS {
                        dots[vector][group] = Self::dot(simd, weights[vector][group], codes);
                    }
                }
                for vector in 0..S::RUNS {
                    let place = sums.as_mut_ptr().add(vector * S::LANES);
                    let [first, second] = dots[vector];
                    let mut sum = simd.load(place);
                    let products = if GROUP == 32 {
                        if DEPTH > 0 {
                            sum = simd.mul_add(offsets[vector][0], simd.splat(block.sums[2]), sum);
                        }
                        simd.mul(simd.to_floats(simd.add_i32(first, second)), steps[vector][0])
                    } else {
                        sum = simd.mul_add(offsets[vector][0], simd.splat(block.sums[0]), sum);
                        sum = simd.mul_add(offsets[vector][1], simd.splat(block.sums[1]), sum);
                        let first = simd.mul(simd.to_floats(first), steps[vector][0]);
                        simd.mul_add(simd.to_floats(second), steps[vector][1], first)
                    };
                    simd.store(place, simd.mul_add(products, simd.splat(block.scale), sum));
                }
            }
        }
    }
}
