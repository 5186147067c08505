//! Packs and unpacks a cache's [records](crate::record). The CUDA kernels pack to the same bits.

use denforge_formats::fp4::{ELEMENTS, GROUP, MAX_SCALE_CODE, SCALES};
use half::{bf16, f16};

use super::matmul::fp4_rounding::{nearest_element, nearest_scale_code};
use super::simd::Simd;
use super::{Buffer, Isa};
use crate::record::{Codec, Entry, INT8_GROUP, PackedKvLayout};

/// A group tries these steps around the scale that maps its largest value to 6. The last maps it below 4.
const SCALE_TRIALS: std::ops::RangeInclusive<i32> = -1..=6;
/// An entry's own scale brings its largest value here, which leaves E4M3 room for every trial.
const NVFP4_TOP: f32 = 6.0 * 192.0;
const BF16_NAN: u32 = 0x7FC0;

/// Applies the record's Hadamard transform to every head of every row.
pub fn spread(isa: Isa, x: &mut Buffer, record: &PackedKvLayout) {
    let gain = record.spread_gain();
    x.for_each_row(
        isa,
        #[inline(always)]
        |_, row| {
            for distance in (0..record.spread.ilog2()).map(|power| 1 << power) {
                match distance {
                    // Constant sizes let these short runs share a vector.
                    1 => butterflies(row, 1),
                    2 => butterflies(row, 2),
                    4 => butterflies(row, 4),
                    _ => butterflies(row, distance),
                }
            }
            row.iter_mut().for_each(|value| *value *= gain);
        },
    );
}

#[inline(always)]
fn butterflies(row: &mut [f32], distance: usize) {
    for run in row.chunks_exact_mut(2 * distance) {
        let (low, high) = run.split_at_mut(distance);
        for (low, high) in low.iter_mut().zip(high) {
            let sum = *low + *high;
            *high = *low - *high;
            *low = sum;
        }
    }
}

/// The bits of the least BF16 that is not below `largest / top`, and its inverse. NaN stays NaN.
#[inline(always)]
fn scale_for(values: &[f32], top: f32) -> ([u8; 2], f32) {
    // As integers, magnitudes keep their order and NaN comes out on top.
    let largest = f32::from_bits(values.iter().fold(0, |bits, value| value.abs().to_bits().max(bits)));
    let bits = (((largest / top).abs().to_bits() + 0xFFFF) >> 16).min(BF16_NAN);
    let scale = f32::from_bits(bits << 16);
    ((bits as u16).to_le_bytes(), if scale > 1e-30 { 1.0 / scale } else { 0.0 })
}

/// The scale with the least squared error, and each value's code under it.
#[inline(always)]
fn round_group(values: [f32; GROUP]) -> (u8, [u8; GROUP]) {
    let nearest =
        nearest_scale_code(values.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 6.0);
    let inverse = |code: usize| if code == 0 { 0.0 } else { 1.0 / SCALES[code] };
    let mut best = 0;
    let mut least_error = f32::INFINITY;
    for offset in SCALE_TRIALS {
        let code = (nearest + offset).clamp(0, MAX_SCALE_CODE.into()) as usize;
        let step = SCALES[code];
        let inverse = inverse(code);
        let mut errors = [0.0; GROUP];
        for (error, value) in errors.iter_mut().zip(values) {
            let gap = value - nearest_element(value * inverse) * step;
            *error = gap * gap;
        }
        // In the order of a warp's shuffles.
        for half in [8, 4, 2, 1] {
            (0..half).for_each(|at| errors[at] += errors[at + half]);
        }
        if errors[0] < least_error {
            best = code;
            least_error = errors[0];
        }
    }
    let inverse = inverse(best);
    let mut codes = [0; GROUP];
    for (code, value) in codes.iter_mut().zip(values) {
        let element = nearest_element(value * inverse);
        let size: u32 = ELEMENTS[1..8].iter().map(|&level| u32::from(element.abs() >= level)).sum();
        *code = (size | element.to_bits() >> 31 << 3) as u8;
    }
    (best as u8, codes)
}

