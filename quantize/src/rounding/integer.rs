//! The grids with evenly spaced levels: Q5_0, Q6_K, Q4_K and Q5_K.

use super::grid::{Grid, Scale, Span, f16_bytes, multiple_of, nearest_f16, reciprocal, unit_for, whole};

/// Levels run from `-half` to `half - 1`, so the step's sign sends the extreme weight to the longer side.
#[inline(always)]
fn signed_trial(index: usize, span: Span, half: f32) -> Scale {
    [span.extreme() / -(half + 0.7 - 0.28 * index as f32), 0.0]
}

pub struct Q5;

impl Grid for Q5 {
    const GROUP: usize = 32;
    const BLOCK: usize = 32;
    const TRIALS: usize = 10;

    #[inline(always)]
    fn level(value: f32) -> f32 {
        whole(value, -16.0, 15.0)
    }

    #[inline(always)]
    fn trial(index: usize, span: Span) -> Scale {
        signed_trial(index, span, 16.0)
    }

    #[inline(always)]
    fn snap(scale: Scale, _: Scale) -> Scale {
        [nearest_f16(scale[0]), 0.0]
    }

    fn pack(levels: &[f32], scales: &[Scale], _: Scale, out: &mut [u8]) {
        out[..2].copy_from_slice(&f16_bytes(scales[0][0]));
        for (j, level) in levels.iter().enumerate() {
            let code = (level + 16.0) as u8;
            out[2 + j / 8] |= code >> 4 << (j % 8);
            out[6 + j % 16] |= (code & 0xF) << (4 * (j / 16));
        }
    }
}

pub struct Q6K;

impl Grid for Q6K {
    const GROUP: usize = 16;
    const BLOCK: usize = 256;
    const TRIALS: usize = 10;

    #[inline(always)]
    fn level(value: f32) -> f32 {
        whole(value, -32.0, 31.0)
    }

    #[inline(always)]
    fn trial(index: usize, span: Span) -> Scale {
        signed_trial(index, span, 32.0)
    }

    fn units(groups: &[Span]) -> Scale {
        [unit_for(groups.iter().map(|span| span.extreme().abs()), 30.0 * 127.0), 0.0]
    }

    #[inline(always)]
    fn snap(scale: Scale, units: Scale) -> Scale {
        [units[0] * whole(scale[0] * reciprocal(units[0]), -128.0, 127.0), 0.0]
    }

    fn pack(levels: &[f32], scales: &[Scale], units: Scale, out: &mut [u8]) {
        for (at, level) in levels.iter().enumerate() {
            let code = (level + 32.0) as u8;
            let run = at / 32;
            let j = at % 32;
            out[run / 4 * 64 + run % 2 * 32 + j] |= (code & 0xF) << (4 * (run / 2 % 2));
            out[128 + run / 4 * 32 + j] |= code >> 4 << (2 * (run % 4));
        }
        for (byte, scale) in out[192..].iter_mut().zip(scales) {
            *byte = multiple_of(scale[0], units[0]) as u8;
        }
        out[208..].copy_from_slice(&f16_bytes(units[0]));
    }
}

/// Q4_K and Q5_K, by their highest level.
pub struct WithOffsets<const TOP: u8>;

impl<const TOP: u8> Grid for WithOffsets<TOP> {
    const GROUP: usize = 32;
    const BLOCK: usize = 256;
    const TRIALS: usize = 12;
    const HAS_OFFSETS: bool = true;
    const REFITS: usize = 2;

    #[inline(always)]
    fn level(value: f32) -> f32 {
        whole(value, 0.0, TOP.into())
    }

    /// Four widths around the span's own, each centred on it and shifted a quarter step either way.
    #[inline(always)]
    fn trial(index: usize, Span { low, high }: Span) -> Scale {
        let step = (high - low) / (f32::from(TOP) + 0.5 * (index / 3) as f32 - 0.4);
        [step, step * (f32::from(TOP) / 2.0 + 0.25 * (index % 3) as f32 - 0.25) - (high + low) / 2.0]
    }

    fn units(groups: &[Span]) -> Scale {
        let widths = groups.iter().map(|span| span.high - span.low);
        [unit_for(widths, 62.0 * f32::from(TOP)), unit_for(groups.iter().map(|span| -span.low), 62.0)]
    }

    #[inline(always)]
    fn snap(scale: Scale, units: Scale) -> Scale {
        [
            units[0] * whole(scale[0] * reciprocal(units[0]), 1.0, 63.0),
            units[1] * whole(scale[1] * reciprocal(units[1]), 0.0, 63.0),
        ]
    }

    fn pack(levels: &[f32], scales: &[Scale], units: Scale, out: &mut [u8]) {
        for kind in 0..2 {
            out[2 * kind..][..2].copy_from_slice(&f16_bytes(units[kind]));
            for (group, scale) in scales.iter().enumerate() {
                let six_bits = multiple_of(scale[kind], units[kind]) as u8;
                let own = 4 + 4 * kind + group % 4;
                if group < 4 {
                    out[own] |= six_bits;
                } else {
                    out[own] |= six_bits >> 4 << 6;
                    out[8 + group] |= (six_bits & 0xF) << (4 * kind);
                }
            }
        }
        let nibbles_at = out.len() - 128;
        for (at, &level) in levels.iter().enumerate() {
            let code = level as u8;
            let group = at / 32;
            let j = at % 32;
            out[nibbles_at + group / 2 * 32 + j] |= (code & 0xF) << (4 * (group % 2));
            out[16 + j] |= code >> 4 << group;
        }
    }
}
