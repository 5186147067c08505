//! How much work calibration spends, and on which steps.

use denforge_archs::TensorSpec;
use denforge_runtime::{Model, sweep};
use serde::{Deserialize, Serialize};

use crate::tuning::Tuning;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Effort {
    /// From all texts together.
    pub tokens: usize,
    /// Whether the source runs beside the quantized model, so that each layer corrects the error before it.
    pub corrects: bool,
    /// Of coordinate descent, for a dense layer.
    pub passes: usize,
}

/// The tokens after which every matrix has seen as many as it has inputs, if experts are chosen evenly.
fn demand(model: &Model) -> usize {
    let of = |spec: &TensorSpec| spec.shape[spec.shape.len() - 1] as f64 / model.arch.share_of_tokens(spec);
    let matrices = model.specs.iter().filter(|spec| spec.input().is_some());
    matrices.map(|spec| of(spec) as usize).max().unwrap_or(0)
}

/// The correction for earlier layers gains up to about 32 tokens an input. A CPU has time for that
/// only on small models, and gives the others 4.
fn default_tokens(demand: usize, is_on_card: bool) -> usize {
    let ample = 32 * demand;
    let tokens = if is_on_card {
        ample.clamp(131_072, 262_144)
    } else {
        ample.min(49_152).max(4 * demand).clamp(16_384, 131_072)
    };
    tokens.next_multiple_of(sweep::CHUNK_TOKENS)
}

impl Effort {
    /// What a job spends unless it is told otherwise.
    pub fn usual(model: &Model, is_on_card: bool) -> Self {
        Self::with_tokens(model, default_tokens(demand(model), is_on_card))
    }

    /// The steps that pay with so many tokens.
    pub fn with_tokens(_model: &Model, tokens: usize) -> Self {
        Self { tokens, corrects: true, passes: Tuning::PASSES }
    }

    /// The efforts that are worth their time. Each takes longer than the one before, and leaves a lower KLD.
    pub fn ladder(model: &Model) -> Vec<Self> {
        (10..=18).map(|power| Self::with_tokens(model, 1 << power)).collect()
    }

    /// The most tokens that the model writes itself.
    pub fn written_tokens(&self) -> usize {
        self.tokens - self.tokens / Tuning::EMBEDDED_ONE_IN
    }

    /// Of coordinate descent, for this tensor.
    pub fn passes_for(&self, spec: &TensorSpec) -> usize {
        if spec.is_routed() { self.passes.min(Tuning::EXPERT_PASSES) } else { self.passes }
    }
}

#[cfg(test)]
mod tests {
    use super::default_tokens;

    #[test]
    fn the_default_count_follows_the_demand_and_the_device() {
        // A toy, SmolLM2-135M, Llama 3 8B, and a model with 2,048 inputs and 8 of 128 experts.
        let demands = [192, 1536, 14_336, 32_768];
        assert_eq!(demands.map(|demand| default_tokens(demand, false)), [16_384, 49_152, 57_344, 131_072]);
        assert_eq!(demands.map(|demand| default_tokens(demand, true)), [131_072, 131_072, 262_144, 262_144]);
    }
}
