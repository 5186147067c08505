//! llama.cpp's named mixes. denforge takes from each only its size and its label.

use std::fmt;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::Encoding;
use denforge_runtime::Model;

/// One of llama.cpp's file types, such as Q4_K_M.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recipe {
    name: &'static str,
    /// For `general.file_type`.
    number: u32,
    /// The type of most matrices.
    base: Encoding,
}

/// What llama.cpp's rules look at.
struct Matrix<'a> {
    /// Its name without its block and `.weight`.
    kind: &'a str,
    block: usize,
    blocks: usize,
    /// Whether each head of values serves at least four of queries.
    has_few_values: bool,
    experts: usize,
}

impl Matrix<'_> {
    fn is_in_first(&self, one_in: usize) -> bool {
        self.block < self.blocks / one_in
    }

    /// The first and the last eighth of the blocks, and every third one between them.
    fn is_favoured(&self) -> bool {
        self.is_in_first(8) || self.block >= 7 * self.blocks / 8 || (self.block - self.blocks / 8) % 3 == 2
    }
}

impl Recipe {
    /// Smallest first.
    #[rustfmt::skip]
    pub const ALL: [Self; 19] = [
        Self::new("IQ2_XXS", 19, Encoding::IQ2_XXS), Self::new("IQ2_XS", 20, Encoding::IQ2_XS),
        Self::new("IQ2_S", 28, Encoding::IQ2_XS), Self::new("IQ2_M", 29, Encoding::IQ2_S),
        Self::new("Q2_K_S", 21, Encoding::Q2_K), Self::new("Q2_K", 10, Encoding::Q2_K),
        Self::new("IQ3_XXS", 23, Encoding::IQ3_XXS), Self::new("IQ3_XS", 22, Encoding::IQ3_S),
        Self::new("Q3_K_S", 11, Encoding::Q3_K), Self::new("IQ3_S", 26, Encoding::IQ3_S),
        Self::new("IQ3_M", 27, Encoding::IQ3_S), Self::new("Q3_K_M", 12, Encoding::Q3_K),
        Self::new("Q3_K_L", 13, Encoding::Q3_K), Self::new("IQ4_XS", 30, Encoding::IQ4_XS),
        Self::new("Q4_K_S", 14, Encoding::Q4_K), Self::new("Q4_K_M", 15, Encoding::Q4_K),
        Self::new("Q5_K_S", 16, Encoding::Q5_K), Self::new("Q5_K_M", 17, Encoding::Q5_K),
        Self::new("Q6_K", 18, Encoding::Q6_K),
    ];

    const fn new(name: &'static str, number: u32, base: Encoding) -> Self {
        Self { name, number, base }
    }

