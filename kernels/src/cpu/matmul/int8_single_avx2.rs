//! NVFP4 on AVX2, where arithmetic and not memory limits a few tokens.
//!
//! Two blocks are dealt out so that each lane holds a whole group. A token then takes twelve instructions
//! for them, where the general kernel takes sixteen.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable};
use denforge_formats::Layout;

use super::int8_steps::{Dot, ELEMENT_OFFSET, OFFSET_ELEMENTS, arrange};
use super::stored::PREFETCH_BYTES;
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::simd::{IntSimd, Isa};

/// The lane that the deal gives each of the eight groups.
const LANE_OF_GROUP: [usize; 8] = [0, 1, 4, 5, 2, 3, 6, 7];

/// 128 activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Step {
    /// Each quarter of a group, in the group's lane.
    quarters: [[[i8; 4]; 8]; 4],
    /// What [`ELEMENT_OFFSET`] adds to each lane's sum.
    excess: [i32; 8],
    scales: [f32; 8],
}

pub fn steps(isa: Isa, x: &Buffer) -> Buffer {
    arrange(
        isa,
        x,
        4,
        #[inline(always)]
        |step: &mut Step, block, codes, scale| {
            for (group, codes) in codes.as_chunks::<16>().0.iter().enumerate() {
                let lane = LANE_OF_GROUP[2 * block + group];
                for (quarter, codes) in step.quarters.iter_mut().zip(codes.as_chunks().0) {
                    quarter[lane] = *codes;
                }
                step.excess[lane] =
                    i32::from(ELEMENT_OFFSET) * codes.iter().map(|&code| i32::from(code)).sum::<i32>();
                // Undoes the doubled elements, and the scales' reading as F16.
                step.scales[lane] = scale * 128.0;
            }
        },
    )
}

/// The layout comes from a closure so that each gets its own code, with constant offsets.
pub struct Dealt<L>(pub L);

impl<L: Fn() -> Layout> Dealt<L> {
    /// Adds the products of two blocks of a tile with each token's `index`th step.
    ///
    /// # Safety
    /// The processor has AVX2, FMA and F16C, the tile has those blocks, and the tokens have that step.
    #[inline(always)]
    unsafe fn add<const T: usize>(
        &self,
        tile: *const u8,
        blocks: [usize; 2],
        steps: [*const Step; T],
        index: usize,
        sums: &mut [__m256; T],
    ) {
        let (first_scales, first_elements) = self.0().block_offsets(blocks[0]);
        let (second_scales, second_elements) = self.0().block_offsets(blocks[1]);
        // SAFETY: the caller vouches for the instructions and for all that is read.
        unsafe {
            let a = _mm256_loadu_ps(tile.add(first_elements).cast());
            let b = _mm256_loadu_ps(tile.add(second_elements).cast());
            let fronts = _mm256_castps_si256(_mm256_shuffle_ps::<0x88>(a, b));
            let backs = _mm256_castps_si256(_mm256_shuffle_ps::<0xDD>(a, b));
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(OFFSET_ELEMENTS.as_ptr().cast()));
            let mut quarters = [fronts, backs, _mm256_srli_epi16::<4>(fronts), _mm256_srli_epi16::<4>(backs)];
            for quarter in &mut quarters {
                *quarter = _mm256_shuffle_epi8(table, _mm256_and_si256(*quarter, _mm256_set1_epi8(0xF)));
            }
            // Seven bits up, an E4M3 byte is an F16 of 1/256 its value.
            let scales = _mm_cvtsi32_si128(tile.add(first_scales).cast::<i32>().read_unaligned());
            let scales =
                _mm_insert_epi32::<1>(scales, tile.add(second_scales).cast::<i32>().read_unaligned());
            let order = _mm_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 2, -1, 3, -1, 6, -1, 7, -1);
            let scales = _mm256_cvtph_ps(_mm_slli_epi16::<7>(_mm_shuffle_epi8(scales, order)));

            for token in 0..T {
                let step = &*steps[token].add(index);
                let mut pairs = _mm256_setzero_si256();
                // Eight products of at most 24 and 127 fit sixteen bits.
                for (weights, codes) in quarters.iter().zip(&step.quarters) {
                    let codes = _mm256_loadu_si256(codes.as_ptr().cast());
                    pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(*weights, codes));
                }
                let excess = _mm256_loadu_si256(step.excess.as_ptr().cast());
                let products = _mm256_sub_epi32(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)), excess);
                let scales = _mm256_mul_ps(scales, _mm256_loadu_ps(step.scales.as_ptr()));
                sums[token] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), scales, sums[token]);
            }
        }
    }
}

impl<L: Fn() -> Layout> Dot for Dealt<L> {
    type Step = Step;
    const COLUMNS: usize = 128;

    #[inline(always)]
    fn suits<S: IntSimd>() -> bool {
        S::LANES == 8
    }

    #[inline(always)]
    unsafe fn dot<S: IntSimd, const T: usize>(
        &self,
        simd: S,
        mut row: *const u8,
        columns: usize,
        steps: [*const Step; T],
    ) -> [S::Floats; T] {
        let tiles = columns / 256;
        let left = columns / 64 % 4;
        let tile_bytes = self.0().block_offsets(4).0 - self.0().block_offsets(0).0;
        // SAFETY: `simd` is AVX2's, as `suits` requires, so its vectors have eight lanes. `row` advances by
        // four blocks at a time, and no block past the row's last is named.
        unsafe {
            let mut sums = [_mm256_setzero_ps(); T];
            for tile in 0..tiles {
                for line in 0..3 {
                    simd.prefetch(row.wrapping_add(PREFETCH_BYTES + 64 * line));
                }
                self.add(row, [0, 1], steps, 2 * tile, &mut sums);
                self.add(row, [2, 3], steps, 2 * tile + 1, &mut sums);
                row = row.add(tile_bytes);
            }
            for pair in 0..left.div_ceil(2) {
                simd.prefetch(row.wrapping_add(PREFETCH_BYTES + 64 * pair));
                // An odd last block is read twice; the second copy meets the padding's zeros.
                self.add(row, [2 * pair, (2 * pair + 1).min(left - 1)], steps, 2 * tiles + pair, &mut sums);
            }
            let mut results = [simd.splat(0.0); T];
            for (result, sum) in results.iter_mut().zip(&sums) {
                *result = simd.load(std::ptr::from_ref(sum).cast());
            }
            results
        }
    }
}
