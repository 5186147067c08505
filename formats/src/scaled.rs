//! MXFP4 and block-scaled FP8: their numbers, and how checkpoints that keep codes and scales apart are joined.

use bytes::Bytes;
use memmap2::MmapMut;
use rayon::prelude::*;

use crate::{Encoding, Error, Result, Tensor, TensorInfo, bail, ensure, fp4};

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

/// A checkpoint's matrix as codes and their scales.
pub struct Split<'a> {
    codes: &'a Tensor,
    scales: &'a Tensor,
    encoding: Encoding,
    shape: [usize; 2],
}

impl<'a> Split<'a> {
    /// Whether a tensor means nothing without its scales.
    pub fn needs_scales(codes: &Tensor) -> bool {
        [Encoding::E4M3, Encoding::I8].contains(&codes.encoding())
    }

    /// Tells the format from types and shapes; no value is read.
    pub fn new(codes: &'a Tensor, scales: &'a Tensor) -> Result<Self> {
        let &[rows, stored] = codes.shape() else { bail!("its shape {:?} is not a matrix's", codes.shape()) };
        let (encoding, columns, expected) = match (codes.encoding(), scales.encoding()) {
            (Encoding::I8, Encoding::E8M0) if stored.is_multiple_of(MX_BLOCK / 2) => {
                (Encoding::Mxfp4, 2 * stored, [rows, 2 * stored / MX_BLOCK])
            }
            (Encoding::E4M3, kind @ (Encoding::E8M0 | Encoding::F32 | Encoding::Bf16)) => {
                let blocks = [rows.div_ceil(FP8_BLOCK), stored.div_ceil(FP8_BLOCK)];
                (Encoding::Fp8 { fits_bf16: kind == Encoding::E8M0 }, stored, blocks)
            }
            (codes, scales) => {
                bail!("{codes} rows of {stored} with {scales} scales are neither FP8 nor MXFP4")
            }
        };
        let found = scales.shape();
        ensure!(found == expected, "its scales have the shape {found:?} where {encoding} needs {expected:?}");
        Ok(Self { codes, scales, encoding, shape: [rows, columns] })
    }

    pub fn info(&self, name: &str) -> TensorInfo {
        TensorInfo {
            name: name.to_owned(),
            encoding: self.encoding,
            shape: self.shape.to_vec(),
            scaled: false,
        }
    }

    /// The same numbers with each scale beside its codes.
    pub fn join(&self) -> Result<Tensor> {
        // The heap would keep these pages after a layer's experts are dropped; a mapping gives them back.
        let mut data = MmapMut::map_anon(self.info("").byte_len()?).map_err(|error| {
            Error::environment(format!("out of memory ({error}); free some and try again"))
        })?;
        let row_bytes = data.len() / self.shape[0];
        let rows = data.par_chunks_exact_mut(row_bytes).with_min_len(64).enumerate();
        if self.encoding == Encoding::Mxfp4 {
            rows.for_each(|(row, out)| join_mxfp4(self.codes.row(row), self.scales.row(row), out));
        } else {
            let (scales, per_row) = (self.scales.to_f32(), self.scales.columns());
            rows.for_each(|(row, out)| {
                let blocks = self.codes.row(row).chunks(FP8_BLOCK).zip(&scales[row / FP8_BLOCK * per_row..]);
                for (out, (codes, scale)) in out.chunks_exact_mut(FP8_BLOCK_BYTES).zip(blocks) {
                    out[..4].copy_from_slice(&scale.to_le_bytes());
                    out[4..][..codes.len()].copy_from_slice(codes);
                }
            });
        }
        self.codes.release();
        self.scales.release();
        Tensor::new(self.encoding, self.shape.to_vec(), Bytes::from_owner(data))
    }
}

/// A checkpoint packs adjacent elements into a byte, the even one low.
fn join_mxfp4(codes: &[u8], scales: &[u8], out: &mut [u8]) {
    let blocks = codes.as_chunks::<16>().0.iter().zip(scales);
    for (out, (codes, &scale)) in out.as_chunks_mut::<MX_BLOCK_BYTES>().0.iter_mut().zip(blocks) {
        out[0] = scale;
        for (j, pair) in out[1..].as_chunks_mut().0.iter_mut().enumerate() {
            *pair = [codes[j] & 0xF | codes[j + 8] << 4, codes[j] >> 4 | codes[j + 8] & 0xF0];
        }
    }
}
