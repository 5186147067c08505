//! The IQ1, IQ2 and IQ3 types: each run of 8 or 4 weights is a point of a codebook.

use half::f16;

use super::block::{f16_at, field, fill, groups, packed, row_decoder, u16_at, u32_at};
use super::codebooks::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};

/// Seven stored signs, and an eighth that makes the number of negative ones even.
#[inline(always)]
fn with_parity(seven: i32) -> u8 {
    seven as u8 | (seven.count_ones() as u8 & 1) << 7
}

#[inline(always)]
fn signed(point: [i8; 8], negative: u8, scale: f32, out: &mut [f32; 8]) {
    let sign = |j: usize| u32::from(negative) >> j << 31;
    fill(out, |j| f32::from_bits((scale * f32::from(point[j])).to_bits() ^ sign(j)));
}

#[inline(always)]
fn joined([a, b, c, d]: [i8; 4], [e, f, g, h]: [i8; 4]) -> [i8; 8] {
    [a, b, c, d, e, f, g, h]
}

/// A codebook index from its low byte and the bits above it.
#[inline(always)]
fn index(low: u8, high: i32) -> usize {
    usize::from(low) | (high as usize) << 8
}

row_decoder!(iq2_xxs(block: 66, out: 256) {
    let unit = f16_at(block, 0);
    for (group, out) in groups::<32>(out) {
        let signs_and_scale = u32_at(block, 6 + 8 * group);
        let scale = unit * (0.5 + field(signs_and_scale, 4, 7) as f32) * 0.25;
        for (run, out) in groups::<8>(out) {
            let point = IQ2_XXS[usize::from(block[2 + 8 * group + run])];
            signed(point, with_parity(field(signs_and_scale, 7, run)), scale, out);
        }
    }
});

row_decoder!(iq2_xs(block: 74, out: 256) {
    let unit = f16_at(block, 0);
    for (run, out) in groups::<8>(out) {
        let scale = unit * (0.5 + packed(&block[66..], 4, run / 2) as f32) * 0.25;
        let code = u16_at(block, 2 + 2 * run);
        signed(IQ2_XS[field(code, 9, 0) as usize], with_parity(field(code, 9, 1)), scale, out);
    }
});

row_decoder!(iq2_s(block: 82, out: 256) {
    let unit = f16_at(block, 0);
    for (run, out) in groups::<8>(out) {
        let scale = unit * (0.5 + packed(&block[74..], 4, run / 2) as f32) * 0.25;
        signed(IQ2_S[index(block[2 + run], packed(&block[66..], 2, run))], block[34 + run], scale, out);
    }
});

row_decoder!(iq3_xxs(block: 98, out: 256) {
    let unit = f16_at(block, 0);
    for (group, out) in groups::<32>(out) {
        let signs_and_scale = u32_at(block, 66 + 4 * group);
        let scale = unit * (0.5 + field(signs_and_scale, 4, 7) as f32) * 0.5;
        for (run, out) in groups::<8>(out) {
            let point = |half: usize| IQ3_XXS[usize::from(block[2 + 8 * group + 2 * run + half])];
            signed(joined(point(0), point(1)), with_parity(field(signs_and_scale, 7, run)), scale, out);
        }
    }
});

row_decoder!(iq3_s(block: 110, out: 256) {
    let unit = f16_at(block, 0);
    let point = |at: usize| IQ3_S[index(block[2 + at], packed(&block[66..], 1, at))];
    for (run, out) in groups::<8>(out) {
        let scale = unit * (1 + 2 * packed(&block[106..], 4, run / 4)) as f32;
        signed(joined(point(2 * run), point(2 * run + 1)), block[74 + run], scale, out);
    }
});

/// One-bit types move their point up or down by an eighth.
#[inline(always)]
fn shifted(point: [i8; 8], down: i32, scale: f32, out: &mut [f32; 8]) {
    let shift = 0.125 - 0.25 * down as f32;
    fill(out, |j| scale * (f32::from(point[j]) + shift));
}

row_decoder!(iq1_s(block: 50, out: 256) {
    let unit = f16_at(block, 0);
    for (group, out) in groups::<32>(out) {
        let shared = u16_at(block, 34 + 2 * group);
        let scale = unit * (1 + 2 * field(shared, 3, 4)) as f32;
        for (run, out) in groups::<8>(out) {
            let point = IQ1[index(block[2 + 4 * group + run], field(shared, 3, run))];
            shifted(point, field(shared, 1, 15), scale, out);
        }
    }
});

/// The block's F16 scale lies in the top nibbles of its last four words.
#[inline(always)]
pub fn iq1_m_scale(block: &[u8]) -> f32 {
    let bits = (0..4).map(|word| u16_at(block, 48 + 2 * word) >> 12 << (4 * word)).sum();
    f16::from_bits(bits).to_f32_const()
}

row_decoder!(iq1_m(block: 56, out: 256) {
    let unit = iq1_m_scale(block);
    for (run, out) in groups::<8>(out) {
        let scale = unit * (1 + 2 * field(u16_at(block, 48 + run / 8 * 2), 3, run / 2 % 4)) as f32;
        let high = packed(&block[32..], 4, run);
        shifted(IQ1[index(block[run], high & 7)], high >> 3, scale, out);
    }
});