/// The `N` values from `first` on, times `gain`, with zeros past the end.
#[inline(always)]
fn scaled<const N: usize>(values: &[f32], first: usize, gain: f32) -> [f32; N] {
    let mut out = [0.0; N];
    for (out, value) in out.iter_mut().zip(&values[first.min(values.len())..]) {
        *out = value * gain;
    }
    out
}

/// Stores a head's values.
#[inline(always)]
pub fn pack(record: &mut [u8], Entry { codec, codes, scales }: Entry, values: &[f32]) {
    match codec {
        Codec::F16 => {
            for (to, value) in record[codes..].as_chunks_mut().0.iter_mut().zip(values) {
                *to = f16::from_f32(value.clamp(f16::MIN.into(), f16::MAX.into())).to_le_bytes();
            }
        }
        Codec::Int8 => {
            for (group, values) in values.chunks(INT8_GROUP).enumerate() {
                let (scale, inverse) = scale_for(values, 127.0);
                record[scales + 2 * group..][..2].copy_from_slice(&scale);
                for (to, value) in record[codes + group * INT8_GROUP..].iter_mut().zip(values) {
                    *to = (value * inverse).round_ties_even() as i8 as u8;
                }
            }
        }
        Codec::Nvfp4 => {
            let (scale, inverse) = scale_for(values, NVFP4_TOP);
            record[scales..][..2].copy_from_slice(&scale);
            for group in 0..values.len().div_ceil(GROUP) {
                let (scale, elements) = round_group(scaled(values, group * GROUP, inverse));
                record[scales + 2 + group] = scale;
                for (at, to) in record[codes + group * GROUP / 2..][..GROUP / 2].iter_mut().enumerate() {
                    *to = elements[at] | elements[at + GROUP / 2] << 4;
                }
            }
        }
    }
}

/// Fills `out`, which has the record's width.
#[inline(always)]
pub fn unpack<S: Simd>(simd: S, record: &[u8], Entry { codec, codes, scales }: Entry, out: &mut [f32]) {
    let scale_at = |at: usize| bf16::from_le_bytes([record[at], record[at + 1]]).to_f32();
    match codec {
        Codec::F16 => {
            for (out, from) in out.chunks_exact_mut(S::LANES).zip(record[codes..].chunks_exact(2 * S::LANES))
            {
                // SAFETY: both chunks hold one vector.
                unsafe { simd.store(out.as_mut_ptr(), simd.load_f16(from.as_ptr())) };
            }
        }
        Codec::Int8 => {
            let groups = out.as_chunks_mut::<INT8_GROUP>().0.iter_mut();
            for (group, (out, from)) in groups.zip(record[codes..].as_chunks::<INT8_GROUP>().0).enumerate() {
                let scale = simd.splat(scale_at(scales + 2 * group));
                for at in (0..INT8_GROUP).step_by(S::LANES) {
                    // SAFETY: a group is a whole number of vectors.
                    unsafe {
                        simd.store(out[at..].as_mut_ptr(), simd.mul(simd.load_i8(from[at..].as_ptr()), scale))
                    };
                }
            }
        }
        Codec::Nvfp4 => {
            let whole = scale_at(scales);
            let groups = out.as_chunks_mut::<GROUP>().0.iter_mut();
            let stored = record[codes..].as_chunks::<{ GROUP / 2 }>().0.iter().zip(&record[scales + 2..]);
            for (out, (from, &scale)) in groups.zip(stored) {
                let scale = simd.splat(SCALES[usize::from(scale)] * whole);
                for at in (0..GROUP).step_by(S::LANES) {
                    // SAFETY: as above.
                    unsafe {
                        simd.store(out[at..].as_mut_ptr(), simd.mul(simd.load_fp4(from.as_ptr(), at), scale))
                    };
                }
            }
        }
    }
}
