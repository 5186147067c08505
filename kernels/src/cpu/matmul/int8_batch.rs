//! Prefill: NVFP4, MXFP4 or Q8_0 weights times the int8 activations of many tokens.
//!
//! Each lane is a weight row. Thirty-two columns of a few rows sit in registers while a tile of
//! tokens streams past, with its sums in the level 1 cache.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use denforge_formats::scaled::{MX_BLOCK_BYTES, e8m0};
use denforge_formats::{Encoding, Q8_BLOCK, Q8_BLOCK_BYTES, Tensor, fp4};

use super::rounding::round_block;
use super::{DOUBLED_ELEMENTS, Share};
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::{BYTE_OFFSET, IntKernel, IntSimd, Isa, MAX_LANES};

pub const TOKEN_TILE: usize = 64;
/// Vectors for 32 columns: eight of elements, two of scales, and one that cancels the codes' offset.
const SLAB_VECTORS: usize = 11;
const MAX_SLABS: usize = 2;

/// Thirty-two activations, with [`BYTE_OFFSET`] added.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Block {
    codes: [i32; 8],
    scale: f32,
}

/// One row for each tile of tokens, holding `[block][token]`.
pub struct Input(Buffer);

impl Input {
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
                        let (mut codes, scale) = round_block(values);
                        for code in &mut codes {
                            *code ^= BYTE_OFFSET as i8;
                        }
                        blocks[index * TOKEN_TILE + token % TOKEN_TILE] =
                            Block { codes: bytemuck::cast(codes), scale };
                    }
                }
            },
        );
        Self(tiles)
    }

    pub fn multiply(&self, isa: Isa, share: Share) {
        assert!(share.weight.encoding() != Encoding::Q8_0 || isa.has_wide_byte_sums());
        isa.run_int(Panels { input: self, share });
    }

    /// Sets a row of `sums` for each of `tokens`, which lie in one tile.
    #[inline(always)]
    fn sum_tile<S: IntSimd>(&self, simd: S, tokens: Range<usize>, panel: &[f32], sums: &mut [f32]) {
        let width = S::RUNS * S::LANES;
        sums[..tokens.len() * width].fill(0.0);
        let blocks = cast_slice::<f32, Block>(self.0.row(tokens.start / TOKEN_TILE)).chunks_exact(TOKEN_TILE);
        for (slabs, blocks) in panel.chunks_exact(SLAB_VECTORS * width).zip(blocks) {
            accumulate(simd, slabs, &blocks[tokens.start % TOKEN_TILE..][..tokens.len()], sums);
        }
    }
}

struct Panels<'a> {
    input: &'a Input,
    share: Share<'a>,
}

impl IntKernel for Panels<'_> {
    #[inline(always)]
    fn run<S: IntSimd>(self, simd: S) {
        let Share { weight, rows, tokens, mut out, .. } = self.share;
        // Thirty-two registers hold two slabs, sixteen hold one.
        let panel_rows = S::RUNS * S::LANES;
        let mut panel = Buffer::new(weight.columns() / Q8_BLOCK, SLAB_VECTORS * panel_rows);
        let mut sums = Buffer::new(TOKEN_TILE, panel_rows);

        for part in spans(0..rows.len(), panel_rows) {
            for slab in 0..S::RUNS {
                unpack(simd, weight, rows.start + part.start + slab * S::LANES, slab, &mut panel);
            }
            for whole in spans(tokens.start / TOKEN_TILE * TOKEN_TILE..tokens.end, TOKEN_TILE) {
                let tile = whole.start.max(tokens.start)..whole.end;
                self.input.sum_tile(simd, tile.clone(), &panel, &mut sums);
                for (token, sums) in tile.zip(sums.chunks_exact(panel_rows)) {
                    out.row(token - tokens.start)[part.clone()].copy_from_slice(&sums[..part.len()]);
                }
            }
        }
    }
}

/// What the scales that [`gather`] gives are to be multiplied by. Doubled elements need half.
#[inline(always)]
pub fn gain(weight: &Tensor) -> f32 {
    weight.scale_of_row(0) * if weight.encoding() == Encoding::Q8_0 { 1.0 } else { 0.5 }
}

/// Lanes past the last row repeat it.
#[inline(always)]
pub fn rows_from(weight: &Tensor, first_row: usize) -> [&[u8]; MAX_LANES] {
    let data = weight.data();
    let row_bytes = weight.row_bytes();
    let last = weight.rows() - 1;
    std::array::from_fn(|lane| &data[(first_row + lane).min(last) * row_bytes..][..row_bytes])
}

/// Fills one slab of each row of `panel` from `S::LANES` weight rows.
#[inline(always)]
fn unpack<S: IntSimd>(simd: S, weight: &Tensor, first_row: usize, slab: usize, panel: &mut Buffer) {
    let encoding = weight.encoding();
    let slab_floats = SLAB_VECTORS * S::LANES;
    let gain = simd.splat(gain(weight));
    let rows = rows_from(weight, first_row);
    for (index, slabs) in panel.chunks_exact_mut(S::RUNS * slab_floats).enumerate() {
        let (elements, scales) = gather(simd, encoding, &rows, index);
        let to = slabs[slab * slab_floats..][..slab_floats].as_mut_ptr();
        let mut excess = simd.splat(0.0);
        // SAFETY: `to` has room for `SLAB_VECTORS` vectors.
        unsafe {
            for group in 0..2 {
                for (index, &vector) in elements[group].iter().enumerate() {
                    simd.store_ints(to.add((4 * group + index) * S::LANES).cast(), vector);
                }
                let scale = simd.mul(scales[group], gain);
                let offsets = [simd.splat_i32(i32::from_ne_bytes([BYTE_OFFSET; 4])); 4];
                simd.store(to.add((8 + group) * S::LANES), scale);
                excess =
                    simd.mul_add(simd.to_floats(simd.dot_bytes(offsets, elements[group])), scale, excess);
            }
            simd.store(to.add(10 * S::LANES), simd.mul(excess, simd.splat(-1.0)));
        }
    }
}

