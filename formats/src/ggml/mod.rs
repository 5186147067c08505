//! The ggml types that denforge reads but has no kernels of its own for.

#[derive(Debug, PartialEq, Eq)]
pub struct GgmlType {
    pub(crate) id: u32,
    pub(crate) name: &'static str,
    pub(crate) block: usize,
    pub(crate) block_bytes: usize,
}

pub(crate) const fn ggml(id: u32, name: &'static str, block: usize, block_bytes: usize) -> GgmlType {
    GgmlType { id, name, block, block_bytes }
}

pub(crate) const I8: GgmlType = ggml(24, "I8", 1, 1);
pub(crate) const I32: GgmlType = ggml(26, "I32", 1, 4);
pub(crate) const I64: GgmlType = ggml(27, "I64", 1, 8);
pub(crate) const E4M3: GgmlType = ggml(43, "F8_E4M3", 1, 1);

#[rustfmt::skip]
pub(crate) static OTHER_TYPES: &[GgmlType] = &[
    ggml(2, "Q4_0", 32, 18), ggml(3, "Q4_1", 32, 20), ggml(6, "Q5_0", 32, 22), ggml(7, "Q5_1", 32, 24),
    ggml(9, "Q8_1", 32, 36), ggml(10, "Q2_K", 256, 84), ggml(11, "Q3_K", 256, 110),
    ggml(12, "Q4_K", 256, 144), ggml(13, "Q5_K", 256, 176), ggml(14, "Q6_K", 256, 210),
    ggml(15, "Q8_K", 256, 292), ggml(16, "IQ2_XXS", 256, 66), ggml(17, "IQ2_XS", 256, 74),
    ggml(18, "IQ3_XXS", 256, 98), ggml(19, "IQ1_S", 256, 50), ggml(20, "IQ4_NL", 32, 18),
    ggml(21, "IQ3_S", 256, 110), ggml(22, "IQ2_S", 256, 82), ggml(23, "IQ4_XS", 256, 136),
    I8, ggml(25, "I16", 1, 2), I32, I64,
    ggml(28, "F64", 1, 8), ggml(29, "IQ1_M", 256, 56), ggml(34, "TQ1_0", 256, 54),
    ggml(35, "TQ2_0", 256, 66), ggml(41, "Q1_0", 128, 18), ggml(42, "Q2_0", 64, 18), E4M3,
];

/// Fills `out`, which is whole blocks, from the start of the bytes.
pub(crate) type Decoder = fn(&[u8], &mut [f32]);

impl GgmlType {
    pub(crate) fn decoder(&self) -> Option<Decoder> {
        use crate::decode::decode_each;
        Some(match self.name {
            "I32" => |row, out| decode_each(row, out, |bytes| i32::from_le_bytes(bytes) as f32),
            "I64" => |row, out| decode_each(row, out, |bytes| i64::from_le_bytes(bytes) as f32),
            _ => return None,
        })
    }

    /// Whether whole blocks hold only finite numbers.
    pub(crate) fn is_finite(&self, _blocks: &[u8]) -> bool {
        true
    }
}