    /// In any letter case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|recipe| recipe.name.eq_ignore_ascii_case(name))
    }

    /// Its `general.file_type`.
    pub fn number(self) -> u32 {
        self.number
    }

    /// The bits for each weight that `llama-quantize`, with an importance matrix, gives one of the model's matrices.
    pub(crate) fn bits(self, model: &Model, spec: &TensorSpec) -> f64 {
        let is_tied = || model.specs.iter().all(|spec| spec.role != Role::Head);
        let is_head = spec.role == Role::Head || (spec.role == Role::Embedding && is_tied());
        let columns = spec.shape[spec.shape.len() - 1];
        let wanted = match spec.role {
            _ if is_head && !columns.is_multiple_of(256) => Encoding::Q8_0,
            _ if is_head && (self.is_iq2() || self.name == "IQ3_XXS") => Encoding::Q5_K,
            _ if is_head => Encoding::Q6_K,
            Role::Embedding | Role::Table => match self.name {
                "IQ2_XXS" | "IQ2_XS" => Encoding::Q2_K,
                "IQ2_S" | "IQ2_M" | "IQ3_XXS" => Encoding::IQ3_S,
                _ => self.base,
            },
            _ => self.upgrade(&describe(model, spec)).unwrap_or(self.base),
        };
        // Rows that do not fit fall back to Q5_0, Q5_1, Q8_0 or a type of 4.5 bits, and last to F16.
        match wanted {
            _ if wanted.row_bytes(columns).is_some() => wanted.bits(),
            _ if !columns.is_multiple_of(32) => 16.0,
            Encoding::Q4_K => 5.5,
            Encoding::Q5_K => 6.0,
            Encoding::Q6_K => 8.5,
            _ => 4.5,
        }
    }

    fn is_iq2(self) -> bool {
        self.name.starts_with("IQ2")
    }

    /// `None` leaves the matrix at the base type.
    fn upgrade(self, matrix: &Matrix) -> Option<Encoding> {
        let is_value = matches!(matrix.kind, "attn_v" | "attn_qkv" | "attn_kv_b");
        let is_down = matrix.kind.starts_with("ffn_down");
        let is_mixtral = matrix.experts == 8;
        if self.is_iq2() {
            let is_larger = matches!(self.name, "IQ2_S" | "IQ2_M");
            let finer = if is_larger { Encoding::IQ3_S } else { Encoding::Q2_K };
            return Some(match matrix.kind {
                _ if is_value && (matrix.has_few_values || matrix.experts >= 4) => Encoding::Q4_K,
                _ if is_value || (is_down && matrix.is_in_first(8)) => finer,
                "attn_k" if is_mixtral => Encoding::Q4_K,
                "attn_output" if is_mixtral => Encoding::Q5_K,
                "attn_output" if is_larger => finer,
                _ => return None,
            });
        }
        let is_gate_or_up = matrix.kind.starts_with("ffn_gate") || matrix.kind.starts_with("ffn_up");
        let is_inner = !matrix.is_in_first(8) && matrix.block < 7 * matrix.blocks / 8;
        Some(match (matrix.kind, self.name) {
            (kind, _) if is_mixtral && (is_value || kind == "attn_k") => Encoding::Q8_0,
            _ if is_value => return self.for_values(matrix),
            _ if is_down => return self.for_down(matrix),
            ("attn_q" | "attn_k", "IQ3_XS") => Encoding::IQ3_XXS,
            ("attn_q" | "attn_k", "IQ3_XXS") => Encoding::IQ2_S,
            ("attn_output", "Q2_K_S" | "Q3_K_L" | "Q6_K") if is_mixtral => return None,
            ("attn_output", _) if is_mixtral => Encoding::Q5_K,
            ("attn_output", "Q2_K") => Encoding::Q3_K,
            ("attn_output", "IQ3_XXS") => Encoding::IQ3_S,
            ("attn_output", "Q3_K_M" | "IQ3_M") => Encoding::Q4_K,
            ("attn_output", "Q3_K_L") => Encoding::Q5_K,
            (_, "IQ3_XS") if is_gate_or_up && is_inner => Encoding::IQ3_XXS,
            _ => return None,
        })
    }

    fn for_values(self, matrix: &Matrix) -> Option<Encoding> {
        Some(match self.name {
            "Q2_K" | "Q2_K_S" | "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if matrix.has_few_values => Encoding::Q4_K,
            "Q2_K" => Encoding::Q3_K,
            "Q3_K_M" if matrix.block < 2 => Encoding::Q5_K,
            "Q3_K_M" | "IQ3_M" => Encoding::Q4_K,
            "Q3_K_L" => Encoding::Q5_K,
            "IQ4_XS" if matrix.has_few_values => Encoding::Q5_K,
            "Q4_K_S" if matrix.block < 4 => Encoding::Q5_K,
            "Q4_K_M" | "Q5_K_M" if matrix.is_favoured() => Encoding::Q6_K,
            _ => return None,
        })
    }

    fn for_down(self, matrix: &Matrix) -> Option<Encoding> {
        Some(match self.name {
            "Q2_K" => Encoding::Q3_K,
            "Q2_K_S" | "IQ3_M" if matrix.is_in_first(8) => Encoding::Q4_K,
            "IQ3_M" if matrix.experts == 8 && matrix.is_favoured() => Encoding::Q4_K,
            "Q3_K_M" if matrix.is_in_first(16) => Encoding::Q5_K,
            "Q3_K_M" => Encoding::Q4_K,
            "Q3_K_L" => Encoding::Q5_K,
            "Q4_K_S" if matrix.is_in_first(8) => Encoding::Q5_K,
            "Q4_K_M" | "Q5_K_M" if matrix.is_favoured() => Encoding::Q6_K,
            _ => return None,
        })
    }
}

/// The block's number, and the rest of the name without `.weight`.
pub(crate) fn block_and_kind(name: &str) -> Option<(usize, &str)> {
    let (block, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((block.parse().ok()?, rest.trim_end_matches(".weight")))
}

fn describe<'a>(model: &Model, spec: &'a TensorSpec) -> Matrix<'a> {
    let (block, kind) = block_and_kind(&spec.name).unwrap_or_default();
    let last = model.specs.iter().rev().find_map(|spec| block_and_kind(&spec.name));
    let stack = model.specs.iter().find(|spec| matches!(spec.role, Role::Experts { .. }));
    let output = model.spec(&format!("blk.{block}.attn_output.weight"));
    Matrix {
        kind,
        block,
        blocks: last.map_or(1, |(block, _)| block + 1),
        has_few_values: output.is_some_and(|output| output.shape[1] >= 4 * spec.shape[0]),
        experts: stack.map_or(0, TensorSpec::matrices),
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}
