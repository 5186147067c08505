//! IQ4_NL and IQ4_XS: sixteen levels that lie closer together near zero.

use denforge_formats::IQ4_LEVELS;

use super::grid::{Grid, Scale, Span, f16_bytes, multiple_of, nearest_f16, reciprocal, unit_for, whole};

/// Where the extreme weight is sent: around either end of the levels.
const TARGETS: [f32; 12] = [-141., -134., -127., -121., -115., -109., -103., 125., 119., 113., 107., 101.];

/// By its block: IQ4_NL has 32 weights in one, and IQ4_XS 256.
pub struct Iq4<const BLOCK: usize>;

impl<const BLOCK: usize> Grid for Iq4<BLOCK> {
    const GROUP: usize = 32;
    const BLOCK: usize = BLOCK;
    const TRIALS: usize = TARGETS.len();

    #[inline(always)]
    fn level(value: f32) -> f32 {
        let mut level = IQ4_LEVELS[0];
        for index in 1..16 {
            let below = IQ4_LEVELS[index - 1];
            let above = IQ4_LEVELS[index];
            level = if value > (below + above) / 2.0 { above } else { level };
        }
        level
    }

    #[inline(always)]
    fn trial(index: usize, span: Span) -> Scale {
        [span.extreme() / TARGETS[index], 0.0]
    }

    fn units(groups: &[Span]) -> Scale {
        [unit_for(groups.iter().map(|span| span.extreme().abs()), 113.0 * 31.0), 0.0]
    }

    #[inline(always)]
    fn snap(scale: Scale, units: Scale) -> Scale {
        let multiple = units[0] * whole(scale[0] * reciprocal(units[0]), -32.0, 31.0);
        [if BLOCK == 32 { nearest_f16(scale[0]) } else { multiple }, 0.0]
    }

    fn pack(levels: &[f32], scales: &[Scale], units: Scale, out: &mut [u8]) {
        out[..2].copy_from_slice(&f16_bytes(if BLOCK == 32 { scales[0][0] } else { units[0] }));
        for (group, scale) in scales.iter().enumerate().filter(|_| BLOCK > 32) {
            let six_bits = (multiple_of(scale[0], units[0]) + 32) as u8;
            out[2 + group / 4] |= six_bits >> 4 << (2 * (group % 4));
            out[4 + group / 2] |= (six_bits & 0xF) << (4 * (group % 2));
        }
        let nibbles_at = out.len() - BLOCK / 2;
        for (at, level) in levels.iter().enumerate() {
            let code = IQ4_LEVELS.iter().filter(|&lower| lower < level).count() as u8;
            out[nibbles_at + at / 32 * 16 + at % 16] |= code << (4 * (at / 16 % 2));
        }
    }
}
