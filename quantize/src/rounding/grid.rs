//! What the search needs to know of a type.
//!
//! A weight is `step * level - offset`. Each group has a step and an offset. Where the type stores them
//! as small multiples of two `units` for each block, the units are fixed first, from the source's
//! weights, so that groups can be rounded in any order.

/// A group's step and offset, or a block's unit for each.
pub type Scale = [f32; 2];

/// The smallest and the largest weight of a group, and zero between them.
#[derive(Clone, Copy)]
pub struct Span {
    pub low: f32,
    pub high: f32,
}

impl Span {
    /// The end that is further from zero, with its sign.
    #[inline(always)]
    pub fn extreme(self) -> f32 {
        if self.high > -self.low { self.high } else { self.low }
    }
}

/// Every method but `units` and `pack` runs on many groups at once: branch-free and `#[inline(always)]`.
pub trait Grid {
    const GROUP: usize;
    const BLOCK: usize;
    const TRIALS: usize;
    const HAS_OFFSETS: bool = false;
    /// How often the best scale is refitted by least squares and tried again.
    const REFITS: usize = 1;

    /// The nearest level.
    fn level(value: f32) -> f32;
    fn trial(index: usize, span: Span) -> Scale;
    fn units(_groups: &[Span]) -> Scale {
        [1.0; 2]
    }
    /// The nearest scale that can be stored.
    fn snap(scale: Scale, units: Scale) -> Scale;
    /// Fills a zeroed block.
    fn pack(levels: &[f32], scales: &[Scale], units: Scale, out: &mut [u8]);
}

/// The nearest whole number from `low` to `high`.
#[inline(always)]
pub fn whole(value: f32, low: f32, high: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    let value = if value > low { value } else { low };
    (if value < high { value } else { high } + ROUNDER) - ROUNDER
}

#[inline(always)]
pub fn reciprocal(value: f32) -> f32 {
    if value.abs() > 1e-30 { 1.0 / value } else { 0.0 }
}

/// The nearest F16, subnormals included.
#[inline(always)]
pub fn nearest_f16(value: f32) -> f32 {
    let magnitude = if value.abs() < 65504.0 { value.abs() } else { 65504.0 };
    let shift = f32::from_bits((magnitude.to_bits() & 0x7F80_0000).max(0x3880_0000) + (13 << 23));
    ((magnitude + shift) - shift).copysign(value)
}

/// An F16 unit of which the largest value is at most `multiple`. A subnormal one may not fall short.
pub fn unit_for(values: impl Iterator<Item = f32>, multiple: f32) -> f32 {
    let wanted = values.fold(0.0, f32::max) / multiple;
    let unit = nearest_f16(wanted);
    if unit < 0.999 * wanted { nearest_f16(unit + 6e-8) } else { unit }
}

pub fn f16_bytes(value: f32) -> [u8; 2] {
    half::f16::from_f32(value).to_le_bytes()
}

/// How many units a snapped value is.
pub fn multiple_of(value: f32, unit: f32) -> i32 {
    (value * reciprocal(unit)).round() as i32
}

#[cfg(test)]
mod tests {
    use super::nearest_f16;

    #[test]
    fn rounding_to_f16_matches_the_library() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let value = (random.f32() - 0.5) * 2_f32.powi(random.i32(-30..16));
            assert_eq!(nearest_f16(value), half::f16::from_f32(value).to_f32());
        }
    }
}
