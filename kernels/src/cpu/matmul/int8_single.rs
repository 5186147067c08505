//! Decoding: quantized weights, streamed as stored, times the int8 activations of a few tokens.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use denforge_formats::scaled::MX_BLOCK_BYTES;
use denforge_formats::{Encoding, Layout, Q8_BLOCK, Q8_BLOCK_BYTES};

use super::rounding::round_block;
use super::stored::PREFETCH_BYTES;
use super::{DOUBLED_ELEMENTS, Share};
use crate::cpu::simd::{IntKernel, IntSimd};
use crate::cpu::{Buffer, Isa};

/// Added to each doubled element, because the byte multiplier wants one side unsigned.
const ELEMENT_OFFSET: i8 = 12;

const OFFSET_ELEMENTS: [i8; 16] = {
    let (mut table, mut code) = (DOUBLED_ELEMENTS, 0);
    while code < 16 {
        table[code] += ELEMENT_OFFSET;
        code += 1;
    }
    table
};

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
    /// Adds the products of packed elements with the activations from `run` on.
    ///
    /// # Safety
    /// `run + S::RUNS` is at most 2.
    #[inline(always)]
    unsafe fn add<S: IntSimd>(
        &self,
        simd: S,
        run: usize,
        elements: S::Ints,
        scales: S::Floats,
        sum: S::Floats,
    ) -> S::Floats {
        let weights = simd.lookup_nibbles(elements, &OFFSET_ELEMENTS);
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

/// One row of steps for each token, padded with zeros.
fn arrange<Step: Pod>(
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

pub struct Fp4Input(Buffer);

impl Fp4Input {
    pub fn new(isa: Isa, x: &Buffer) -> Self {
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
            Layout::Blocks => isa.run_int(Rows { steps: &self.0, share, dot: Fp4Dot(|| Layout::Blocks) }),
            Layout::TilesS => isa.run_int(Rows { steps: &self.0, share, dot: Fp4Dot(|| Layout::TilesS) }),
            Layout::TilesN => isa.run_int(Rows { steps: &self.0, share, dot: Fp4Dot(|| Layout::TilesN) }),
        }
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

trait Dot {
    /// # Safety
    /// `row` is a row of this type with `columns` weights, a multiple of 64.
    unsafe fn dot<S: IntSimd>(&self, simd: S, row: *const u8, columns: usize, steps: &[f32]) -> S::Floats;
}

struct Rows<'a, D> {
    steps: &'a Buffer,
    share: Share<'a>,
    dot: D,
}

impl<D: Dot> IntKernel for Rows<'_, D> {
    #[inline(always)]
    fn run<S: IntSimd>(self, simd: S) {
        let Share { weight, rows, tokens, mut out, .. } = self.share;
        let (columns, row_bytes, scale) = (weight.columns(), weight.row_bytes(), weight.scale_of_row(0));
        let data = &weight.data()[rows.start * row_bytes..rows.end * row_bytes];
        assert!(columns.is_multiple_of(64));
        // A few rows at a time, so that later tokens find them in the cache.
        for (chunk, data) in data.chunks(16 * row_bytes).enumerate() {
            for token in tokens.clone() {
                let (steps, out) = (self.steps.row(token), &mut out.row(token - tokens.start)[16 * chunk..]);
                for (out, row) in out.iter_mut().zip(data.chunks_exact(row_bytes)) {
                    // SAFETY: `multiply` checked the weight's type, and its length is checked above.
                    *out = scale * simd.sum(unsafe { self.dot.dot(simd, row.as_ptr(), columns, steps) });
                }
            }
        }
    }
}

/// The layout comes from a closure so that each gets its own code, with constant offsets.
struct Fp4Dot<L>(L);

impl<L: Fn() -> Layout> Fp4Dot<L> {
    /// Adds the products of `S::RUNS` blocks with the activations from run `run` of `step` on.
    ///
    /// # Safety
    /// The row has those blocks, and `run + S::RUNS` is at most 2.
    #[inline(always)]
    unsafe fn add<S: IntSimd>(
        &self,
        simd: S,
        row: *const u8,
        blocks: [usize; 2],
        step: &Fp4Step,
        run: usize,
        sum: S::Floats,
    ) -> S::Floats {
        let (first, second) = (self.0().block_offsets(blocks[0]), self.0().block_offsets(blocks[1]));
        // SAFETY: the caller vouches for the blocks and the run.
        unsafe {
            let elements = simd.load_runs([row.add(first.1), row.add(second.1)]);
            let scales = [
                row.add(first.0).cast::<u32>().read_unaligned(),
                row.add(second.0).cast::<u32>().read_unaligned(),
            ];
            step.add(simd, run, elements, simd.spread_e4m3(scales), sum)
        }
    }
}

impl<L: Fn() -> Layout> Dot for Fp4Dot<L> {
    #[inline(always)]
    unsafe fn dot<S: IntSimd>(
        &self,
        simd: S,
        mut row: *const u8,
        columns: usize,
        steps: &[f32],
    ) -> S::Floats {
        let (steps, blocks) = (cast_slice::<f32, Fp4Step>(steps), columns / 64);
        let (tiles, rest) = steps.split_at(blocks / 4 * 2);
        let tile_bytes = self.0().block_offsets(4).0 - self.0().block_offsets(0).0;
        let mut sums = [simd.splat(0.0); 2];
        // SAFETY: `row` advances by four blocks at a time, and no block past the row's last is named.
        unsafe {
            for steps in tiles.as_chunks::<2>().0 {
                for line in 0..3 {
                    simd.prefetch(row.wrapping_add(PREFETCH_BYTES + 64 * line));
                }
                for vector in 0..4 / S::RUNS {
                    let (block, sum) = (vector * S::RUNS, &mut sums[vector % 2]);
                    *sum =
                        self.add(simd, row, [block, block + S::RUNS - 1], &steps[block / 2], block % 2, *sum);
                }
                row = row.add(tile_bytes);
            }
            for vector in 0..3_usize.div_ceil(S::RUNS) {
                let (block, left) = (vector * S::RUNS, blocks % 4);
                if block < left {
                    simd.prefetch(row.wrapping_add(PREFETCH_BYTES + 64 * vector));
                    // An odd last block is read twice; the second copy meets the padding's zeros.
                    let pair = [block, (block + S::RUNS - 1).min(left - 1)];
                    sums[vector % 2] =
                        self.add(simd, row, pair, &rest[block / 2], block % 2, sums[vector % 2]);
                }
            }
        }
        simd.add(sums[0], sums[1])
    }
}

struct MxDot;

impl Dot for MxDot {
    #[inline(always)]
    unsafe fn dot<S: IntSimd>(&self, simd: S, row: *const u8, columns: usize, steps: &[f32]) -> S::Floats {
        let mut sum = simd.splat(0.0);
        for (index, step) in cast_slice::<f32, Fp4Step>(steps)[..columns / 128].iter().enumerate() {
            simd.prefetch(row.wrapping_add(4 * index * MX_BLOCK_BYTES + PREFETCH_BYTES));
            for run in 0..2 / S::RUNS {
                // SAFETY: the row has four blocks for each step, and `run + S::RUNS` is at most 2.
                unsafe {
                    let (elements, scales) =
                        simd.load_mx_blocks(row.add((4 * index + 2 * run) * MX_BLOCK_BYTES));
                    sum = step.add(simd, run, elements, scales, sum);
                }
            }
        }
        sum
    }
}

struct Q8Dot;

impl Dot for Q8Dot {
    #[inline(always)]
    unsafe fn dot<S: IntSimd>(&self, simd: S, row: *const u8, columns: usize, steps: &[f32]) -> S::Floats {
        let mut sums = [simd.splat(0.0); 2];
        for (index, step) in cast_slice::<f32, Q8Step>(steps)[..columns / 64].iter().enumerate() {
            simd.prefetch(row.wrapping_add(2 * index * Q8_BLOCK_BYTES + PREFETCH_BYTES));
            for (run, sum) in sums.iter_mut().enumerate().take(2 / S::RUNS) {
                // SAFETY: the row has two blocks for each step, and each of the step's arrays holds two runs.
                unsafe {
                    let first = row.add((2 * index + run) * Q8_BLOCK_BYTES);
                    let second = first.add((S::RUNS - 1) * Q8_BLOCK_BYTES);
                    let codes = simd.load_ints(step.codes.as_ptr().add(32 * run).cast());
                    let [unsigned, signed] =
                        simd.move_signs(simd.load_runs([first.add(2), second.add(2)]), codes);
                    let scales = simd.spread_f16([
                        first.cast::<u16>().read_unaligned(),
                        second.cast::<u16>().read_unaligned(),
                    ]);
                    let scales = simd.mul(scales, simd.load(step.scales.as_ptr().add(8 * run)));
                    *sum = simd.mul_add(simd.to_floats(simd.dot_bytes([unsigned], [signed])), scales, *sum);
                }
            }
        }
        simd.add(sums[0], sums[1])
    }
}
