//! Rounds activations to Q8_0 and Q8_K blocks the way llama.cpp does, so that divergences compare.

use denforge_formats::{Encoding, Q8_BLOCK};

use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::primitives::lanes::ROUNDER;
use crate::cpu::simd::Isa;

/// The codes of one block and their scale. A block that is not finite gets a scale that is not either.
#[inline(always)]
pub fn round_block(values: &[f32; Q8_BLOCK]) -> ([i8; Q8_BLOCK], f32) {
    // As integers, magnitudes keep their order and NaN comes out on top.
    let mut bits = 0;
    for value in values {
        bits = value.abs().to_bits().max(bits);
    }
    let largest = f32::from_bits(bits);
    let gain = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
    let mut codes = [0; Q8_BLOCK];
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * gain + ROUNDER).to_bits() as i8;
    }
    (codes, to_f16_precision(largest / 127.0))
}

/// Rounds a non-negative value to F16's precision, subnormals included, without its upper limit.
#[inline(always)]
fn to_f16_precision(value: f32) -> f32 {
    let binade = f32::from_bits(value.to_bits() & 0x7F80_0000).max(1.0 / 16384.0);
    (value + binade * 8192.0) - binade * 8192.0
}

/// The values that the rounded blocks stand for.
pub fn round_trip(isa: Isa, x: &Buffer) -> Buffer {
    let mut out = Buffer::new(x.rows(), x.columns());
    out.for_each_row(
        isa,
        #[inline(always)]
        |index, row| {
            let (blocks, rest) = x.row(index).as_chunks();
            let (out_blocks, out_rest) = row.as_chunks_mut::<Q8_BLOCK>();
            for (out, block) in out_blocks.iter_mut().zip(blocks) {
                let (codes, scale) = round_block(block);
                for (out, code) in out.iter_mut().zip(codes) {
                    *out = f32::from(code) * scale;
                }
            }
            out_rest.copy_from_slice(rest);
        },
    );
    out
}

const LONG_BLOCK: usize = 256;

/// Whether llama.cpp rounds this type's inputs to Q8_K. It does for every type whose own blocks are as long.
pub fn meets_long_blocks(encoding: Encoding) -> bool {
    encoding.row_bytes(LONG_BLOCK / 2).is_none()
        && encoding.row_bytes(LONG_BLOCK).is_some()
        && !matches!(encoding, Encoding::Nvfp4(_))
}

/// Replaces a row with the values that its Q8_K blocks stand for. Their scales are F32.
#[inline(always)]
pub fn round_to_long_blocks(row: &mut [f32]) {
    for block in row.chunks_mut(LONG_BLOCK) {
        let largest = f32::from_bits(block.iter().fold(0, |bits, value| value.abs().to_bits().max(bits)));
        let gain = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
        for value in block {
            *value = (*value * gain + ROUNDER - ROUNDER) * (largest / 127.0);
        }
    }
}

pub fn long_round_trip(isa: Isa, x: &Buffer) -> Buffer {
    let mut out = Buffer::new(x.rows(), x.columns());
    out.for_each_row(
        isa,
        #[inline(always)]
        |index, row| {
            row.copy_from_slice(x.row(index));
            round_to_long_blocks(row);
        },
    );
    out
}
