//! The K types: 256 weights in groups of 16 or 32, whose small scales are themselves scaled.

use super::block::{bytes, f16_at, field, fill, groups, row_decoder};

/// The two-bit codes of a group of 16. Each run of 32 bytes holds 128 weights, in four planes.
#[inline(always)]
fn bit_pairs(codes: &[u8], group: usize) -> impl Fn(usize) -> i32 {
    let codes: [u8; 16] = bytes(codes, group / 8 * 32 + group % 2 * 16);
    move |j| field(codes[j], 2, group / 2 % 4)
}

row_decoder!(q2_k(block: 84, out: 256) {
    let scale_unit = f16_at(block, 80);
    let offset_unit = f16_at(block, 82);
    for (group, out) in groups::<16>(out) {
        let scale = scale_unit * field(block[group], 4, 0) as f32;
        let offset = offset_unit * field(block[group], 4, 1) as f32;
        let code = bit_pairs(&block[16..], group);
        fill(out, |j| scale * code(j) as f32 - offset);
    }
});

row_decoder!(q3_k(block: 110, out: 256) {
    let unit = f16_at(block, 108);
    for (group, out) in groups::<16>(out) {
        let steps =
            field(block[96 + group % 8], 4, group / 8) | field(block[104 + group % 4], 2, group / 4) << 4;
        let scale = unit * (steps - 32) as f32;
        let low = bit_pairs(&block[32..], group);
        let high = bytes::<16>(block, group % 2 * 16);
        fill(out, |j| scale * ((low(j) | field(high[j], 1, group / 2) << 2) - 4) as f32);
    }
});

/// Q4_K and Q5_K: eight groups, each with a scale and an offset of six bits.
#[inline(always)]
fn with_offsets(block: &[u8], nibbles_at: usize, fifth_bits: [u8; 32], out: &mut [f32; 256]) {
    let units = [f16_at(block, 0), f16_at(block, 2)];
    for (group, out) in groups::<32>(out) {
        let six_bits = |kind: usize| {
            let own = block[4 + 4 * kind + group % 4];
            let steps = if group < 4 {
                field(own, 6, 0)
            } else {
                field(block[8 + group], 4, kind) | field(own, 2, 3) << 4
            };
            units[kind] * steps as f32
        };
        let scale = six_bits(0);
        let offset = six_bits(1);
        let low: [u8; 32] = bytes(block, nibbles_at + group / 2 * 32);
        fill(out, |j| {
            scale * (field(low[j], 4, group % 2) | field(fifth_bits[j], 1, group) << 4) as f32 - offset
        });
    }
}

row_decoder!(q4_k(block: 144, out: 256) {
    with_offsets(block, 16, [0; 32], out);
});

row_decoder!(q5_k(block: 176, out: 256) {
    with_offsets(block, 48, bytes(block, 16), out);
});

row_decoder!(q6_k(block: 210, out: 256) {
    let unit = f16_at(block, 208);
    for (pair, out) in groups::<32>(out) {
        let scales = bytes::<2>(block, 192 + 2 * pair).map(|steps| unit * f32::from(steps as i8));
        let low: [u8; 32] = bytes(block, pair / 4 * 64 + pair % 2 * 32);
        let high: [u8; 32] = bytes(block, 128 + pair / 4 * 32);
        let code = |j: usize| field(low[j], 4, pair / 2 % 2) | field(high[j], 2, pair % 4) << 4;
        fill(out, |j| if j < 16 { scales[0] } else { scales[1] } * (code(j) - 32) as f32);
    }
});

row_decoder!(q8_k(block: 292, out: 256) {
    let scale = f32::from_le_bytes(bytes(block, 0));
    fill(out, |j| scale * f32::from(block[4 + j] as i8));
});