/// The `index`th 32 columns, a lane for each row: two groups of sixteen bytes, and their scales.
#[inline(always)]
pub fn gather<S: IntSimd>(
    simd: S,
    encoding: Encoding,
    rows: &[&[u8]; MAX_LANES],
    index: usize,
) -> ([[S::Ints; 4]; 2], [S::Floats; 2]) {
    let mut words = [[[0_u8; 4]; MAX_LANES]; 8];
    let mut scales = [[0.0_f32; MAX_LANES]; 2];
    let mut halves = [[0_u8; 2]; MAX_LANES];
    let lanes = rows.iter().enumerate().take(S::LANES);
    let mut take = |lane: usize, bytes: &[u8]| {
        simd.prefetch(bytes.as_ptr().wrapping_add(S::LANES * rows[0].len()));
        for (words, word) in words.iter_mut().zip(bytes.as_chunks().0) {
            words[lane] = *word;
        }
    };
    match encoding {
        Encoding::Nvfp4(layout) => {
            let (scales_at, elements_at) = layout.group_offsets(2 * index);
            for (lane, row) in lanes {
                take(lane, &row[elements_at..][..16]);
                for group in 0..2 {
                    scales[group][lane] = fp4::SCALES[usize::from(row[scales_at + group])];
                }
            }
        }
        Encoding::Mxfp4 => {
            for (lane, row) in lanes {
                let block = &row[index * MX_BLOCK_BYTES..][..MX_BLOCK_BYTES];
                take(lane, &block[1..]);
                scales[0][lane] = e8m0(block[0]);
            }
        }
        _ => {
            for (lane, row) in lanes {
                let block = &row[index * Q8_BLOCK_BYTES..][..Q8_BLOCK_BYTES];
                take(lane, &block[2..]);
                halves[lane] = [block[0], block[1]];
            }
        }
    }
    let mut vectors = [simd.splat_i32(0); 8];
    // SAFETY: each array holds at least one vector.
    unsafe {
        for (vector, words) in vectors.iter_mut().zip(&words) {
            *vector = simd.load_ints(words.as_ptr().cast());
        }
        let [a, b, c, d, e, f, g, h] = vectors;
        if encoding == Encoding::Q8_0 {
            return ([[a, b, c, d], [e, f, g, h]], [simd.load_f16(halves.as_ptr().cast()); 2]);
        }
        let a = simd.lookup_nibbles(a, &DOUBLED_ELEMENTS);
        let b = simd.lookup_nibbles(b, &DOUBLED_ELEMENTS);
        let c = simd.lookup_nibbles(c, &DOUBLED_ELEMENTS);
        let d = simd.lookup_nibbles(d, &DOUBLED_ELEMENTS);
        let first = simd.load(scales[0].as_ptr());
        if encoding == Encoding::Mxfp4 {
            return ([[a[0], b[0], c[0], d[0]], [a[1], b[1], c[1], d[1]]], [first; 2]);
        }
        ([[a[0], b[0], a[1], b[1]], [c[0], d[0], c[1], d[1]]], [first, simd.load(scales[1].as_ptr())])
    }
}

/// Adds 32 columns' products to each token's sums.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
fn accumulate<S: IntSimd>(simd: S, slabs: &[f32], blocks: &[Block], sums: &mut [f32]) {
    assert!(slabs.len() == S::RUNS * SLAB_VECTORS * S::LANES);
    let mut elements = [[[simd.splat_i32(0); 4]; 2]; MAX_SLABS];
    let mut factors = [[simd.splat(0.0); 3]; MAX_SLABS];
    // SAFETY: `slabs` is `S::RUNS` whole slabs, and each chunk of `sums` is `S::RUNS` vectors.
    unsafe {
        for slab in 0..S::RUNS {
            let from = slabs.as_ptr().add(slab * SLAB_VECTORS * S::LANES);
            for index in 0..8 {
                elements[slab][index / 4][index % 4] = simd.load_ints(from.add(index * S::LANES).cast());
            }
            for index in 0..3 {
                factors[slab][index] = simd.load(from.add((8 + index) * S::LANES));
            }
        }
        for (block, sums) in blocks.iter().zip(sums.chunks_exact_mut(S::RUNS * S::LANES)) {
            let mut partial = [factors[0][2], factors[1][2]];
            for group in 0..2 {
                let mut codes = [simd.splat_i32(0); 4];
                for index in 0..4 {
                    codes[index] = simd.splat_i32(block.codes[4 * group + index]);
                }
                for slab in 0..S::RUNS {
                    let products = simd.to_floats(simd.dot_bytes(codes, elements[slab][group]));
                    partial[slab] = simd.mul_add(products, factors[slab][group], partial[slab]);
                }
            }
            for slab in 0..S::RUNS {
                let sum = sums.as_mut_ptr().add(slab * S::LANES);
                simd.store(sum, simd.mul_add(partial[slab], simd.splat(block.scale), simd.load(sum)));
            }
        }
    }
}
