//! AVX-512 (F, BW, DQ, VL), with or without VNNI.

use std::arch::x86_64::*;

use denforge_formats::fp4;

use super::{IntSimd, MAX_LANES, Simd, avx2::Avx2, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let found = Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        found.then_some(Self(()))
    }
}

impl Avx512<false> {
    #[inline(always)]
    pub fn enter<T>(self, work: impl FnOnce(Self) -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
        fn compiled<T>(simd: Avx512<false>, work: impl FnOnce(Avx512<false>) -> T) -> T {
            work(simd)
        }
        // SAFETY: `self` comes from `detect`, which found these features.
        unsafe { compiled(self, work) }
    }
}

impl Avx512<true> {
    #[inline(always)]
    pub fn enter<T>(self, work: impl FnOnce(Self) -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn compiled<T>(simd: Avx512<true>, work: impl FnOnce(Avx512<true>) -> T) -> T {
            work(simd)
        }
        // SAFETY: `self` comes from `detect`, which found these features.
        unsafe { compiled(self, work) }
    }
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const LANES: usize = 16;
    const PANEL_VECTORS: usize = 4;
    type Floats = __m512;

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn relu(a: __m512) -> __m512 { _mm512_max_ps(_mm512_setzero_ps(), a) }
        fn sum(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn splat_f16(bits: u16) -> __m512 { _mm512_cvtph_ps(_mm256_set1_epi16(bits as i16)) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_far(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        unsafe fn load(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
        unsafe fn store(to: *mut f32, a: __m512) { _mm512_storeu_ps(to, a) }
        unsafe fn load_f16(from: *const u8) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }

        fn transpose(rows: &mut [__m512; MAX_LANES]) {
            let mut quads = *rows;
            for at in [0, 4, 8, 12] {
                let low01 = _mm512_unpacklo_ps(rows[at], rows[at + 1]);
                let high01 = _mm512_unpackhi_ps(rows[at], rows[at + 1]);
                let low23 = _mm512_unpacklo_ps(rows[at + 2], rows[at + 3]);
                let high23 = _mm512_unpackhi_ps(rows[at + 2], rows[at + 3]);
                quads[at] = _mm512_shuffle_ps::<0x44>(low01, low23);
                quads[at + 1] = _mm512_shuffle_ps::<0xEE>(low01, low23);
                quads[at + 2] = _mm512_shuffle_ps::<0x44>(high01, high23);
                quads[at + 3] = _mm512_shuffle_ps::<0xEE>(high01, high23);
            }
            for at in 0..4 {
                let top_even = _mm512_shuffle_f32x4::<0x88>(quads[at], quads[at + 4]);
                let top_odd = _mm512_shuffle_f32x4::<0xDD>(quads[at], quads[at + 4]);
                let bottom_even = _mm512_shuffle_f32x4::<0x88>(quads[at + 8], quads[at + 12]);
                let bottom_odd = _mm512_shuffle_f32x4::<0xDD>(quads[at + 8], quads[at + 12]);
                rows[at] = _mm512_shuffle_f32x4::<0x88>(top_even, bottom_even);
                rows[at + 4] = _mm512_shuffle_f32x4::<0x88>(top_odd, bottom_odd);
                rows[at + 8] = _mm512_shuffle_f32x4::<0xDD>(top_even, bottom_even);
                rows[at + 12] = _mm512_shuffle_f32x4::<0xDD>(top_odd, bottom_odd);
            }
        }

        unsafe fn load_bf16(from: *const u8) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        }

        unsafe fn load_i8(from: *const u8) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
        }

        unsafe fn load_nibbles(from: *const u8, high: bool) -> __m512 {
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
            let codes = if high { _mm512_srli_epi32::<4>(bytes) } else { bytes };
            _mm512_permutexvar_ps(codes, _mm512_loadu_ps(fp4::ELEMENTS.as_ptr()))
        }

        unsafe fn load_fp4(group: *const u8, _first: usize) -> __m512 {
            let bytes = _mm512_cvtepu8_epi32(_mm_set1_epi64x(group.cast::<i64>().read_unaligned()));
            let codes = _mm512_mask_srli_epi32::<4>(bytes, 0xFF00, bytes);
            _mm512_permutexvar_ps(codes, _mm512_loadu_ps(fp4::ELEMENTS.as_ptr()))
        }
    }
}

impl<const VNNI: bool> IntSimd for Avx512<VNNI> {
    const HAS_WIDE_BYTE_SUMS: bool = VNNI;
    type Ints = __m512i;

