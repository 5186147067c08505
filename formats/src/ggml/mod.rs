//! The integer, K and IQ types of ggml.
//!
//! Decoders give gguf-py's bits, so the order of their F32 operations is part of the format.

mod block;
pub mod codebooks;
mod lattice;
mod linear;
mod nonlinear;
pub mod scalar;
mod superblock;
mod ternary;

use scalar::{decode_each, e4m3};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct GgmlType {
    pub(crate) id: u32,
    pub(crate) name: &'static str,
    pub(crate) block: usize,
    pub(crate) block_bytes: usize,
}

pub(crate) const fn ggml(id: u32, name: &'static str, block: usize, block_bytes: usize) -> GgmlType {
    GgmlType { id, name, block, block_bytes }
}

pub(crate) const Q4_0: GgmlType = ggml(2, "Q4_0", 32, 18);
pub(crate) const Q2_K: GgmlType = ggml(10, "Q2_K", 256, 84);
pub(crate) const Q3_K: GgmlType = ggml(11, "Q3_K", 256, 110);
pub(crate) const IQ2_XXS: GgmlType = ggml(16, "IQ2_XXS", 256, 66);
pub(crate) const IQ2_XS: GgmlType = ggml(17, "IQ2_XS", 256, 74);
pub(crate) const IQ2_S: GgmlType = ggml(22, "IQ2_S", 256, 82);
pub(crate) const IQ3_XXS: GgmlType = ggml(18, "IQ3_XXS", 256, 98);
pub(crate) const IQ3_S: GgmlType = ggml(21, "IQ3_S", 256, 110);
pub(crate) const IQ1_S: GgmlType = ggml(19, "IQ1_S", 256, 50);
pub(crate) const IQ1_M: GgmlType = ggml(29, "IQ1_M", 256, 56);
pub(crate) const Q5_0: GgmlType = ggml(6, "Q5_0", 32, 22);
pub(crate) const Q4_K: GgmlType = ggml(12, "Q4_K", 256, 144);
pub(crate) const Q5_K: GgmlType = ggml(13, "Q5_K", 256, 176);
pub(crate) const Q6_K: GgmlType = ggml(14, "Q6_K", 256, 210);
pub(crate) const IQ4_NL: GgmlType = ggml(20, "IQ4_NL", 32, 18);
pub(crate) const IQ4_XS: GgmlType = ggml(23, "IQ4_XS", 256, 136);
pub(crate) const I8: GgmlType = ggml(24, "I8", 1, 1);
pub(crate) const I32: GgmlType = ggml(26, "I32", 1, 4);
pub(crate) const I64: GgmlType = ggml(27, "I64", 1, 8);
pub(crate) const E4M3: GgmlType = ggml(43, "F8_E4M3", 1, 1);

#[rustfmt::skip]
pub(crate) static OTHER_TYPES: &[GgmlType] = &[
    Q4_0, ggml(3, "Q4_1", 32, 20), Q5_0, ggml(7, "Q5_1", 32, 24), ggml(9, "Q8_1", 32, 36),
    Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, ggml(15, "Q8_K", 256, 292),
    IQ2_XXS, IQ2_XS, IQ3_XXS, IQ1_S, IQ4_NL, IQ3_S, IQ2_S, IQ4_XS,
    I8, ggml(25, "I16", 1, 2), I32, I64,
    ggml(28, "F64", 1, 8), IQ1_M, ggml(34, "TQ1_0", 256, 54),
    ggml(35, "TQ2_0", 256, 66), ggml(41, "Q1_0", 128, 18), ggml(42, "Q2_0", 64, 18), E4M3,
];

/// Fills `out` from the start of the bytes.
pub(crate) type Decoder = fn(&[u8], &mut [f32]);

impl GgmlType {
    pub(crate) fn is_integer(&self) -> bool {
        matches!(self.name, "I8" | "I16" | "I32" | "I64")
    }

    pub(crate) fn decoder(&self) -> Option<Decoder> {
        Some(match self.name {
            "Q4_0" => linear::q4_0,
            "Q4_1" => linear::q4_1,
            "Q5_0" => linear::q5_0,
            "Q5_1" => linear::q5_1,
            "Q8_1" => linear::q8_1,
            "Q1_0" => linear::q1_0,
            "Q2_0" => linear::q2_0,
            "Q2_K" => superblock::q2_k,
            "Q3_K" => superblock::q3_k,
            "Q4_K" => superblock::q4_k,
            "Q5_K" => superblock::q5_k,
            "Q6_K" => superblock::q6_k,
            "Q8_K" => superblock::q8_k,
            "IQ1_S" => lattice::iq1_s,
            "IQ1_M" => lattice::iq1_m,
            "IQ2_XXS" => lattice::iq2_xxs,
            "IQ2_XS" => lattice::iq2_xs,
            "IQ2_S" => lattice::iq2_s,
            "IQ3_XXS" => lattice::iq3_xxs,
            "IQ3_S" => lattice::iq3_s,
            "IQ4_NL" => nonlinear::iq4_nl,
            "IQ4_XS" => nonlinear::iq4_xs,
            "TQ1_0" => ternary::tq1_0,
            "TQ2_0" => ternary::tq2_0,
            "I8" => |row, out| decode_each(row, out, |bytes| i8::from_le_bytes(bytes).into()),
            "I16" => |row, out| decode_each(row, out, |bytes| i16::from_le_bytes(bytes).into()),
            "I32" => |row, out| decode_each(row, out, |bytes| i32::from_le_bytes(bytes) as f32),
            "I64" => |row, out| decode_each(row, out, |bytes| i64::from_le_bytes(bytes) as f32),
            "F64" => |row, out| decode_each(row, out, |bytes| f64::from_le_bytes(bytes) as f32),
            "F8_E4M3" => |row, out| decode_each(row, out, |[code]| e4m3(code)),
            _ => return None,
        })
    }

    /// Whether whole blocks decode to finite numbers only. No code can make an F16 scale overflow an F32.
    pub(crate) fn is_finite(&self, blocks: &[u8]) -> bool {
        let mut blocks = blocks.chunks_exact(self.block_bytes);
        let halves_at: &[usize] = match self.name {
            "U8" | "I8" | "I16" | "I32" | "I64" => return true,
            "F8_E4M3" => return blocks.all(|code| e4m3(code[0]).is_finite()),
            "F64" | "Q8_K" => return blocks.all(|block| self.decodes_finite(block)),
            "IQ1_M" => return blocks.all(|block| lattice::iq1_m_scale(block).is_finite()),
            "Q4_1" | "Q5_1" | "Q4_K" | "Q5_K" => &[0, 2],
            "Q2_K" => &[80, 82],
            "Q3_K" | "Q6_K" | "TQ1_0" | "TQ2_0" => &[self.block_bytes - 2],
            _ => &[0],
        };
        blocks.all(|block| halves_at.iter().all(|&at| block[at + 1] & 0x7C != 0x7C))
    }

    fn decodes_finite(&self, block: &[u8]) -> bool {
        let values = &mut [0.0; 256][..self.block];
        self.decoder().is_some_and(|decode| {
            decode(block, values);
            values.iter().all(|value| value.is_finite())
        })
    }
}

#[cfg(test)]
mod tests;
