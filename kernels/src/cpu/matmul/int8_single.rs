//! Decoding: quantized weights, streamed as stored, times the int8 activations of a few tokens.
//!
//! Tokens share the unpacking of the weights, but a token's sums never depend on its company. That is what
//! lets a batch of guesses give the very logits of single steps.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice};
use denforge_formats::scaled::MX_BLOCK_BYTES;
use denforge_formats::{Encoding, Layout, Q8_BLOCK, Q8_BLOCK_BYTES};

use super::Share;
#[cfg(target_arch = "x86_64")]
use super::int8_single_avx2 as avx2;
use super::int8_steps::{Dot, ELEMENT_OFFSET, OFFSET_ELEMENTS, arrange};
use super::stored::PREFETCH_BYTES;
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::{IntKernel, IntSimd, Isa};

/// The most tokens that share one unpacking.
const TOGETHER: usize = 5;
/// So few rows stay in the cache for the next tokens.
const CACHED_ROWS: usize = 16;

/// 128 activations, arranged as the nibbles of two NVFP4 blocks are, or those of four MXFP4 blocks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Fp4Step {
    low: [i8; 64],
    high: [i8; 64],
    /// For each lane, what [`ELEMENT_OFFSET`] adds to its sum.
    excess: [i32; 16],
    scales: [f32; 16],
}

impl Fp4Step {
    /// Adds the products of offset elements with the activations from `run` on.
    ///
    /// # Safety
    /// `run + S::RUNS` is at most 2.
    #[inline(always)]
    unsafe fn add<S: IntSimd>(
        &self,
        simd: S,
        run: usize,
        weights: [S::Ints; 2],
        scales: S::Floats,
        sum: S::Floats,
    ) -> S::Floats {
        // SAFETY: each of the arrays holds two runs.
        unsafe {
            let low = simd.load_ints(self.low.as_ptr().add(32 * run).cast());
            let high = simd.load_ints(self.high.as_ptr().add(32 * run).cast());
            let excess = simd.load_ints(self.excess.as_ptr().add(8 * run).cast());
            let products = simd.to_floats(simd.sub_i32(simd.dot_bytes(weights, [low, high]), excess));
            simd.mul_add(products, simd.mul(scales, simd.load(self.scales.as_ptr().add(8 * run))), sum)
        }
    }
}

/// 64 activations, for two Q8_0 blocks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Q8Step {
    codes: [i8; 64],
    scales: [f32; 16],
}

pub struct Fp4Input(Buffer);

impl Fp4Input {
    pub fn new(isa: Isa, x: &Buffer) -> Self {
        #[cfg(target_arch = "x86_64")]
        if isa.is_avx2() {
            return Self(avx2::steps(isa, x));
        }
        Self(arrange(
            isa,
            x,
            4,
            #[inline(always)]
            |step: &mut Fp4Step, block, codes, scale| {
                for (group, codes) in codes.as_chunks::<16>().0.iter().enumerate() {
                    step.low[16 * block + 8 * group..][..8].copy_from_slice(&codes[..8]);
                    step.high[16 * block + 8 * group..][..8].copy_from_slice(&codes[8..]);
                    for half in 0..2 {
                        let sum: i32 = (4 * half..4 * half + 4)
                            .map(|j| i32::from(codes[j]) + i32::from(codes[j + 8]))
                            .sum();
                        step.excess[4 * block + 2 * group + half] = i32::from(ELEMENT_OFFSET) * sum;
                    }
                }
                // Undoes the doubled elements and `spread_e4m3`'s 1/256.
                step.scales[4 * block..][..4].fill(scale * 128.0);
            },
        ))
    }

    pub fn multiply(&self, isa: Isa, layout: Layout, share: Share) {
        assert!(share.weight.encoding() == Encoding::Nvfp4(layout));
        match layout {
            Layout::Blocks => self.multiply_as(isa, || Layout::Blocks, share),
            Layout::TilesS => self.multiply_as(isa, || Layout::TilesS, share),
            Layout::TilesN => self.multiply_as(isa, || Layout::TilesN, share),
        }
    }

    fn multiply_as(&self, isa: Isa, layout: impl Fn() -> Layout, share: Share) {
        #[cfg(target_arch = "x86_64")]
        if isa.is_avx2() {
            return isa.run_int(Rows { steps: &self.0, share, dot: avx2::Dealt(layout) });
        }
        isa.run_int(Rows { steps: &self.0, share, dot: Fp4Dot(layout) });
    }
}

pub struct MxInput(Buffer);

