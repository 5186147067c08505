//! Types whose weights are -1, 0 or 1 times a scale.

use super::block::{bytes, f16_at, field, fill, groups, row_decoder};

/// A byte is a fraction of 256 whose base-3 digits belong to weights `N` apart.
#[inline(always)]
fn base_three<const N: usize>(fractions: [u8; N], scale: f32, out: &mut [f32]) {
    for ((_, out), shift) in groups::<N>(out).zip([1, 3, 9, 27, 81]) {
        fill(out, |j| scale * (((i32::from(fractions[j].wrapping_mul(shift)) * 3) >> 8) - 1) as f32);
    }
}

row_decoder!(tq1_0(block: 54, out: 256) {
    let scale = f16_at(block, 52);
    base_three::<32>(bytes(block, 0), scale, &mut out[..160]);
    base_three::<16>(bytes(block, 32), scale, &mut out[160..240]);
    base_three::<4>(bytes(block, 48), scale, &mut out[240..]);
});

row_decoder!(tq2_0(block: 66, out: 256) {
    let scale = f16_at(block, 64);
    for (group, out) in groups::<32>(out) {
        let codes: [u8; 32] = bytes(block, group / 4 * 32);
        fill(out, |j| scale * (field(codes[j], 2, group % 4) - 1) as f32);
    }
});
