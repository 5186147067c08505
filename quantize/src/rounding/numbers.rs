//! The nearest numbers of each small format, without branches, so that loops over them vectorise.

use denforge_formats::codebooks::IQ4_LEVELS;
use denforge_formats::fp4::MAX_SCALE_CODE;
use denforge_kernels::Isa;

/// The rows of a panel, which are rounded side by side.
pub const WIDTH: usize = 64;
/// One value for each row of a panel.
pub type Lanes = [f32; WIDTH];

/// Adding it leaves the nearest whole number in the low bits, with no conversion for the compiler to guard.
const ROUNDER: f32 = 12_582_912.0;

/// A closure for the compiler to unroll.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "a plain loop of a fixed length unrolls")]
pub fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; WIDTH];
    for lane in 0..WIDTH {
        lanes[lane] = value(lane);
    }
    lanes
}

/// Adds each term's lanes times its factor.
#[inline(always)]
pub fn add_scaled<'a>(isa: Isa, mut sums: Lanes, terms: impl Iterator<Item = (&'a Lanes, f32)>) -> Lanes {
    if isa.has_fused_multiply_add() {
        for (values, factor) in terms {
            sums = lanes(|lane| values[lane].mul_add(factor, sums[lane]));
        }
    } else {
        for (values, factor) in terms {
            sums = lanes(|lane| values[lane] * factor + sums[lane]);
        }
    }
    sums
}

/// For a value that is within a byte's range.
#[inline(always)]
pub fn whole_byte(value: f32) -> i8 {
    (value + ROUNDER).to_bits() as i8
}

/// The nearest whole number from `low` to `high`.
#[inline(always)]
pub fn whole(value: f32, low: f32, high: f32) -> f32 {
    let value = if value > low { value } else { low };
    (if value < high { value } else { high } + ROUNDER) - ROUNDER
}

#[inline(always)]
pub fn reciprocal(value: f32) -> f32 {
    if value.abs() > 1e-30 { 1.0 / value } else { 0.0 }
}

/// Subnormals included.
#[inline(always)]
pub fn nearest_f16(value: f32) -> f32 {
    let magnitude = if value.abs() < 65504.0 { value.abs() } else { 65504.0 };
    let shift = f32::from_bits((magnitude.to_bits() & 0x7F80_0000).max(0x3880_0000) + (13 << 23));
    ((magnitude + shift) - shift).copysign(value)
}

/// Ties go to the even code.
#[inline(always)]
pub fn nearest_e2m1(value: f32) -> f32 {
    let value = if value > -6.0 { value } else { -6.0 };
    let value = if value < 6.0 { value } else { 6.0 };
    // Adding 1.5 × 2^22 times the binade leaves one mantissa bit at either sign; below 1 the step stays a half.
    let shift = f32::from_bits((value.to_bits() & 0x7F80_0000).max(0x3F80_0000) + (22 << 23 | 1 << 22));
    (value + shift) - shift
}

#[inline(always)]
pub fn nearest_iq4(value: f32) -> f32 {
    let mut level = IQ4_LEVELS[0];
    for index in 1..16 {
        let below = IQ4_LEVELS[index - 1];
        let above = IQ4_LEVELS[index];
        level = if value > (below + above) / 2.0 { above } else { level };
    }
    level
}

/// Codes out of range give the least or the greatest scale above zero.
#[inline(always)]
pub fn e4m3_of(code: i32) -> f32 {
    let code = code.clamp(1, MAX_SCALE_CODE.into());
    if code < 8 { code as f32 / 512.0 } else { f32::from_bits(((code + (120 << 3)) << 20) as u32) }
}

#[inline(always)]
pub fn e4m3_code(scale: f32) -> i32 {
    // Adding 2^23 leaves the rounded number in the low bits, with no conversion for the compiler to guard.
    let subnormal = ((scale * 512.0 + 8_388_608.0).to_bits() & 0xF) as i32;
    let code =
        if scale < 1.0 / 64.0 { subnormal } else { ((scale.to_bits() >> 19) as i32 + 1) / 2 - (120 << 3) };
    code.min(MAX_SCALE_CODE.into())
}

/// Likewise, without the codes that some decoders treat apart.
#[inline(always)]
pub fn e8m0_of(code: i32) -> f32 {
    f32::from_bits((code.clamp(2, 254) as u32) << 23)
}

#[inline(always)]
pub fn e8m0_code(scale: f32) -> i32 {
    ((scale * std::f32::consts::SQRT_2).to_bits() >> 23) as i32
}

#[cfg(test)]
mod tests {
    use denforge_formats::fp4;

    use super::*;

    #[test]
    fn rounding_to_f16_matches_the_library() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let value = (random.f32() - 0.5) * 2_f32.powi(random.i32(-30..16));
            assert_eq!(nearest_f16(value), half::f16::from_f32(value).to_f32());
        }
    }

    #[test]
    fn element_ties_go_to_the_even_code_and_large_values_saturate() {
        let values = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5., 5.01, 1e9, 0.3];
        for (value, expected) in values.into_iter().zip([0., 1., 1., 2., 2., 4., 4., 6., 6., 0.5]) {
            assert_eq!((nearest_e2m1(value), nearest_e2m1(-value)), (expected, -expected));
        }
    }

    #[test]
    fn scale_codes_round_trip() {
        for code in 1..=i32::from(MAX_SCALE_CODE) {
            assert_eq!(e4m3_of(code), fp4::SCALES[code as usize]);
            assert_eq!(e4m3_code(fp4::SCALES[code as usize] * 1.02), code);
        }
        assert!((2..255).all(|code| e8m0_code(e8m0_of(code) * 0.75) == code));
    }
}
