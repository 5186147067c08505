//! The precision of the inputs of matrix products.

use std::fmt;

use denforge_formats::{Encoding, Fp4Scale, InputMark};

/// llama.cpp keeps the activations of up to so many tokens wider, since the FP4 instruction gains nothing there.
const MOST_WIDE_TOKENS: usize = 8;

/// What weights are multiplied with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activations {
    F32,
    /// For quantized weights, rounded to Q8_0 blocks, as llama.cpp does on a CPU.
    Int8,
    /// Rounded to 16 bits where that lets a GPU use its tensor cores. The CPU computes in F32.
    Half,
    /// For NVFP4 weights, rounded to NVFP4, as llama.cpp does on Blackwell. Other weights get `Half`.
    Fp4,
    /// `Fp4` for routed experts, and `Half` for the rest.
    Fp4Experts,
    /// Both sides of a large product rounded to 16-bit integers, where that is faster than F32. It is about
    /// 0.02% off, and so serves to measure small changes.
    Int16,
    /// The device's fastest product that is within about one percent. For calibration.
    Rough,
}

impl Activations {
    /// Those that a model can be run with.
    pub const ALL: [Self; 5] = [Self::F32, Self::Int8, Self::Half, Self::Fp4, Self::Fp4Experts];

    pub fn has_fp4(self) -> bool {
        matches!(self, Self::Fp4 | Self::Fp4Experts)
    }

    /// Whether a GPU may round operands to 16 bits for its tensor cores.
    pub(crate) fn allows_half(self) -> bool {
        matches!(self, Self::Half | Self::Rough) || self.has_fp4()
    }

    /// What routed experts, or the other weights, get. Never `Fp4Experts`.
    pub fn for_role(self, routed: bool) -> Self {
        match self {
            Self::Fp4Experts if routed => Self::Fp4,
            Self::Fp4Experts => Self::Half,
            _ => self,
        }
    }
}

impl fmt::Display for Activations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::Int8 => "int8",
            Self::Half => "half",
            Self::Fp4 => "fp4",
            Self::Fp4Experts => "fp4-experts",
            Self::Int16 => "int16",
            Self::Rough => "rough",
        })
    }
}

/// Decides what each weight is multiplied with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InputRules {
    pub activations: Activations,
    /// Whether a weight's mark outranks `activations` in the choice for or against FP4.
    pub follows_marks: bool,
    /// Whether a CPU rounds the `Int8` inputs of K and IQ types in blocks of 256, as llama.cpp's CPU does. That is
    /// coarser, and here slower, so it is only for measuring.
    pub has_long_blocks: bool,
    /// Decides how `Rough` products round. Their errors cancel over batches with different seeds.
    pub seed: u64,
}

/// What [`InputRules`] look at.
#[derive(Clone, Copy)]
pub struct Multiplication {
    pub encoding: Encoding,
    pub mark: InputMark,
    pub is_routed: bool,
    pub tokens: usize,
}

impl InputRules {
    /// Whatever the marks say.
    pub fn fixed(activations: Activations) -> Self {
        Self { activations, follows_marks: false, has_long_blocks: false, seed: 0 }
    }

    /// `None` unless the inputs are rounded to FP4.
    pub fn fp4(
        self,
        Multiplication { encoding, mark, is_routed, tokens }: Multiplication,
    ) -> Option<Fp4Scale> {
        let is_asked = matches!(encoding, Encoding::Nvfp4(_))
            && self.activations.for_role(is_routed) == Activations::Fp4;
        let scale = match mark {
            InputMark::Fp4(scale) if self.follows_marks || is_asked => scale,
            InputMark::Wide if self.follows_marks => return None,
            _ if is_asked => Fp4Scale::PerToken,
            _ => return None,
        };
        (scale != Fp4Scale::PerToken || tokens > MOST_WIDE_TOKENS).then_some(scale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_count_unless_told_otherwise_and_few_tokens_stay_wide_as_in_llama_cpp() {
        let fp4 = |activations, follows_marks, mark, tokens| {
            let multiplication = Multiplication { encoding: Encoding::NVFP4, mark, is_routed: false, tokens };
            InputRules { follows_marks, ..InputRules::fixed(activations) }.fp4(multiplication)
        };
        let [per_token, fixed] = [Fp4Scale::PerToken, Fp4Scale::Static(0.5)];
        assert_eq!(fp4(Activations::F32, true, InputMark::Fp4(per_token), 9), Some(per_token));
        assert_eq!(fp4(Activations::F32, true, InputMark::Fp4(per_token), 8), None);
        assert_eq!(fp4(Activations::F32, true, InputMark::Fp4(fixed), 1), Some(fixed));
        assert_eq!(fp4(Activations::F32, false, InputMark::Fp4(fixed), 9), None);
        assert_eq!(fp4(Activations::F32, true, InputMark::Unmarked, 9), None);
        assert_eq!(fp4(Activations::Fp4, true, InputMark::Wide, 9), None);
        assert_eq!(fp4(Activations::Fp4, false, InputMark::Wide, 9), Some(per_token));
        assert_eq!(fp4(Activations::Fp4Experts, true, InputMark::Unmarked, 9), None);
    }
}