    intrinsics! {
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn abs(a: __m512) -> __m512 { _mm512_abs_ps(a) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn add_bytes(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi8(a, b) }
        fn splat_i32(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn add_i32(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn sub_i32(a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi32(a, b) }
        fn to_floats(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        unsafe fn load_ints(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        unsafe fn store_ints(to: *mut u8, a: __m512i) { _mm512_storeu_si512(to.cast(), a) }

        unsafe fn load_runs(from: [*const u8; 2]) -> __m512i {
            let first = _mm512_castsi256_si512(_mm256_loadu_si256(from[0].cast()));
            _mm512_inserti64x4::<1>(first, _mm256_loadu_si256(from[1].cast()))
        }

        // Block `b`'s scale is byte `b` of the `b`th sixteen, where a shuffle can reach it.
        unsafe fn load_mx_blocks(from: *const u8) -> (__m512i, __m512) {
            let front = _mm256_loadu2_m128i(from.add(18).cast(), from.add(1).cast());
            let back = _mm256_loadu2_m128i(from.add(52).cast(), from.add(35).cast());
            let picks = _mm512_slli_epi32::<24>(_mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3));
            let exponents = _mm512_maskz_shuffle_epi8(0x8888_8888_8888_8888, _mm512_loadu_si512(from.cast()), picks);
            let elements = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(front), back);
            (elements, _mm512_castsi512_ps(_mm512_srli_epi32::<1>(exponents)))
        }

        fn round_to_bytes(values: [__m512; 4]) -> __m512i {
            let front = _mm512_packs_epi32(_mm512_cvtps_epi32(values[0]), _mm512_cvtps_epi32(values[1]));
            let back = _mm512_packs_epi32(_mm512_cvtps_epi32(values[2]), _mm512_cvtps_epi32(values[3]));
            let by_lane = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            _mm512_shuffle_epi8(_mm512_packs_epi16(front, back), _mm512_broadcast_i32x4(by_lane))
        }

        fn add_byte_products(sums: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
            if VNNI { _mm512_dpbusd_epi32(sums, unsigned, signed) } else { _mm512_add_epi16(sums, _mm512_maddubs_epi16(unsigned, signed)) }
        }

        fn negate_byte_sums(sums: __m512i) -> __m512i {
            if VNNI { _mm512_sub_epi32(_mm512_setzero_si512(), sums) } else { _mm512_sub_epi16(_mm512_setzero_si512(), sums) }
        }

        fn byte_sums_to_floats(sums: __m512i) -> __m512 {
            _mm512_cvtepi32_ps(if VNNI { sums } else { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) })
        }

        fn add_pairs(sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
            if VNNI { _mm512_dpwssd_epi32(sums, a, b) } else { _mm512_add_epi32(sums, _mm512_madd_epi16(a, b)) }
        }

        fn move_signs(a: __m512i, b: __m512i) -> [__m512i; 2] {
            [_mm512_abs_epi8(a), _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), _mm512_setzero_si512(), b)]
        }

        fn lookup_nibbles(bytes: __m512i, table: &[i8; 16]) -> [__m512i; 2] {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            let mask = _mm512_set1_epi8(0xF);
            let low = _mm512_and_si512(bytes, mask);
            let high = _mm512_and_si512(_mm512_srli_epi16::<4>(bytes), mask);
            [_mm512_shuffle_epi8(table, low), _mm512_shuffle_epi8(table, high)]
        }

        // Seven bits up, an E4M3 byte is an F16 of 1/256 its value, subnormals included.
        fn spread_e4m3(scales: [u32; 2]) -> __m512 {
            let both = _mm256_blend_epi32::<0xF0>(_mm256_set1_epi32(scales[0] as i32), _mm256_set1_epi32(scales[1] as i32));
            let order = _mm_setr_epi8(0, -1, 0, -1, 1, -1, 1, -1, 2, -1, 2, -1, 3, -1, 3, -1);
            _mm512_cvtph_ps(_mm256_slli_epi16::<7>(_mm256_shuffle_epi8(both, _mm256_broadcastsi128_si256(order))))
        }

        fn spread_f16(scales: [u16; 2]) -> __m512 {
            _mm512_cvtph_ps(_mm256_blend_epi32::<0xF0>(_mm256_set1_epi16(scales[0] as i16), _mm256_set1_epi16(scales[1] as i16)))
        }
    }

    #[inline(always)]
    fn dot_bytes<const N: usize>(self, unsigned: [__m512i; N], signed: [__m512i; N]) -> __m512i {
        // SAFETY: `self` exists only where the processor has AVX-512, and VNNI too if the flag is set.
        unsafe {
            let mut sums = _mm512_setzero_si512();
            for index in 0..N {
                sums = self.add_byte_products(sums, unsigned[index], signed[index]);
            }
            if VNNI { sums } else { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) }
        }
    }
}
