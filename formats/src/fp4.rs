//! NVFP4 numbers and where each layout keeps them.
//!
//! A weight is `element * group scale * tensor scale`. In every layout, byte `j` of a group's
//! eight holds element `j` in its low nibble and element `j + 8` in its high one.

pub use crate::ggml::scalar::{MAX_SCALE_CODE, SCALES};

/// Weights that share a scale byte.
pub const GROUP: usize = 16;
/// Weights in a GGUF block, and in a quarter of a tile.
pub const BLOCK: usize = 64;
pub const BLOCK_BYTES: usize = 36;
pub const TILE: usize = 256;
pub const TILE_BYTES: usize = 160;

pub(crate) const TILE_TAG_AT: usize = 148;
pub(crate) const TILE_S_TAG: u8 = 0x10;
pub(crate) const TILE_NORM_AT: usize = 152;

/// The value of each E2M1 code.
pub const ELEMENTS: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// The three arrangements of the same NVFP4 scales and elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// GGUF: 64 weights in 36 bytes.
    Blocks,
    /// `.den` layout S: 256 weights in 160 bytes, scales first.
    TilesS,
    /// `.den` layout N: 256 weights in 160 bytes, nibbles first.
    TilesN,
}

impl Layout {
    /// Where a row keeps the 4 scale bytes and the 32 element bytes of its `block`th 64 weights.
    #[inline(always)]
    pub const fn block_offsets(self, block: usize) -> (usize, usize) {
        let tile = block / 4 * TILE_BYTES;
        let quarter = block % 4;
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

    /// Copies a row into the zeroed `out`, in the `target` layout. S tiles repeat the tensor's `scale`.
    pub(crate) fn copy_row(self, row: &[u8], target: Self, out: &mut [u8], columns: usize, scale: f32) {
        for block in 0..columns.div_ceil(BLOCK) {
            let (scales, elements) = self.block_offsets(block);
            let (new_scales, new_elements) = target.block_offsets(block);
            out[new_scales..][..4].copy_from_slice(&row[scales..][..4]);
            out[new_elements..][..32].copy_from_slice(&row[elements..][..32]);
        }
        if target == Self::TilesS {
            for tile in out.chunks_exact_mut(TILE_BYTES) {
                tile[TILE_TAG_AT] = TILE_S_TAG;
                tile[TILE_NORM_AT..][..4].copy_from_slice(&scale.to_le_bytes());
            }
        }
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
