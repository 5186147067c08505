//! Scalar decoders: the definition that the vector kernels are tested against.

use half::{bf16, f16};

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
                let scale = fp4::SCALES[usize::from(row[scale_at])];
                for (j, value) in out.iter_mut().enumerate() {
                    let code = row[elements_at + j % 8] >> (4 * (j / 8)) & 0xF;
                    *value = fp4::ELEMENTS[usize::from(code)] * scale;
                }
            }
        }
        Encoding::Other(_) => out.fill(f32::NAN),
    }
}

fn decode_each<const N: usize>(bytes: &[u8], out: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
    for (value, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *value = decode(*bytes);
    }
}
