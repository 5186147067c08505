//! NEON. A vector is two registers, so that it has AVX2's eight lanes, and its runs of 32 bytes.

mod instructions;

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::must_cast;
use denforge_formats::fp4;

use super::{ByteSimd, IntSimd, MAX_LANES, Simd, intrinsics};
pub use instructions::{Dotprod, I8mm, widen_high, widen_low};

#[derive(Clone, Copy, Debug)]
pub struct Neon<const DOTPROD: bool>(());

impl Neon<false> {
    pub const PLAIN: Self = Self(());
}

type Floats = [float32x4_t; 2];
type Ints = [int8x16_t; 2];

/// Applies an intrinsic to the first registers of its arguments and to the second, whatever their lanes.
macro_rules! both {
    ($intrinsic:path, $($vector:expr),+) => {
        [must_cast($intrinsic($(must_cast($vector[0])),+)), must_cast($intrinsic($(must_cast($vector[1])),+))]
    };
}

/// The first two bytes of the F32 of each E2M1 value, whose others are zero.
const ELEMENT_BYTES: [[u8; 16]; 2] = {
    let mut bytes = [[0; 16]; 2];
    let mut code = 0;
    while code < 16 {
        [bytes[0][code], bytes[1][code], _, _] = fp4::ELEMENTS[code].to_be_bytes();
        code += 1;
    }
    bytes
};

impl<const DOTPROD: bool> Simd for Neon<DOTPROD> {
    const LANES: usize = 8;
    const PANEL_VECTORS: usize = 2;
    type Floats = Floats;

