//! The numbers of MXFP4 and block-scaled FP8.

use crate::fp4;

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

#[inline(always)]
pub fn e4m3(byte: u8) -> f32 {
    let magnitude = if byte & 0x7F == 0x7F { f32::NAN } else { fp4::SCALES[usize::from(byte & 0x7F)] };
    f32::from_bits(magnitude.to_bits() | u32::from(byte & 0x80) << 24)
}
