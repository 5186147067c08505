//! Rotates the runs of a strip and rounds them to bytes. Each lane is a line, so no step crosses lanes.

use std::ops::Range;

use super::RUN;
use super::lines::Lines;
use crate::cpu::simd::{BYTE_OFFSET, IntKernel, IntSimd, MAX_LANES, Simd};

/// A rounded run is this many vectors of four codes to a lane, and then one vector of scales.
pub const WORDS: usize = RUN / 4;
pub const SCALES_AT: usize = WORDS;
/// On the right side, a last vector has the sums to start from, which cancel the left side's offset.
pub const STARTS_AT: usize = WORDS + 1;
pub const RUN_VECTORS: usize = WORDS + 2;

/// Without 32-bit sums, two products of a code and a code with its offset must fit an `i16`.
const NARROW_LARGEST_CODE: u8 = 90;
/// Each such sum takes half of a run, and may wrap on the way. Its result fits if both halves' codes have a
/// norm of at most √32767, of which rounding may add √8. At this norm, one huge outlier gets codes of
/// exactly ±31, so it keeps its size.
const NARROW_LARGEST_NORM: f32 = 31.0 * 4.0 * std::f32::consts::SQRT_2;
/// Runs with a smaller step become zeros, because their squares would underflow.
const SMALLEST_STEP: f32 = 1e-18;
/// The rotation lengthens a run by so much.
const ROTATION_GAIN: f32 = 8.0;

/// Without random signs, the rotation would gather a run's mean into one outlier.
pub type Signs = [f32; RUN];

pub fn signs_of(seed: u64) -> Signs {
    let mut random = fastrand::Rng::with_seed(seed);
    std::array::from_fn(|_| if random.bool() { 1.0 } else { -1.0 })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// Its codes get an offset, because x86 multiplies unsigned bytes with signed ones.
    Left,
    Right,
}

pub struct RoundStrip<'a, L> {
    pub lines: &'a L,
    pub first_line: usize,
    pub runs: Range<usize>,
    pub side: Side,
    pub signs: &'a Signs,
    pub out: &'a mut [f32],
}

impl<L: Lines> IntKernel for RoundStrip<'_, L> {
    #[inline(always)]
    fn run<S: IntSimd>(self, simd: S) {
        let Self { lines, first_line, runs, side, signs, out } = self;
        let mut values = [simd.splat(0.0); RUN];
        for (run, out) in runs.zip(out.chunks_exact_mut(RUN_VECTORS * S::LANES)) {
            lines.load(simd, first_line, run, &mut values);
            let steps = rotate(simd, signs, &mut values).steps(simd);
            let mut gains = [0.0; MAX_LANES];
            for lane in 0..S::LANES {
                gains[lane] = if steps[lane] > SMALLEST_STEP { 1.0 / steps[lane] } else { 0.0 };
                out[SCALES_AT * S::LANES + lane] = steps[lane] * (lines.scale() / ROTATION_GAIN);
            }
            store_codes(simd, &values, &gains, side, out);
        }
    }
}

/// How large a rotated run is. The rotation has taken any NaN to all its values, and so to these.
struct Extent<S: Simd> {
    largest: S::Floats,
    /// Of the first two values of every four, and of the others.
    squares: [S::Floats; 2],
}

impl<S: IntSimd> Extent<S> {
    /// What a code of one stands for, in each line.
    #[inline(always)]
    fn steps(self, simd: S) -> [f32; MAX_LANES] {
        let mut steps = simd.to_array(self.largest);
        let squares = simd.to_array(simd.max(self.squares[0], self.squares[1]));
        for lane in 0..S::LANES {
            steps[lane] *= 1.0 / if S::HAS_WIDE_BYTE_SUMS { 127.0 } else { f32::from(NARROW_LARGEST_CODE) };
            let least = squares[lane].sqrt() * (1.0 / NARROW_LARGEST_NORM);
            if !S::HAS_WIDE_BYTE_SUMS && least > steps[lane] {
                steps[lane] = least;
            }
        }
        steps
    }
}

/// A Hadamard transform of 64, as one of eight along each side of a square.
#[inline(always)]
fn rotate<S: IntSimd>(simd: S, signs: &Signs, values: &mut [S::Floats; RUN]) -> Extent<S> {
    let zero = simd.splat(0.0);
    let mut eight = [zero; 8];
    for row in 0..8 {
        for column in 0..8 {
            eight[column] = simd.mul(values[8 * row + column], simd.splat(signs[8 * row + column]));
        }
        transform_eight(simd, &mut eight);
        for column in 0..8 {
            values[8 * row + column] = eight[column];
        }
    }
    let mut extent = Extent { largest: zero, squares: [zero; 2] };
    for column in 0..8 {
        for row in 0..8 {
            eight[row] = values[8 * row + column];
        }
        transform_eight(simd, &mut eight);
        // Each column starts afresh, so that it need not wait for the one before.
        let mut largest = zero;
        let mut squares = zero;
        for row in 0..8 {
            values[8 * row + column] = eight[row];
            largest = simd.max(largest, simd.abs(eight[row]));
            squares = simd.mul_add(eight[row], eight[row], squares);
        }
        extent.largest = simd.max(extent.largest, largest);
        extent.squares[column / 2 % 2] = simd.add(extent.squares[column / 2 % 2], squares);
    }
    extent
}

#[inline(always)]
fn transform_eight<S: IntSimd>(simd: S, values: &mut [S::Floats; 8]) {
    for _ in 0..3 {
        let before = *values;
        for pair in 0..4 {
            values[pair] = simd.add(before[2 * pair], before[2 * pair + 1]);
            values[pair + 4] = simd.sub(before[2 * pair], before[2 * pair + 1]);
        }
    }
}

#[inline(always)]
fn store_codes<S: IntSimd>(
    simd: S,
    values: &[S::Floats; RUN],
    gains: &[f32; MAX_LANES],
    side: Side,
    out: &mut [f32],
) {
    assert!(out.len() == RUN_VECTORS * S::LANES);
    let offset = if S::HAS_WIDE_BYTE_SUMS { BYTE_OFFSET } else { NARROW_LARGEST_CODE };
    let offsets = simd.splat_i32(i32::from_ne_bytes([offset; 4]));
    let mut excess = simd.splat_i32(0);
    // SAFETY: `gains` has a whole vector, and `out` room for a run's.
    unsafe {
        let gains = simd.load(gains.as_ptr());
        for word in 0..WORDS {
            let mut four = [gains; 4];
            for byte in 0..4 {
                four[byte] = simd.mul(values[4 * word + byte], gains);
            }
            let mut codes = simd.round_to_bytes(four);
            match side {
                Side::Left => codes = simd.add_bytes(codes, offsets),
                Side::Right => excess = simd.add_byte_products(excess, offsets, codes),
            }
            simd.store_ints(out.as_mut_ptr().add(word * S::LANES).cast(), codes);
        }
        simd.store_ints(out.as_mut_ptr().add(STARTS_AT * S::LANES).cast(), simd.negate_byte_sums(excess));
    }
}
