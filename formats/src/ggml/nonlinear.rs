//! The IQ4 types: four bits choose among unevenly spaced levels.

use super::block::{bytes, f16_at, field, fill, groups, packed, row_decoder, u16_at};
use super::codebooks::IQ4_LEVELS;

#[inline(always)]
fn levels(codes: [u8; 16], scale: f32, out: &mut [f32; 32]) {
    for (half, out) in groups::<16>(out) {
        fill(out, |j| scale * IQ4_LEVELS[field(codes[j], 4, half) as usize]);
    }
}

row_decoder!(iq4_nl(block: 18, out: 32) {
    levels(bytes(block, 2), f16_at(block, 0), out);
});

row_decoder!(iq4_xs(block: 136, out: 256) {
    let unit = f16_at(block, 0);
    for (group, out) in groups::<32>(out) {
        let steps = packed(&block[4..], 4, group) | field(u16_at(block, 2), 2, group) << 4;
        levels(bytes(block, 8 + 16 * group), unit * (steps - 32) as f32, out);
    }
});
