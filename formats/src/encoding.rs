//! How a row of numbers is laid out in bytes.

use std::fmt;

use crate::fp4;

pub const Q8_BLOCK: usize = 32;
pub const Q8_BLOCK_BYTES: usize = 34;

/// The three arrangements of the same NVFP4 scales and elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// GGUF: 64 weights in 36 bytes.
    Blocks,
    /// `.den` layout S: 256 weights in 160 bytes, scales first.
    TilesS,
    /// `.den` layout N: 256 weights in 160 bytes, nibbles first.
    TilesN,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    F32,
    F16,
    Bf16,
    Q8_0,
    Nvfp4(Layout),
    /// A ggml type that can be listed and copied but not decoded.
    Other(&'static GgmlType),
}

#[derive(Debug, PartialEq, Eq)]
pub struct GgmlType {
    id: u32,
    name: &'static str,
    block: usize,
    block_bytes: usize,
}

const fn ggml(id: u32, name: &'static str, block: usize, block_bytes: usize) -> GgmlType {
    GgmlType { id, name, block, block_bytes }
}

#[rustfmt::skip]
static OTHER_TYPES: &[GgmlType] = &[
    ggml(2, "Q4_0", 32, 18), ggml(3, "Q4_1", 32, 20), ggml(6, "Q5_0", 32, 22), ggml(7, "Q5_1", 32, 24),
    ggml(9, "Q8_1", 32, 36), ggml(10, "Q2_K", 256, 84), ggml(11, "Q3_K", 256, 110),
    ggml(12, "Q4_K", 256, 144), ggml(13, "Q5_K", 256, 176), ggml(14, "Q6_K", 256, 210),
    ggml(15, "Q8_K", 256, 292), ggml(16, "IQ2_XXS", 256, 66), ggml(17, "IQ2_XS", 256, 74),
    ggml(18, "IQ3_XXS", 256, 98), ggml(19, "IQ1_S", 256, 50), ggml(20, "IQ4_NL", 32, 18),
    ggml(21, "IQ3_S", 256, 110), ggml(22, "IQ2_S", 256, 82), ggml(23, "IQ4_XS", 256, 136),
    ggml(24, "I8", 1, 1), ggml(25, "I16", 1, 2), ggml(26, "I32", 1, 4), ggml(27, "I64", 1, 8),
    ggml(28, "F64", 1, 8), ggml(29, "IQ1_M", 256, 56), ggml(34, "TQ1_0", 256, 54),
    ggml(35, "TQ2_0", 256, 66), ggml(39, "MXFP4", 32, 17), ggml(41, "Q1_0", 128, 18),
    ggml(42, "Q2_0", 64, 18), ggml(43, "F8_E4M3", 1, 1),
];

impl Encoding {
    pub const NVFP4: Self = Self::Nvfp4(Layout::Blocks);
    /// The types that denforge computes with and writes, finest first.
    pub const SUPPORTED: [Self; 5] = [Self::F32, Self::F16, Self::Bf16, Self::Q8_0, Self::NVFP4];

    fn ggml_type(self) -> &'static GgmlType {
        match self {
            Self::F32 => &const { ggml(0, "F32", 1, 4) },
            Self::F16 => &const { ggml(1, "F16", 1, 2) },
            Self::Bf16 => &const { ggml(30, "BF16", 1, 2) },
            Self::Q8_0 => &const { ggml(8, "Q8_0", Q8_BLOCK, Q8_BLOCK_BYTES) },
            Self::Nvfp4(_) => &const { ggml(40, "NVFP4", fp4::BLOCK, fp4::BLOCK_BYTES) },
            Self::Other(other) => other,
        }
    }

    pub(crate) fn from_ggml_id(id: u32) -> Option<Self> {
        Self::SUPPORTED.into_iter().chain(OTHER_TYPES.iter().map(Self::Other)).find(|e| e.ggml_id() == id)
    }

    pub(crate) fn ggml_id(self) -> u32 {
        self.ggml_type().id
    }

    pub fn name(self) -> &'static str {
        self.ggml_type().name
    }

    /// The same number format, in GGUF's layout.
    pub fn canonical(self) -> Self {
        if matches!(self, Self::Nvfp4(_)) { Self::NVFP4 } else { self }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    /// Bits that carry information for each weight; tile padding is not counted.
    pub fn bits(self) -> f64 {
        let ggml = self.ggml_type();
        (8 * ggml.block_bytes) as f64 / ggml.block as f64
    }

    /// The size of one row, or `None` where the encoding cannot hold that many columns.
    pub fn row_bytes(self, columns: usize) -> Option<usize> {
        let ggml = self.ggml_type();
        match self {
            Self::Nvfp4(Layout::TilesS | Layout::TilesN) => {
                columns.div_ceil(fp4::TILE).checked_mul(fp4::TILE_BYTES)
            }
            _ if columns.is_multiple_of(ggml.block) => (columns / ggml.block).checked_mul(ggml.block_bytes),
            _ => None,
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
