//! AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use denforge_formats::fp4;

use super::{ByteSimd, IntSimd, MAX_LANES, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c"))
        .then_some(Self(()))
    }

    #[inline(always)]
    pub fn enter<T>(self, work: impl FnOnce(Self) -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn compiled<T>(simd: Avx2, work: impl FnOnce(Avx2) -> T) -> T {
            work(simd)
        }
        // SAFETY: `self` comes from `detect`, which found these features.
        unsafe { compiled(self, work) }
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const PANEL_VECTORS: usize = 2;
    type Floats = __m256;

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn relu(a: __m256) -> __m256 { _mm256_max_ps(_mm256_setzero_ps(), a) }
        fn splat_f16(bits: u16) -> __m256 { _mm256_cvtph_ps(_mm_set1_epi16(bits as i16)) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_far(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        unsafe fn load(from: *const f32) -> __m256 { _mm256_loadu_ps(from) }
        unsafe fn store(to: *mut f32, a: __m256) { _mm256_storeu_ps(to, a) }
        unsafe fn load_f16(from: *const u8) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }

        fn sum(a: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn transpose(rows: &mut [__m256; MAX_LANES]) {
            let mut quads = [rows[0]; 8];
            for at in [0, 4] {
                let low01 = _mm256_unpacklo_ps(rows[at], rows[at + 1]);
                let high01 = _mm256_unpackhi_ps(rows[at], rows[at + 1]);
                let low23 = _mm256_unpacklo_ps(rows[at + 2], rows[at + 3]);
                let high23 = _mm256_unpackhi_ps(rows[at + 2], rows[at + 3]);
                quads[at] = _mm256_shuffle_ps::<0x44>(low01, low23);
                quads[at + 1] = _mm256_shuffle_ps::<0xEE>(low01, low23);
                quads[at + 2] = _mm256_shuffle_ps::<0x44>(high01, high23);
                quads[at + 3] = _mm256_shuffle_ps::<0xEE>(high01, high23);
            }
            for at in 0..4 {
                rows[at] = _mm256_permute2f128_ps::<0x20>(quads[at], quads[at + 4]);
                rows[at + 4] = _mm256_permute2f128_ps::<0x31>(quads[at], quads[at + 4]);
            }
        }

        unsafe fn load_bf16(from: *const u8) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }

        unsafe fn load_i8(from: *const u8) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))
        }

        unsafe fn load_fp4(group: *const u8, first: usize) -> __m256 { Avx2(()).load_nibbles(group, first != 0) }

        unsafe fn load_nibbles(from: *const u8, high: bool) -> __m256 {
            let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
            let codes = if high { _mm256_srli_epi32::<4>(bytes) } else { bytes };
            let magnitudes = _mm256_permutevar8x32_ps(_mm256_loadu_ps(fp4::ELEMENTS.as_ptr()), codes);
            let signs = _mm256_and_ps(_mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes)), _mm256_set1_ps(-0.0));
            _mm256_or_ps(magnitudes, signs)
        }
    }
}

impl IntSimd for Avx2 {
    const HAS_WIDE_BYTE_SUMS: bool = false;
    type Ints = __m256i;

