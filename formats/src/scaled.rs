//! The numbers of MXFP4 and block-scaled FP8.

pub use crate::ggml::scalar::e4m3;

/// An MXFP4 block is an E8M0 scale, then 16 bytes of which byte `j` holds elements `j` and `j + 16`.
pub const MX_BLOCK: usize = 32;
pub const MX_BLOCK_BYTES: usize = 17;
/// An FP8 block is an F32 scale, then E4M3 codes. A row's last block is padded with zeros.
pub const FP8_BLOCK: usize = 128;
pub const FP8_BLOCK_BYTES: usize = 132;

/// `2^(byte - 127)`. The byte 255, which means NaN, gives infinity.
#[inline(always)]
pub const fn e8m0(byte: u8) -> f32 {
    f32::from_bits(if byte == 0 { 1 << 22 } else { (byte as u32) << 23 })
}