    intrinsics! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 2] }
        fn add(a: Floats, b: Floats) -> Floats { both!(vaddq_f32, a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(vmulq_f32, a, b) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(vfmaq_f32, c, a, b) }
        fn sum(a: Floats) -> f32 { vaddvq_f32(vaddq_f32(a[0], a[1])) }
        fn relu(a: Floats) -> Floats { both!(vmaxq_f32, a, [vdupq_n_f32(0.0); 2]) }
        fn splat_f16(bits: u16) -> Floats { [widen_low(vdupq_n_u16(bits)); 2] }
        fn prefetch(address: *const u8) { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
        fn prefetch_far(address: *const u8) { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
        unsafe fn load(from: *const f32) -> Floats { from.cast::<Floats>().read_unaligned() }
        unsafe fn store(to: *mut f32, a: Floats) { to.cast::<Floats>().write_unaligned(a) }
        unsafe fn load_fp4(group: *const u8, first: usize) -> Floats { Neon::PLAIN.load_nibbles(group, first != 0) }

        fn transpose(rows: &mut [Floats; MAX_LANES]) {
            let mut columns = [rows[0]; 8];
            for [down, across] in [[0, 0], [0, 1], [1, 0], [1, 1]] {
                let [a, b, c, d] = [0, 1, 2, 3].map(|row| rows[4 * down + row][across]);
                let fronts = [vzip1q_f32(a, c), vzip1q_f32(b, d)];
                let backs = [vzip2q_f32(a, c), vzip2q_f32(b, d)];
                for (pair, [even, odd]) in [fronts, backs].into_iter().enumerate() {
                    columns[4 * across + 2 * pair][down] = vzip1q_f32(even, odd);
                    columns[4 * across + 2 * pair + 1][down] = vzip2q_f32(even, odd);
                }
            }
            rows[..8].copy_from_slice(&columns);
        }

        unsafe fn load_f16(from: *const u8) -> Floats {
            let halves = must_cast(vld1q_u8(from));
            [widen_low(halves), widen_high(halves)]
        }

        unsafe fn load_bf16(from: *const u8) -> Floats {
            let halves = must_cast(vld1q_u8(from));
            must_cast([vzip1q_u16(vdupq_n_u16(0), halves), vzip2q_u16(vdupq_n_u16(0), halves)])
        }

        unsafe fn load_i8(from: *const u8) -> Floats {
            let shorts = vmovl_s8(vld1_s8(from.cast()));
            both!(vcvtq_f32_s32, [vmovl_s16(vget_low_s16(shorts)), vmovl_high_s16(shorts)])
        }

        unsafe fn load_nibbles(from: *const u8, high: bool) -> Floats {
            let bytes = vld1_u8(from);
            let codes = if high { vshr_n_u8::<4>(bytes) } else { vand_u8(bytes, vdup_n_u8(0xF)) };
            let codes = vcombine_u8(codes, codes);
            let firsts = vqtbl1q_u8(must_cast(ELEMENT_BYTES[0]), codes);
            let seconds = vqtbl1q_u8(must_cast(ELEMENT_BYTES[1]), codes);
            let halves = must_cast(vzip1q_u8(seconds, firsts));
            must_cast([vzip1q_u16(vdupq_n_u16(0), halves), vzip2q_u16(vdupq_n_u16(0), halves)])
        }
    }
}

impl IntSimd for Dotprod {
    const HAS_WIDE_BYTE_SUMS: bool = true;
    type Ints = Ints;

    intrinsics! {
        fn sub(a: Floats, b: Floats) -> Floats { both!(vsubq_f32, a, b) }
        fn abs(a: Floats) -> Floats { both!(vabsq_f32, a) }
        fn max(a: Floats, b: Floats) -> Floats { both!(vmaxq_f32, a, b) }
        fn add_bytes(a: Ints, b: Ints) -> Ints { both!(vaddq_s8, a, b) }
        fn negate_byte_sums(sums: Ints) -> Ints { both!(vnegq_s32, sums) }
        fn byte_sums_to_floats(sums: Ints) -> Floats { both!(vcvtq_f32_s32, sums) }
        fn splat_i32(value: i32) -> Ints { [must_cast(vdupq_n_s32(value)); 2] }
        fn add_i32(a: Ints, b: Ints) -> Ints { both!(vaddq_s32, a, b) }
        fn sub_i32(a: Ints, b: Ints) -> Ints { both!(vsubq_s32, a, b) }
        fn to_floats(a: Ints) -> Floats { both!(vcvtq_f32_s32, a) }
        fn spread_f16(scales: [u16; 2]) -> Floats { [widen_low(vdupq_n_u16(scales[0])); 2] }
        unsafe fn load_ints(from: *const u8) -> Ints { from.cast::<Ints>().read_unaligned() }
        unsafe fn store_ints(to: *mut u8, a: Ints) { to.cast::<Ints>().write_unaligned(a) }
        unsafe fn load_runs(from: [*const u8; 2]) -> Ints { from[0].cast::<Ints>().read_unaligned() }

        // Each shift keeps the bits below those that it inserts.
        fn round_to_bytes(values: [Floats; 4]) -> Ints {
            let [a, b, c, d] = values.map(|floats| [vcvtnq_s32_f32(floats[0]), vcvtnq_s32_f32(floats[1])]);
            let front: Ints = both!(vsliq_n_s32::<8>, a, b);
            let back: Ints = both!(vsliq_n_s32::<8>, c, d);
            both!(vsliq_n_s32::<16>, front, back)
        }

        fn add_pairs(sums: Ints, a: Ints, b: Ints) -> Ints {
            let pairs = |a, b| vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
            let pairs: Ints = both!(pairs, a, b);
            both!(vaddq_s32, sums, pairs)
        }

        unsafe fn load_mx_blocks(from: *const u8) -> (Ints, Floats) {
            let scale = |at: usize| must_cast(vshlq_n_u32::<23>(vdupq_n_u32((*from.add(at)).into())));
            ([vld1q_s8(from.add(1).cast()), vld1q_s8(from.add(18).cast())], [scale(0), scale(17)])
        }

        fn lookup_nibbles(bytes: Ints, table: &[i8; 16]) -> [Ints; 2] {
            let low: Ints = both!(vandq_u8, bytes, [vdupq_n_u8(0xF); 2]);
            let high: Ints = both!(vshrq_n_u8::<4>, bytes);
            [both!(vqtbl1q_s8, [*table; 2], low), both!(vqtbl1q_s8, [*table; 2], high)]
        }

        // Seven bits up, an E4M3 byte is an F16 of 1/256 its value, subnormals included.
        fn spread_e4m3(scales: [u32; 2]) -> Floats {
            let bytes = must_cast(vdup_n_u32(scales[0]));
            let halves = vshll_n_u8::<7>(vzip1_u8(bytes, bytes));
            [widen_low(halves), widen_high(halves)]
        }
    }

    #[inline(always)]
    fn move_signs(self, a: Ints, b: Ints) -> [Ints; 2] {
        [a, b]
    }

    #[inline(always)]
    fn dot_bytes<const N: usize>(self, first: [Ints; N], second: [Ints; N]) -> Ints {
        let mut sums = self.splat_i32(0);
        for index in 0..N {
            sums = self.add_byte_products(sums, first[index], second[index]);
        }
        sums
    }

    #[inline(always)]
    fn add_byte_products(self, sums: Ints, first: Ints, second: Ints) -> Ints {
        let sums: [int32x4_t; 2] = must_cast(sums);
        must_cast([self.sdot(sums[0], first[0], second[0]), self.sdot(sums[1], first[1], second[1])])
    }
}

impl ByteSimd for Dotprod {
    intrinsics! {
        fn and(a: Ints, b: Ints) -> Ints { both!(vandq_s8, a, b) }
        fn or(a: Ints, b: Ints) -> Ints { both!(vorrq_s8, a, b) }
        fn equal_bytes(a: Ints, b: Ints) -> Ints { both!(vceqq_s8, a, b) }
        fn with_signs(a: Ints, signs: Ints) -> Ints { both!(vmulq_s8, a, signs) }
        fn pick_bytes(table: Ints, indices: Ints) -> Ints { both!(vqtbl1q_s8, table, indices) }
        fn shift_left(a: Ints, counts: [u32; 8]) -> Ints { both!(vshlq_u32, a, must_cast::<_, Ints>(counts)) }
        fn spread_halves(halves: u64) -> Floats { [widen_low(must_cast(vdupq_n_u64(halves))); 2] }
        unsafe fn load_twice(from: *const u8) -> Ints { [vld1q_s8(from.cast()); 2] }

        fn shift_right(a: Ints, counts: [u32; 8]) -> Ints {
            let counts: Ints = both!(vnegq_s32, must_cast::<_, Ints>(counts));
            both!(vshlq_u32, a, counts)
        }

        fn sum_halves(first: [Ints; 4], second: [Ints; 4], _is_small: bool) -> Ints {
            let mut sums = first;
            for run in 0..4 {
                sums[run] = Neon::<true>(()).dot_bytes([first[run]], [second[run]]);
            }
            let fronts: Ints = both!(vpaddq_s32, sums[0], sums[1]);
            let backs: Ints = both!(vpaddq_s32, sums[2], sums[3]);
            both!(vpaddq_s32, fronts, backs)
        }
    }

    #[inline(always)]
    fn words(self, words: [u32; 8]) -> Ints {
        must_cast(words)
    }

    #[inline(always)]
    fn longs(self, longs: [u64; 4]) -> Ints {
        must_cast(longs)
    }
}
