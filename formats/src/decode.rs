//! Scalar decoders: the definition that the vector kernels are tested against.

use half::{bf16, f16};

use crate::ggml::scalar::decode_each;
use crate::scaled::{FP8_BLOCK, FP8_BLOCK_BYTES, MX_BLOCK, MX_BLOCK_BYTES, e4m3, e8m0};
use crate::{Encoding, Q8_BLOCK, Q8_BLOCK_BYTES, fp4};

/// Decodes the start of a row into `out`, without the tensor scale. Undecodable types give NaN.
pub fn decode_row(encoding: Encoding, row: &[u8], out: &mut [f32]) {
    match encoding {
        Encoding::F32 => decode_each(row, out, f32::from_le_bytes),
        Encoding::F16 => decode_each(row, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
        Encoding::Bf16 => decode_each(row, out, |bytes| {
            f32::from_bits(u32::from(bf16::from_le_bytes(bytes).to_bits()) << 16)
        }),
        Encoding::Q8_0 => {
            for (block, out) in row.chunks_exact(Q8_BLOCK_BYTES).zip(out.chunks_mut(Q8_BLOCK)) {
                let scale = f16::from_le_bytes([block[0], block[1]]).to_f32();
                decode_each(&block[2..], out, |byte| f32::from(i8::from_le_bytes(byte)) * scale);
            }
        }
        Encoding::Nvfp4(layout) => {
            for (group, out) in out.chunks_mut(fp4::GROUP).enumerate() {
                let (scale_at, elements_at) = layout.group_offsets(group);
                decode_nibbles::<8>(&row[elements_at..], fp4::SCALES[usize::from(row[scale_at])] / 2.0, out);
            }
        }
        Encoding::Mxfp4 => {
            for (block, out) in row.chunks_exact(MX_BLOCK_BYTES).zip(out.chunks_mut(MX_BLOCK)) {
                let half = e8m0(block[0].min(254)) * if block[0] == 255 { 1.0 } else { 0.5 };
                decode_nibbles::<16>(&block[1..], half, out);
            }
        }
        Encoding::Fp8 { .. } => {
            for (block, out) in row.chunks_exact(FP8_BLOCK_BYTES).zip(out.chunks_mut(FP8_BLOCK)) {
                let scale = f32::from_le_bytes([block[0], block[1], block[2], block[3]]);
                decode_each(&block[4..], out, |[code]| e4m3(code) * scale);
            }
        }
        Encoding::E8M0 => decode_each(row, out, |[byte]| e8m0(byte)),
        Encoding::Other(other) => match other.decoder() {
            Some(decode) => decode(row, out),
            None => out.fill(f32::NAN),
        },
    }
}

/// `N` low nibbles, then `N` high ones. As in ggml, elements are doubled to integers, so no zero is negative.
#[inline(always)]
fn decode_nibbles<const N: usize>(bytes: &[u8], half_scale: f32, out: &mut [f32]) {
    const DOUBLED: [f32; 16] = [0., 1., 2., 3., 4., 6., 8., 12., 0., -1., -2., -3., -4., -6., -8., -12.];
    let bytes = &bytes[..N];
    for (out, shift) in out.chunks_mut(N).zip([0, 4]) {
        let values: [f32; N] =
            std::array::from_fn(|j| DOUBLED[usize::from(bytes[j] >> shift & 0xF)] * half_scale);
        match out.first_chunk_mut() {
            Some(whole) => *whole = values,
            None => out.copy_from_slice(&values[..out.len()]),
        }
    }
}
