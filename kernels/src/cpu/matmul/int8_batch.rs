//! Prefill: NVFP4 weights times the int8 activations of many tokens.
//!
//! Each lane is a weight row. Thirty-two columns of a few rows sit in registers while a tile of
//! tokens streams past, with its sums in the level 1 cache.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use denforge_formats::{Layout, Q8_BLOCK, Tensor, fp4};

use super::rounding::round_block;
use super::{DOUBLED_ELEMENTS, Share};
use crate::cpu::simd::{IntKernel, IntSimd, MAX_LANES};
use crate::cpu::tile::spans;
use crate::cpu::{Buffer, Isa};

pub const TOKEN_TILE: usize = 64;
/// Vectors for 32 columns: eight of elements, two of scales, and one that cancels the codes' offset.
const SLAB_VECTORS: usize = 11;
const MAX_SLABS: usize = 2;

/// Thirty-two activations, offset by 128 because the byte multiplier wants one side unsigned.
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
                            *code ^= i8::MIN;
                        }
                        blocks[index * TOKEN_TILE + token % TOKEN_TILE] =
                            Block { codes: bytemuck::cast(codes), scale };
                    }
                }
            },
        );
        Self(tiles)
    }

    pub fn multiply(&self, isa: Isa, layout: Layout, share: Share) {
        isa.run_int(Panels { tiles: &self.0, layout, share });
    }
}

struct Panels<'a> {
    tiles: &'a Buffer,
    layout: Layout,
    share: Share<'a>,
}

impl IntKernel for Panels<'_> {
    #[inline(always)]
    fn run<S: IntSimd>(self, simd: S) {
        let Share { weight, rows, tokens, mut out } = self.share;
        // Thirty-two registers hold two slabs, sixteen hold one.
        let panel_rows = S::RUNS * S::LANES;
        let mut panel = Buffer::new(weight.columns() / Q8_BLOCK, SLAB_VECTORS * panel_rows);
        let mut sums = Buffer::new(TOKEN_TILE, panel_rows);
        assert!(tokens.start.is_multiple_of(TOKEN_TILE));
        for part in spans(0..rows.len(), panel_rows) {
            for slab in 0..S::RUNS {
                unpack(
                    simd,
                    weight,
                    self.layout,
                    rows.start + part.start + slab * S::LANES,
                    slab,
                    &mut panel,
                );
            }
            for tile in spans(tokens.clone(), TOKEN_TILE) {
                sums.fill(0.0);
                let blocks = cast_slice::<f32, Block>(self.tiles.row(tile.start / TOKEN_TILE))
                    .chunks_exact(TOKEN_TILE);
                for (slabs, blocks) in panel.chunks_exact(panel.columns()).zip(blocks) {
                    accumulate(simd, slabs, &blocks[..tile.len()], &mut sums);
                }
                for (token, sums) in tile.zip(sums.chunks_exact(panel_rows)) {
                    out.row(token - tokens.start)[part.clone()].copy_from_slice(&sums[..part.len()]);
                }
            }
        }
    }
}

/// Fills one slab of each row of `panel` from `S::LANES` weight rows. Lanes past the last row repeat it.
#[inline(always)]
fn unpack<S: IntSimd>(
    simd: S,
    weight: &Tensor,
    layout: Layout,
    first_row: usize,
    slab: usize,
    panel: &mut Buffer,
) {
    let (gain, slab_floats, row_bytes) =
        (weight.scale_of_row(0) / 2.0, SLAB_VECTORS * S::LANES, weight.row_bytes());
    let rows: [&[u8]; MAX_LANES] =
        std::array::from_fn(|lane| weight.row((first_row + lane).min(weight.rows() - 1)));
    for (block, halves) in panel.chunks_exact_mut(2 * S::RUNS * slab_floats).enumerate() {
        let (scales_at, elements_at) = layout.block_offsets(block);
        let (mut words, mut scales) = ([[[0_u8; 4]; MAX_LANES]; 8], [[0.0_f32; MAX_LANES]; 4]);
        for (lane, row) in rows.iter().enumerate().take(S::LANES) {
            simd.prefetch(row.as_ptr().wrapping_add(S::LANES * row_bytes + elements_at));
            for (words, bytes) in words.iter_mut().zip(row[elements_at..][..32].as_chunks().0) {
                words[lane] = *bytes;
            }
            for (scales, &code) in scales.iter_mut().zip(&row[scales_at..][..4]) {
                scales[lane] = fp4::SCALES[usize::from(code)];
            }
        }
        for half in 0..2 {
            let to = halves[(half * S::RUNS + slab) * slab_floats..][..slab_floats].as_mut_ptr();
            let mut excess = simd.splat(0.0);
            // SAFETY: each array holds at least one vector, and `to` has room for `SLAB_VECTORS` of them.
            unsafe {
                for within in 0..2 {
                    let group = 2 * half + within;
                    let first = simd
                        .lookup_nibbles(simd.load_ints(words[2 * group].as_ptr().cast()), &DOUBLED_ELEMENTS);
                    let second = simd.lookup_nibbles(
                        simd.load_ints(words[2 * group + 1].as_ptr().cast()),
                        &DOUBLED_ELEMENTS,
                    );
                    let elements = [first[0], second[0], first[1], second[1]];
                    for (index, &vector) in elements.iter().enumerate() {
                        simd.store_ints(to.add((4 * within + index) * S::LANES).cast(), vector);
                    }
                    let scale = simd.mul(simd.load(scales[group].as_ptr()), simd.splat(gain));
                    simd.store(to.add((8 + within) * S::LANES), scale);
                    let offsets = [simd.splat_i32(i32::from_ne_bytes([128; 4])); 4];
                    excess = simd.mul_add(simd.to_floats(simd.dot_bytes(offsets, elements)), scale, excess);
                }
                simd.store(to.add(10 * S::LANES), simd.mul(excess, simd.splat(-1.0)));
            }
        }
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
