//! NVFP4's grid. The weights are already divided by the tensor scale.

use denforge_formats::fp4::{self, MAX_SCALE_CODE};

use super::grid::{Grid, Scale, Span};

pub struct Nvfp4;

#[inline(always)]
fn scale_of(code: i32) -> f32 {
    if code < 8 { code as f32 / 512.0 } else { f32::from_bits(((code + (120 << 3)) << 20) as u32) }
}

#[inline(always)]
fn nearest_code(scale: f32) -> i32 {
    // Adding 2^23 leaves the rounded number in the low bits, with no conversion for the compiler to guard.
    let subnormal = ((scale * 512.0 + 8_388_608.0).to_bits() & 0xF) as i32;
    let code =
        if scale < 1.0 / 64.0 { subnormal } else { ((scale.to_bits() >> 19) as i32 + 1) / 2 - (120 << 3) };
    code.min(MAX_SCALE_CODE.into())
}

impl Grid for Nvfp4 {
    const GROUP: usize = fp4::GROUP;
    const BLOCK: usize = fp4::BLOCK;
    const TRIALS: usize = 10;
    /// The trials already take every code in reach.
    const REFITS: usize = 0;

    /// E2M1, ties to the even code.
    #[inline(always)]
    fn level(value: f32) -> f32 {
        let magnitude = if value.abs() < 6.0 { value.abs() } else { 6.0 };
        // Adding 2^22 times the binade leaves one mantissa bit; below 1 the step stays a half.
        let shift = f32::from_bits((magnitude.to_bits() & 0x7F80_0000).max(0x3F80_0000) + (22 << 23));
        ((magnitude + shift) - shift).copysign(value)
    }

    /// From 2 codes below the one that maps the largest weight to 6, which clip it, to 7 above, which
    /// map it towards 4 or 3, where the grid is finer.
    #[inline(always)]
    fn trial(index: usize, span: Span) -> Scale {
        let code = nearest_code(span.extreme().abs() / 6.0) + index as i32 - 2;
        [scale_of(code.clamp(1, MAX_SCALE_CODE.into())), 0.0]
    }

    #[inline(always)]
    fn snap(scale: Scale, _: Scale) -> Scale {
        scale
    }

    fn pack(levels: &[f32], scales: &[Scale], _: Scale, out: &mut [u8]) {
        const CODE_OF_DOUBLE: [u8; 16] = [0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7];
        let code =
            |level: f32| CODE_OF_DOUBLE[(2.0 * level.abs()) as usize & 15] | u8::from(level < 0.0) << 3;
        for (group, (levels, scale)) in levels.as_chunks().0.iter().zip(scales).enumerate() {
            fp4::store_group(out, group, nearest_code(scale[0]) as u8, &levels.map(code));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn element_ties_go_to_the_even_code_and_large_values_saturate() {
        let values = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5., 5.01, 1e9, 0.3];
        for (value, expected) in values.into_iter().zip([0., 1., 1., 2., 2., 4., 4., 6., 6., 0.5]) {
            assert_eq!((Nvfp4::level(value), Nvfp4::level(-value)), (expected, -expected));
        }
    }

    #[test]
    fn scale_codes_round_trip() {
        for code in 0..=i32::from(MAX_SCALE_CODE) {
            assert_eq!(scale_of(code), fp4::SCALES[code as usize]);
            assert_eq!(nearest_code(fp4::SCALES[code as usize] * 1.02), code);
        }
        assert_eq!(nearest_code(1e30), 0x7E);
    }
}
