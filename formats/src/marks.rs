//! What a file says of the activations that each of its 4-bit matrices is to be multiplied with.

use std::collections::HashMap;

use crate::{Metadata, Value, ValueType};

const PREFIX: &str = "general.tensor_extra.";
const NAMES_KEY: &str = "general.tensor_extra.name";
const IN_FP4_KEY: &str = "general.tensor_extra.prec_a4";

/// The F32 factor above the group scales of FP4 activations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fp4Scale {
    /// From each token's largest value, as in llama.cpp.
    PerToken,
    /// The same for every token, as in vLLM.
    Static(f32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum InputMark {
    /// The runtime chooses.
    #[default]
    Unmarked,
    /// Wider than FP4.
    Wide,
    Fp4(Fp4Scale),
}

impl InputMark {
    /// One of the two that a GGUF can hold.
    pub fn per_token(in_fp4: bool) -> Self {
        if in_fp4 { Self::Fp4(Fp4Scale::PerToken) } else { Self::Wide }
    }
}

/// By the tensors' names.
pub fn read(metadata: &Metadata) -> HashMap<&str, InputMark> {
    let names: Vec<&str> = metadata.get(NAMES_KEY).ok().flatten().unwrap_or_default();
    let in_fp4: Vec<bool> = metadata.get(IN_FP4_KEY).ok().flatten().unwrap_or_default();
    names.into_iter().zip(in_fp4.into_iter().map(InputMark::per_token)).collect()
}

/// Takes each tensor's name, and whether it gets FP4 activations.
pub fn write(metadata: &mut Metadata, marks: &[(&str, bool)]) {
    metadata.remove_prefixed(PREFIX);
    if !marks.is_empty() {
        metadata.set(IN_FP4_KEY, Value::array(ValueType::Bool, marks.iter().map(|&(_, in_fp4)| in_fp4)));
        metadata.set(NAMES_KEY, Value::array(ValueType::String, marks.iter().map(|&(name, _)| name)));
    }
}
