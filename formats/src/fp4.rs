//! NVFP4 numbers and where each layout keeps them.
//!
//! A weight is `element * group scale * tensor scale`. In every layout, byte `j` of a group's
//! eight holds element `j` in its low nibble and element `j + 8` in its high one.

use crate::Layout;

/// Weights that share a scale byte.
pub const GROUP: usize = 16;
/// Weights in a GGUF block, and in a quarter of a tile.
pub const BLOCK: usize = 64;
pub const BLOCK_BYTES: usize = 36;
pub const TILE: usize = 256;
pub const TILE_BYTES: usize = 160;
/// The largest scale byte, 448. The next one is NaN.
pub const MAX_SCALE_CODE: u8 = 0x7E;

pub(crate) const TILE_TAG_AT: usize = 148;
pub(crate) const TILE_S_TAG: u8 = 0x10;
pub(crate) const TILE_NORM_AT: usize = 152;

/// The value of each E2M1 code.
pub const ELEMENTS: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// The value of each E4M3 scale byte. Invalid bytes read as zero, as in ggml; `check_values` finds them.
pub static SCALES: [f32; 256] = {
    let mut table = [0.0; 256];
    let mut code = 0;
    while code <= MAX_SCALE_CODE as usize {
        let (exponent, mantissa) = (code >> 3, code & 7);
        let steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
        table[code] = steps as f32 / 512.0;
        code += 1;
    }
    table
};

impl Layout {
    /// Where a row keeps the 4 scale bytes and the 32 element bytes of its `block`th 64 weights.
    #[inline(always)]
    pub const fn block_offsets(self, block: usize) -> (usize, usize) {
        let (tile, quarter) = (block / 4 * TILE_BYTES, block % 4);
        match self {
            Self::Blocks => (block * BLOCK_BYTES, block * BLOCK_BYTES + 4),
            Self::TilesS => (tile + 4 * quarter, tile + 16 + 32 * quarter),
            Self::TilesN => (tile + 128 + 4 * quarter, tile + 32 * quarter),
        }
    }

    /// Where a row keeps the scale byte and the 8 element bytes of its `group`th 16 weights.
    #[inline(always)]
    pub const fn group_offsets(self, group: usize) -> (usize, usize) {
        let (scales, elements) = self.block_offsets(group / 4);
        (scales + group % 4, elements + 8 * (group % 4))
    }
}

/// Stores one group's scale byte and element codes in a row of GGUF blocks.
pub fn store_group(row: &mut [u8], group: usize, scale: u8, codes: &[u8; GROUP]) {
    let (scale_at, elements_at) = Layout::Blocks.group_offsets(group);
    row[scale_at] = scale;
    for (j, byte) in row[elements_at..elements_at + 8].iter_mut().enumerate() {
        *byte = codes[j] | codes[j + 8] << 4;
    }
}

/// Copies a row into the zeroed `to`, changing only where its bytes lie. S tiles repeat `tensor_scale`.
pub(crate) fn relayout_row(
    from: (&[u8], Layout),
    to: (&mut [u8], Layout),
    columns: usize,
    tensor_scale: f32,
) {
    for block in 0..columns.div_ceil(BLOCK) {
        let (source, target) = (from.1.block_offsets(block), to.1.block_offsets(block));
        to.0[target.0..][..4].copy_from_slice(&from.0[source.0..][..4]);
        to.0[target.1..][..32].copy_from_slice(&from.0[source.1..][..32]);
    }
    if to.1 == Layout::TilesS {
        for tile in to.0.chunks_exact_mut(TILE_BYTES) {
            tile[TILE_TAG_AT] = TILE_S_TAG;
            tile[TILE_NORM_AT..][..4].copy_from_slice(&tensor_scale.to_le_bytes());
        }
    }
}
