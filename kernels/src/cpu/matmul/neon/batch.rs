//! Prefill for every quantized type: eight rows are unpacked to bytes, and tiles of tokens pass them.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut, must_cast};
use denforge_formats::{Encoding, Q8_BLOCK, Tensor};

use super::tile::{self, Block, Column, Multiplier, ROWS, Slab, Sums, TOKENS};
use crate::cpu::matmul::packed::panel::{OFFSETS_AT, Panel, STEPS_AT};
use crate::cpu::matmul::rounding::round_block;
use crate::cpu::matmul::{Share, int8_batch, packed};
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::neon::{Dotprod, I8mm};
use crate::cpu::simd::{Isa, Simd};

/// So many slabs stay in the level 1 cache.
const CACHED_SLABS: usize = 64;
/// The tokens that pass them before the next ones come, in fours.
const FOURS_AT_ONCE: usize = 16;

/// A row of blocks for each four tokens.
pub struct BatchInput(Buffer);

impl BatchInput {
    pub fn takes(encoding: Encoding) -> bool {
        matches!(encoding, Encoding::Nvfp4(_) | Encoding::Mxfp4 | Encoding::Q8_0)
            || packed::has_kernels(encoding)
    }

    pub fn new(isa: Isa, x: &Buffer) -> Self {
        if isa.byte_products().1.is_some() {
            Self::arranged::<I8mm>(isa, x)
        } else {
            Self::arranged::<Dotprod>(isa, x)
        }
    }

    fn arranged<M: Multiplier>(isa: Isa, x: &Buffer) -> Self {
        let floats = x.columns() / Q8_BLOCK * size_of::<Block>() / size_of::<f32>();
        let mut fours = Buffer::new(x.rows().div_ceil(TOKENS), floats);
        fours.for_each_row(isa, |four, row| {
            let blocks: &mut [Block] = cast_slice_mut(row);
            for token in four * TOKENS..x.rows().min((four + 1) * TOKENS) {
                for (block, values) in blocks.iter_mut().zip(x.row(token).as_chunks().0) {
                    let (codes, scale) = round_block(values);
                    block.set::<M>(token % TOKENS, must_cast(codes), scale);
                }
            }
        });
        Self(fours)
    }

    pub fn multiply(&self, isa: Isa, share: Share) {
        let (simd, i8mm) = isa.byte_products();
        let simd = simd.expect("callers ask has_int_kernels");
        let weights = Weights::new(isa, simd, share.weight);
        match i8mm {
            Some(i8mm) => self.multiply_with(i8mm, weights, share),
            None => self.multiply_with(simd, weights, share),
        }
    }

    fn multiply_with<M: Multiplier>(&self, multiplier: M, mut weights: Weights, share: Share) {
        let Share { weight, rows, tokens, mut out, .. } = share;
        let accumulate = match (weights.group, weights.has_offsets) {
            (32, false) => tile::accumulate::<M, 32, false>,
            (32, true) => tile::accumulate::<M, 32, true>,
            (_, false) => tile::accumulate::<M, 16, false>,
            (_, true) => tile::accumulate::<M, 16, true>,
        };
        let mut slabs = Buffer::new(weight.columns() / Q8_BLOCK, size_of::<Slab>() / size_of::<f32>());
        let slabs: &mut [Slab] = cast_slice_mut(&mut slabs);
        for part in spans(0..rows.len(), ROWS) {
            weights.unpack::<M>(rows.start + part.start..rows.start + part.end, slabs);
            for fours in spans(tokens.start / TOKENS..tokens.end.div_ceil(TOKENS), FOURS_AT_ONCE) {
                let mut sums = [Sums::zeroed(); FOURS_AT_ONCE];
                for run in spans(0..slabs.len(), CACHED_SLABS) {
                    for (four, sums) in fours.clone().zip(&mut sums) {
                        let blocks = &cast_slice(self.0.row(four))[run.clone()];
                        accumulate(multiplier, &slabs[run.clone()], blocks, sums);
                    }
                }
                for (four, sums) in fours.zip(&sums) {
                    let own = (four * TOKENS..).zip(M::by_token(sums));
                    for (token, column) in own.filter(|(token, _)| tokens.contains(token)) {
                        let column: [f32; ROWS] = must_cast(weights.simd.mul(column, weights.gain));
                        match &mut out.row(token - tokens.start)[part.clone()] {
                            whole if whole.len() == ROWS => whole.copy_from_slice(&column),
                            edge => edge.copy_from_slice(&column[..part.len()]),
                        }
                    }
                }
            }
        }
    }
}

/// A matrix, and the way from its rows to slabs.
struct Weights<'a> {
    isa: Isa,
    simd: Dotprod,
    tensor: &'a Tensor,
    /// For the K and IQ types and their like.
    panel: Option<Panel>,
    group: usize,
    has_offsets: bool,
    gain: Column,
}

impl<'a> Weights<'a> {
    fn new(isa: Isa, simd: Dotprod, tensor: &'a Tensor) -> Self {
        let Some(packed::Description { unpacker, group, has_offsets }) = packed::describe(tensor.encoding())
        else {
            let group = if matches!(tensor.encoding(), Encoding::Nvfp4(_)) { 16 } else { 32 };
            let gain = simd.splat(int8_batch::gain(tensor));
            return Self { isa, simd, tensor, panel: None, group, has_offsets: false, gain };
        };
        let panel = Some(Panel::new(unpacker, ROWS, tensor.columns()));
        Self { isa, simd, tensor, panel, group, has_offsets, gain: simd.splat(tensor.scale_of_row(0)) }
    }

    fn unpack<M: Multiplier>(&mut self, rows: Range<usize>, slabs: &mut [Slab]) {
        let Some(panel) = &mut self.panel else {
            let rows = int8_batch::rows_from(self.tensor, rows.start);
            for (index, slab) in slabs.iter_mut().enumerate() {
                let (words, steps) = int8_batch::gather(self.simd, self.tensor.encoding(), &rows, index);
                *slab = M::slab(must_cast(words), steps, Zeroable::zeroed());
            }
            return;
        };
        panel.fill(self.simd, self.isa, self.tensor, rows);
        for (index, slab) in slabs.iter_mut().enumerate() {
            let half: &[Column] = cast_slice(panel.half(index / 4));
            let run = index % 4;
            let of_groups = |first: usize| [half[first + run], half[first + 4 + run]];
            *slab = M::slab(half.as_chunks().0[run], of_groups(STEPS_AT), of_groups(OFFSETS_AT));
        }
    }
}
