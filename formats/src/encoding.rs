//! How a row of numbers is laid out in bytes.

use std::fmt;

use crate::fp4::{self, Layout};
use crate::ggml::{self, GgmlType, OTHER_TYPES, ggml};
use crate::scaled::{FP8_BLOCK, FP8_BLOCK_BYTES, MX_BLOCK, MX_BLOCK_BYTES};

pub const Q8_BLOCK: usize = 32;
pub const Q8_BLOCK_BYTES: usize = 34;
const NOT_IN_GGML: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    F32,
    F16,
    Bf16,
    Q8_0,
    Nvfp4(Layout),
    Mxfp4,
    /// A checkpoint's block-scaled FP8, which exists in memory only.
    Fp8 {
        /// Whether every scale is a power of two.
        fits_bf16: bool,
    },
    /// Any other type. Not all [have a decoder](Self::is_decodable).
    Other(&'static GgmlType),
}

impl Encoding {
    pub const NVFP4: Self = Self::Nvfp4(Layout::Blocks);
    pub const Q6_K: Self = Self::Other(&ggml::Q6_K);
    pub const Q5_K: Self = Self::Other(&ggml::Q5_K);
    pub const Q5_0: Self = Self::Other(&ggml::Q5_0);
    pub const Q4_K: Self = Self::Other(&ggml::Q4_K);
    pub const IQ4_NL: Self = Self::Other(&ggml::IQ4_NL);
    pub const IQ4_XS: Self = Self::Other(&ggml::IQ4_XS);
    pub const Q4_0: Self = Self::Other(&ggml::Q4_0);
    pub const Q3_K: Self = Self::Other(&ggml::Q3_K);
    pub const Q2_K: Self = Self::Other(&ggml::Q2_K);
    pub const IQ3_S: Self = Self::Other(&ggml::IQ3_S);
    pub const IQ3_XXS: Self = Self::Other(&ggml::IQ3_XXS);
    pub const IQ2_S: Self = Self::Other(&ggml::IQ2_S);
    pub const IQ2_XS: Self = Self::Other(&ggml::IQ2_XS);
    pub const IQ2_XXS: Self = Self::Other(&ggml::IQ2_XXS);
    pub const IQ1_S: Self = Self::Other(&ggml::IQ1_S);
    pub const IQ1_M: Self = Self::Other(&ggml::IQ1_M);
    pub const I32: Self = Self::Other(&ggml::I32);
    pub const I64: Self = Self::Other(&ggml::I64);
    /// The codes and scales of a [`Split`](crate::split::Split).
    pub const I8: Self = Self::Other(&ggml::I8);
    pub const U8: Self = Self::Other(&ggml(NOT_IN_GGML, "U8", 1, 1));
    pub const E4M3: Self = Self::Other(&ggml::E4M3);
    pub const E8M0: Self = Self::Other(&ggml(NOT_IN_GGML, "F8_E8M0", 1, 1));
    /// The types that denforge rounds to, finest first.
    pub const SUPPORTED: [Self; 20] = [
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Q8_0,
        Self::Q6_K,
        Self::Q5_K,
        Self::Q5_0,
        Self::NVFP4,
        Self::Q4_K,
        Self::IQ4_NL,
        Self::Q4_0,
        Self::IQ4_XS,
        Self::Mxfp4,
        Self::IQ3_S,
        Self::Q3_K,
        Self::IQ3_XXS,
        Self::Q2_K,
        Self::IQ2_S,
        Self::IQ2_XS,
        Self::IQ2_XXS,
    ];

    fn ggml_type(self) -> &'static GgmlType {
        match self {
            Self::F32 => &const { ggml(0, "F32", 1, 4) },
            Self::F16 => &const { ggml(1, "F16", 1, 2) },
            Self::Bf16 => &const { ggml(30, "BF16", 1, 2) },
            Self::Q8_0 => &const { ggml(8, "Q8_0", Q8_BLOCK, Q8_BLOCK_BYTES) },
            Self::Nvfp4(_) => &const { ggml(40, "NVFP4", fp4::BLOCK, fp4::BLOCK_BYTES) },
            Self::Mxfp4 => &const { ggml(39, "MXFP4", MX_BLOCK, MX_BLOCK_BYTES) },
            Self::Fp8 { .. } => &const { ggml(NOT_IN_GGML, "FP8", FP8_BLOCK, FP8_BLOCK_BYTES) },
            Self::Other(other) => other,
        }
    }

    pub fn from_ggml_id(id: u32) -> Option<Self> {
        let mut all = Self::SUPPORTED.into_iter().chain(OTHER_TYPES.iter().map(Self::Other));
        all.find(|encoding| encoding.ggml_id() == id)
    }

    pub fn ggml_id(self) -> u32 {
        self.ggml_type().id
    }

    pub fn name(self) -> &'static str {
        self.ggml_type().name
    }

    /// The same number format, in GGUF's layout.
    pub fn canonical(self) -> Self {
        if matches!(self, Self::Nvfp4(_)) { Self::NVFP4 } else { self }
    }

    pub fn is_decodable(self) -> bool {
        !matches!(self, Self::Other(other) if other.decoder().is_none() && self != Self::E8M0)
    }

    pub fn is_integer(self) -> bool {
        self.ggml_type().is_integer()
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
            Self::Fp8 { .. } => columns.div_ceil(FP8_BLOCK).checked_mul(FP8_BLOCK_BYTES),
            _ if columns.is_multiple_of(ggml.block) => (columns / ggml.block).checked_mul(ggml.block_bytes),
            _ => None,
        }
    }

    /// Whether so many values are whole blocks. A type that pads its last block has room there for one more.
    pub fn fills_blocks(self, columns: usize) -> bool {
        self.row_bytes(columns).is_some_and(|bytes| self.row_bytes(columns + 1) != Some(bytes))
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