impl MxInput {
    pub fn new(isa: Isa, x: &Buffer) -> Self {
        Self(arrange(
            isa,
            x,
            4,
            #[inline(always)]
            |step: &mut Fp4Step, block, codes, scale| {
                step.low[16 * block..][..16].copy_from_slice(&codes[..16]);
                step.high[16 * block..][..16].copy_from_slice(&codes[16..]);
                for lane in 0..4 {
                    let sum: i32 = (4 * lane..4 * lane + 4)
                        .map(|j| i32::from(codes[j]) + i32::from(codes[j + 16]))
                        .sum();
                    step.excess[4 * block + lane] = i32::from(ELEMENT_OFFSET) * sum;
                }
                step.scales[4 * block..][..4].fill(scale / 2.0);
            },
        ))
    }

    pub fn multiply(&self, isa: Isa, share: Share) {
        assert!(share.weight.encoding() == Encoding::Mxfp4 && share.weight.columns().is_multiple_of(128));
        isa.run_int(Rows { steps: &self.0, share, dot: MxDot });
    }
}

pub struct Q8Input(Buffer);

impl Q8Input {
    pub fn new(isa: Isa, x: &Buffer) -> Self {
        Self(arrange(
            isa,
            x,
            2,
            #[inline(always)]
            |step: &mut Q8Step, block, codes, scale| {
                step.codes[Q8_BLOCK * block..][..Q8_BLOCK].copy_from_slice(&codes);
                step.scales[8 * block..][..8].fill(scale);
            },
        ))
    }

    pub fn multiply(&self, isa: Isa, share: Share) {
        assert!(share.weight.encoding() == Encoding::Q8_0);
        isa.run_int(Rows { steps: &self.0, share, dot: Q8Dot });
    }
}

pub struct Rows<'a, D> {
    pub steps: &'a Buffer,
    pub share: Share<'a>,
    pub dot: D,
}

impl<D: Dot> Rows<'_, D> {
    /// Multiplies some of the share's rows with `T` of its tokens.
    #[inline(always)]
    fn multiply<S: IntSimd, const T: usize>(&mut self, simd: S, part: Range<usize>, first_token: usize) {
        let Share { weight, rows, tokens, out, .. } = &mut self.share;
        let columns = weight.columns();
        let row_bytes = weight.row_bytes();
        let scale = weight.scale_of_row(0);
        assert!(D::suits::<S>() && columns.is_multiple_of(64));
        let mut steps = [std::ptr::null(); T];
        for (token, steps) in (tokens.start + first_token..).zip(&mut steps) {
            *steps =
                cast_slice::<f32, D::Step>(self.steps.row(token))[..columns.div_ceil(D::COLUMNS)].as_ptr();
        }
        let data = &weight.data()[(rows.start + part.start) * row_bytes..(rows.start + part.end) * row_bytes];
        for (index, row) in part.zip(data.chunks_exact(row_bytes)) {
            // SAFETY: `multiply` of the input checked the weight's type, and the rest is checked above.
            let sums = unsafe { self.dot.dot(simd, row.as_ptr(), columns, steps) };
            for (token, sum) in (first_token..).zip(sums) {
                out.row(token)[index] = scale * simd.sum(sum);
            }
        }
    }
}

impl<D: Dot> IntKernel for Rows<'_, D> {
    #[inline(always)]
    fn run<S: IntSimd>(mut self, simd: S) {
        for part in spans(0..self.share.rows.len(), CACHED_ROWS) {
            for tokens in spans(0..self.share.tokens.len(), TOGETHER) {
                match tokens.len() {
                    1 => self.multiply::<S, 1>(simd, part.clone(), tokens.start),
                    2 => self.multiply::<S, 2>(simd, part.clone(), tokens.start),
                    3 => self.multiply::<S, 3>(simd, part.clone(), tokens.start),
                    4 => self.multiply::<S, 4>(simd, part.clone(), tokens.start),
                    _ => self.multiply::<S, TOGETHER>(simd, part.clone(), tokens.start),
                }
            }
        }
    }
}

/// The layout comes from a closure so that each gets its own code, with constant offsets.
struct Fp4Dot<L>(L);

impl<L: Fn() -> Layout> Fp4Dot<L> {
    /// Adds the products of `S::RUNS` blocks of a tile with each token's activations for that tile.
    ///
    /// # Safety
    /// The tile has those blocks, the tokens have their steps, and `blocks[0]` is a multiple of `S::RUNS`.
    #[inline(always)]
    unsafe fn add<S: IntSimd, const T: usize>(
        &self,
        simd: S,
        tile: *const u8,
        blocks: [usize; 2],
        steps: [*const Fp4Step; T],
        first_step: usize,
        sums: &mut [S::Floats; T],
    ) {
        let (first_scales, first_elements) = self.0().block_offsets(blocks[0]);
        let (second_scales, second_elements) = self.0().block_offsets(blocks[1]);
        // SAFETY: the caller vouches for the blocks and the steps.
        unsafe {
            let elements = simd.load_runs([tile.add(first_elements), tile.add(second_elements)]);
            let weights = simd.lookup_nibbles(elements, &OFFSET_ELEMENTS);
            let scales = simd.spread_e4m3([
                tile.add(first_scales).cast::<u32>().read_unaligned(),
                tile.add(second_scales).cast::<u32>().read_unaligned(),
            ]);
            for token in 0..T {
                let step = &*steps[token].add(first_step + blocks[0] / 2);
                sums[token] = step.add(simd, blocks[0] % 2, weights, scales, sums[token]);
            }
        }
    }
}

