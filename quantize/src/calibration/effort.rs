//! How much work calibration spends, and on which steps.

use denforge_archs::TensorSpec;
use denforge_runtime::{Model, sweep};
use serde::{Deserialize, Serialize};

use crate::tuning::Tuning;
use crate::{Choice, is_trainable};

/// No choice of denforge's own has more.
const MOST_TOKENS: usize = 262_144;
/// For training, which a card does by default.
const MOST_TRAINED_TOKENS: usize = 49_152;
/// From here on, training gains more than twice the tokens would, in less time.
const TRAINS_FROM_TOKENS: usize = 16_384;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Effort {
    /// From all texts together.
    pub tokens: usize,
    /// Whether the model writes most of the text. If not, it is all the embedded one.
    pub writes: bool,
    /// Whether the quantized model runs beside the source, so that each layer corrects the error before it.
    pub corrects: bool,
    /// Of coordinate descent, for a dense layer.
    pub passes: usize,
    /// On so many more, the block scales are then trained, in a file that has them.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub trained_tokens: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// The tokens after which every matrix has seen as many as it has inputs, if experts are chosen evenly.
fn demand(model: &Model) -> usize {
    let of = |spec: &TensorSpec| spec.shape[spec.shape.len() - 1] as f64 / model.arch.share_of_tokens(spec);
    let matrices = model.specs.iter().filter(|spec| spec.input().is_some());
    matrices.map(|spec| of(spec) as usize).max().unwrap_or(0)
}

/// The correction for earlier layers gains up to about 32 tokens an input. A CPU has time for that
/// only on small models, and gives the others 3. Most of a MoE is not corrected, so it gains less.
fn default_tokens(demand: usize, has_experts: bool, is_on_card: bool) -> usize {
    let ample = 32 * demand;
    let tokens = if is_on_card {
        ample.clamp(131_072, MOST_TOKENS)
    } else {
        let affordable = if has_experts { 28_672 } else { 40_960 };
        ample.min(affordable).max(3 * demand).clamp(16_384, 131_072)
    };
    tokens.next_multiple_of(sweep::CHUNK_TOKENS)
}

/// The steps that pay best at each number of tokens, from the fewest to the most.
fn ladder(demand: usize) -> Vec<Effort> {
    let step = |tokens: usize| {
        // Below this, the model's own text is not worth rounding the whole model to write it.
        let writes = tokens >= 4096;
        // With fewer tokens than inputs the ridge leaves little of the correction, and descent fits chance.
        let corrects = writes && tokens >= demand;
        let passes = if corrects { Tuning::PASSES } else { 0 };
        let trains = corrects && tokens >= TRAINS_FROM_TOKENS;
        let trained_tokens = if trains { MOST_TRAINED_TOKENS.min(tokens / 2) } else { 0 };
        Effort { tokens, writes, corrects, passes, trained_tokens }
    };
    (9..=MOST_TOKENS.ilog2()).map(|power| step(1 << power)).collect()
}

impl Effort {
    /// What a job spends unless it is told otherwise.
    pub fn usual(model: &Model, is_on_card: bool) -> Self {
        let has_experts = model.specs.iter().any(TensorSpec::is_routed);
        let trained_tokens = if is_on_card { MOST_TRAINED_TOKENS } else { 0 };
        Self { trained_tokens, ..Self::with_tokens(default_tokens(demand(model), has_experts, is_on_card)) }
    }

    /// Every step but training, on so many tokens.
    pub fn with_tokens(tokens: usize) -> Self {
        Self { tokens, writes: true, corrects: true, passes: Tuning::PASSES, trained_tokens: 0 }
    }

    /// What becomes of it for a file with these choices, one for each of the model's specs.
    pub fn for_file(self, model: &Model, choices: &[Choice]) -> Self {
        Self { trained_tokens: if is_trainable(model, choices) { self.trained_tokens } else { 0 }, ..self }
    }

    /// The efforts that are worth their time. Each takes longer than the one before, and leaves a lower KLD.
    pub fn ladder(model: &Model) -> Vec<Self> {
        ladder(demand(model))
    }

    /// That of a short calibration that goes before this one.
    pub fn of_pilot(&self) -> Self {
        let tokens = self.tokens.min(Tuning::PILOT_TOKENS);
        Self { tokens, ..Self::default() }
    }

    /// How many of the tokens that no given text fills come from the embedded one.
    pub fn embedded_of(&self, tokens: usize) -> usize {
        if self.writes { tokens / Tuning::EMBEDDED_ONE_IN } else { tokens }
    }

    /// Whether this tensor makes up for earlier errors. An expert's gate and up would fit only its own few tokens.
    pub fn corrects_in(&self, spec: &TensorSpec) -> bool {
        self.corrects && (!spec.is_routed() || spec.place.is_last())
    }

    /// Of coordinate descent, for this tensor.
    pub fn passes_for(&self, spec: &TensorSpec) -> usize {
        if spec.is_routed() { self.passes.min(Tuning::EXPERT_PASSES) } else { self.passes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_count_follows_the_demand_and_the_device() {
        // A toy, SmolLM2-135M, Llama 3 8B, Granite 1B, and a model with 2,048 inputs and 8 of 128 experts.
        let models = [(192, false), (1536, false), (14_336, false), (4096, true), (32_768, true)];
        let tokens =
            |is_on_card| models.map(|(demand, has_experts)| default_tokens(demand, has_experts, is_on_card));
        assert_eq!(tokens(false), [16_384, 40_960, 43_008, 28_672, 98_304]);
        assert_eq!(tokens(true), [131_072, 131_072, 262_144, 131_072, 262_144]);
    }

    #[test]
    fn the_ladder_takes_up_each_step_where_it_begins_to_pay() {
        let first = |demand, has: fn(&Effort) -> bool| ladder(demand).into_iter().find(has).unwrap().tokens;
        assert_eq!([1536, 17_408].map(|demand| first(demand, |effort| effort.writes)), [4096, 4096]);
        assert_eq!([1536, 17_408].map(|demand| first(demand, |effort| effort.corrects)), [4096, 32_768]);
        let trains = |effort: &Effort| effort.trained_tokens > 0;
        assert_eq!([1536, 17_408].map(|demand| first(demand, trains)), [16_384, 32_768]);
    }
}