    intrinsics! {
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn abs(a: __m256) -> __m256 { _mm256_andnot_ps(_mm256_set1_ps(-0.0), a) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn add_bytes(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi8(a, b) }
        fn negate_byte_sums(sums: __m256i) -> __m256i { _mm256_sub_epi16(_mm256_setzero_si256(), sums) }
        fn byte_sums_to_floats(sums: __m256i) -> __m256 { _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, _mm256_set1_epi16(1))) }
        fn splat_i32(value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn add_i32(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn sub_i32(a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        fn add_pairs(sums: __m256i, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)) }
        fn to_floats(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn move_signs(a: __m256i, b: __m256i) -> [__m256i; 2] { [_mm256_abs_epi8(a), _mm256_sign_epi8(b, a)] }
        fn spread_f16(scales: [u16; 2]) -> __m256 { _mm256_cvtph_ps(_mm_set1_epi16(scales[0] as i16)) }
        unsafe fn load_ints(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
        unsafe fn store_ints(to: *mut u8, a: __m256i) { _mm256_storeu_si256(to.cast(), a) }
        unsafe fn load_runs(from: [*const u8; 2]) -> __m256i { _mm256_loadu_si256(from[0].cast()) }

        fn add_byte_products(sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
            _mm256_add_epi16(sums, _mm256_maddubs_epi16(unsigned, signed))
        }

        fn round_to_bytes(values: [__m256; 4]) -> __m256i {
            let front = _mm256_packs_epi32(_mm256_cvtps_epi32(values[0]), _mm256_cvtps_epi32(values[1]));
            let back = _mm256_packs_epi32(_mm256_cvtps_epi32(values[2]), _mm256_cvtps_epi32(values[3]));
            let by_lane = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            _mm256_shuffle_epi8(_mm256_packs_epi16(front, back), _mm256_broadcastsi128_si256(by_lane))
        }

        // Block `b`'s scale is byte `b` of the `b`th sixteen, where a shuffle can reach it.
        unsafe fn load_mx_blocks(from: *const u8) -> (__m256i, __m256) {
            let picks = _mm256_set_m128i(_mm_set1_epi32(0x0180_8080), _mm_set1_epi32(0x0080_8080));
            let exponents = _mm256_shuffle_epi8(_mm256_loadu_si256(from.cast()), picks);
            (_mm256_loadu2_m128i(from.add(18).cast(), from.add(1).cast()), _mm256_castsi256_ps(_mm256_srli_epi32::<1>(exponents)))
        }

        fn lookup_nibbles(bytes: __m256i, table: &[i8; 16]) -> [__m256i; 2] {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            let mask = _mm256_set1_epi8(0xF);
            let low = _mm256_and_si256(bytes, mask);
            let high = _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), mask);
            [_mm256_shuffle_epi8(table, low), _mm256_shuffle_epi8(table, high)]
        }

        // Seven bits up, an E4M3 byte is an F16 of 1/256 its value, subnormals included.
        fn spread_e4m3(scales: [u32; 2]) -> __m256 {
            let order = _mm_setr_epi8(0, -1, 0, -1, 1, -1, 1, -1, 2, -1, 2, -1, 3, -1, 3, -1);
            _mm256_cvtph_ps(_mm_slli_epi16::<7>(_mm_shuffle_epi8(_mm_cvtsi32_si128(scales[0] as i32), order)))
        }
    }

    #[inline(always)]
    fn dot_bytes<const N: usize>(self, unsigned: [__m256i; N], signed: [__m256i; N]) -> __m256i {
        // SAFETY: `self` exists only where the processor has AVX2.
        unsafe {
            let mut pairs = _mm256_setzero_si256();
            for index in 0..N {
                pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(unsigned[index], signed[index]));
            }
            _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))
        }
    }
}

impl ByteSimd for Avx2 {
    intrinsics! {
        fn words(words: [u32; 8]) -> __m256i { _mm256_loadu_si256(words.as_ptr().cast()) }
        fn longs(longs: [u64; 4]) -> __m256i { _mm256_setr_epi64x(longs[0] as i64, longs[1] as i64, longs[2] as i64, longs[3] as i64) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn equal_bytes(a: __m256i, b: __m256i) -> __m256i { _mm256_cmpeq_epi8(a, b) }
        fn with_signs(a: __m256i, signs: __m256i) -> __m256i { _mm256_sign_epi8(a, signs) }
        fn shift_left(a: __m256i, counts: [u32; 8]) -> __m256i { _mm256_sllv_epi32(a, Avx2(()).words(counts)) }
        fn shift_right(a: __m256i, counts: [u32; 8]) -> __m256i { _mm256_srlv_epi32(a, Avx2(()).words(counts)) }
        fn pick_bytes(table: __m256i, indices: __m256i) -> __m256i { _mm256_shuffle_epi8(table, indices) }
        fn spread_halves(halves: u64) -> __m256 { _mm256_cvtph_ps(_mm_set1_epi64x(halves as i64)) }
        unsafe fn load_twice(from: *const u8) -> __m256i { _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())) }

        fn sum_halves(unsigned: [__m256i; 4], signed: [__m256i; 4], is_small: bool) -> __m256i {
            let ones = _mm256_set1_epi16(1);
            let mut sums = unsigned;
            for index in 0..4 {
                let pairs = _mm256_maddubs_epi16(unsigned[index], signed[index]);
                sums[index] = if is_small { pairs } else { _mm256_madd_epi16(pairs, ones) };
            }
            let mut twos = [ones; 2];
            for index in 0..2 {
                let low = _mm256_unpacklo_epi32(sums[2 * index], sums[2 * index + 1]);
                let high = _mm256_unpackhi_epi32(sums[2 * index], sums[2 * index + 1]);
                twos[index] = if is_small { _mm256_add_epi16(low, high) } else { _mm256_add_epi32(low, high) };
            }
            let low = _mm256_unpacklo_epi64(twos[0], twos[1]);
            let high = _mm256_unpackhi_epi64(twos[0], twos[1]);
            if is_small { _mm256_madd_epi16(_mm256_add_epi16(low, high), ones) } else { _mm256_add_epi32(low, high) }
        }
    }
}