impl<L: Fn() -> Layout> Dot for Fp4Dot<L> {
    type Step = Fp4Step;
    const COLUMNS: usize = 128;

    #[inline(always)]
    unsafe fn dot<S: IntSimd, const T: usize>(
        &self,
        simd: S,
        mut row: *const u8,
        columns: usize,
        steps: [*const Fp4Step; T],
    ) -> [S::Floats; T] {
        let tiles = columns / 256;
        let left = columns / 64 % 4;
        let tile_bytes = self.0().block_offsets(4).0 - self.0().block_offsets(0).0;
        let mut sums = [simd.splat(0.0); T];
        // SAFETY: `row` advances by four blocks at a time, and no block past the row's last is named.
        unsafe {
            for tile in 0..tiles {
                for line in 0..3 {
                    simd.prefetch(row.wrapping_add(PREFETCH_BYTES + 64 * line));
                }
                for vector in 0..4 / S::RUNS {
                    let block = vector * S::RUNS;
                    self.add(simd, row, [block, block + S::RUNS - 1], steps, 2 * tile, &mut sums);
                }
                row = row.add(tile_bytes);
            }
            for vector in 0..3_usize.div_ceil(S::RUNS) {
                let block = vector * S::RUNS;
                if block < left {
                    simd.prefetch(row.wrapping_add(PREFETCH_BYTES + 64 * vector));
                    // An odd last block is read twice; the second copy meets the padding's zeros.
                    let pair = [block, (block + S::RUNS - 1).min(left - 1)];
                    self.add(simd, row, pair, steps, 2 * tiles, &mut sums);
                }
            }
        }
        sums
    }
}

struct MxDot;

impl Dot for MxDot {
    type Step = Fp4Step;
    const COLUMNS: usize = 128;

    #[inline(always)]
    unsafe fn dot<S: IntSimd, const T: usize>(
        &self,
        simd: S,
        row: *const u8,
        columns: usize,
        steps: [*const Fp4Step; T],
    ) -> [S::Floats; T] {
        let mut sums = [simd.splat(0.0); T];
        for index in 0..columns / 128 {
            simd.prefetch(row.wrapping_add(4 * index * MX_BLOCK_BYTES + PREFETCH_BYTES));
            for run in 0..2 / S::RUNS {
                // SAFETY: the row has four blocks for each step, and `run + S::RUNS` is at most 2.
                unsafe {
                    let (elements, scales) =
                        simd.load_mx_blocks(row.add((4 * index + 2 * run) * MX_BLOCK_BYTES));
                    let weights = simd.lookup_nibbles(elements, &OFFSET_ELEMENTS);
                    for token in 0..T {
                        sums[token] = (*steps[token].add(index)).add(simd, run, weights, scales, sums[token]);
                    }
                }
            }
        }
        sums
    }
}

struct Q8Dot;

impl Dot for Q8Dot {
    type Step = Q8Step;
    const COLUMNS: usize = 64;

    #[inline(always)]
    unsafe fn dot<S: IntSimd, const T: usize>(
        &self,
        simd: S,
        row: *const u8,
        columns: usize,
        steps: [*const Q8Step; T],
    ) -> [S::Floats; T] {
        let mut sums = [simd.splat(0.0); T];
        for index in 0..columns / 64 {
            simd.prefetch(row.wrapping_add(2 * index * Q8_BLOCK_BYTES + PREFETCH_BYTES));
            for run in 0..2 / S::RUNS {
                // SAFETY: the row has two blocks for each step, and each of the step's arrays holds two runs.
                unsafe {
                    let first = row.add((2 * index + run) * Q8_BLOCK_BYTES);
                    let second = first.add((S::RUNS - 1) * Q8_BLOCK_BYTES);
                    let weights = simd.load_runs([first.add(2), second.add(2)]);
                    let scales = simd.spread_f16([
                        first.cast::<u16>().read_unaligned(),
                        second.cast::<u16>().read_unaligned(),
                    ]);
                    for token in 0..T {
                        let step = &*steps[token].add(index);
                        let codes = simd.load_ints(step.codes.as_ptr().add(32 * run).cast());
                        let [unsigned, signed] = simd.move_signs(weights, codes);
                        let products = simd.to_floats(simd.dot_bytes([unsigned], [signed]));
                        let scales = simd.mul(scales, simd.load(step.scales.as_ptr().add(8 * run)));
                        sums[token] = simd.mul_add(products, scales, sums[token]);
                    }
                }
            }
        }
        sums
    }
}
