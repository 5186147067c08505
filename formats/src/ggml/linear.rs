//! Types with evenly spaced levels and one scale for each block.

use super::block::{bytes, f16_at, field, fill, groups, row_decoder, u32_at};

/// 32 codes: the low nibbles of 16 bytes, then the high ones, each under its bit of `fifth_bits`.
#[inline(always)]
fn nibbles(codes: [u8; 16], fifth_bits: u32, out: &mut [f32; 32], value: impl Fn(i32) -> f32) {
    for (half, out) in groups::<16>(out) {
        let fifth = |j: usize| if fifth_bits >> (16 * half) & 1 << j == 0 { 0 } else { 16 };
        fill(out, |j| value(field(codes[j], 4, half) | fifth(j)));
    }
}

row_decoder!(q4_0(block: 18, out: 32) {
    let scale = f16_at(block, 0);
    nibbles(bytes(block, 2), 0, out, |code| scale * (code - 8) as f32);
});

row_decoder!(q4_1(block: 20, out: 32) {
    let scale = f16_at(block, 0);
    let least = f16_at(block, 2);
    nibbles(bytes(block, 4), 0, out, |code| scale * code as f32 + least);
});

row_decoder!(q5_0(block: 22, out: 32) {
    let scale = f16_at(block, 0);
    nibbles(bytes(block, 6), u32_at(block, 2), out, |code| scale * (code - 16) as f32);
});

row_decoder!(q5_1(block: 24, out: 32) {
    let scale = f16_at(block, 0);
    let least = f16_at(block, 2);
    nibbles(bytes(block, 8), u32_at(block, 4), out, |code| scale * code as f32 + least);
});

row_decoder!(
    /// The second half-float is the block's sum, which only dot products use.
    q8_1(block: 36, out: 32) {
        let scale = f16_at(block, 0);
        fill(out, |j| scale * f32::from(block[4 + j] as i8));
    }
);

row_decoder!(q1_0(block: 18, out: 128) {
    let scale = f16_at(block, 0);
    for (word, out) in groups::<32>(out) {
        let positive = u32_at(block, 2 + 4 * word);
        fill(out, |j| if positive & 1 << j == 0 { -scale } else { scale });
    }
});

row_decoder!(q2_0(block: 18, out: 64) {
    let scale = f16_at(block, 0);
    for (word, out) in groups::<16>(out) {
        let codes = u32_at(block, 2 + 4 * word);
        fill(out, |j| scale * (field(codes, 2, j) - 1) as f32);
    }
});
