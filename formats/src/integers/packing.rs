//! Where each integer format keeps a matrix's codes and zero points. All of them come out unsigned.

use super::{Integers, Packing};
use crate::Tensor;

/// The nibble of an AWQ word that holds each of its eight rows.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// Zero past the tensor's end.
fn word_at(tensor: &Tensor, row: usize, column: usize) -> u32 {
    let words = tensor.data().as_chunks().0;
    words.get(row * tensor.columns() + column).map_or(0, |&word| u32::from_le_bytes(word))
}

/// The `index`th of the fields that fill a line of words from the low end. One may span two words.
#[inline(always)]
fn field(word: impl Fn(usize) -> u32, bits: usize, index: usize) -> u8 {
    let first = index * bits / 32;
    let shift = index * bits % 32;
    let next = if shift + bits > 32 { word(first + 1) } else { 0 };
    let both = u64::from(word(first)) | u64::from(next) << 32;
    (both >> shift & ((1 << bits) - 1)) as u8
}

/// Of one line of an AWQ tensor, which has a nibble for each row of the matrix.
fn awq_field(tensor: &Tensor, line: usize, row: usize) -> u8 {
    (word_at(tensor, line, row / 8) >> (4 * AWQ_NIBBLES[row % 8]) & 0xF) as u8
}

impl Integers<'_> {
    pub(super) fn codes_of(&self, row: usize, out: &mut [u8]) {
        let codes = &self.tensors.codes;
        match self.scheme.packing {
            Packing::Compressed if self.is_unpacked() => {
                out.iter_mut().zip(codes.row(row)).for_each(|(out, signed)| *out = signed ^ 0x80);
            }
            // The usual case, in a form that the compiler vectorises.
            Packing::Compressed if self.bits == 4 && out.len().is_multiple_of(2) => {
                for (pair, byte) in out.as_chunks_mut().0.iter_mut().zip(codes.row(row)) {
                    *pair = [byte & 0xF, byte >> 4];
                }
            }
            Packing::Compressed => self.unpack(|word| word_at(codes, row, word), out),
            Packing::Gptq { .. } => self.unpack(|word| word_at(codes, word, row), out),
            Packing::Awq => {
                out.iter_mut().enumerate().for_each(|(column, out)| *out = awq_field(codes, column, row));
            }
        }
    }

    fn unpack(&self, word: impl Fn(usize) -> u32, out: &mut [u8]) {
        out.iter_mut().enumerate().for_each(|(column, out)| *out = field(&word, self.bits, column));
    }

    pub(super) fn zero_point(&self, row: usize, group: usize) -> u8 {
        let Some(zeros) = &self.tensors.zeros else { return 1 << (self.bits - 1) };
        match self.scheme.packing {
            Packing::Compressed if self.is_unpacked() => zeros.row(row)[group] ^ 0x80,
            Packing::Compressed => field(|word| word_at(zeros, word, group), self.bits, row),
            Packing::Gptq { is_one_less } => {
                let stored = field(|word| word_at(zeros, group, word), self.bits, row);
                stored.wrapping_add(is_one_less.into()) & (u8::MAX >> (8 - self.bits))
            }
            Packing::Awq => awq_field(zeros, group, row),
        }
    }

    pub(super) fn scale(&self, row: usize, group: usize) -> f32 {
        let scales = &self.tensors.scales;
        let (line, place) =
            if self.scheme.packing == Packing::Compressed { (row, group) } else { (group, row) };
        let bytes = scales.row_bytes() / scales.columns();
        let mut scale = [0.0];
        crate::decode_row(scales.encoding(), &scales.row(line)[place * bytes..], &mut scale);
        scale[0]
    }
}
