//! Everything about the output that is known before it is written.

mod calibration;
pub mod compat;
mod estimate;
mod footprint;
pub mod names;
mod notes;
pub mod part;
mod planner;
mod provenance;
pub mod saved;
mod size;

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use denforge_formats::TensorInfo;
use denforge_quantize::{Choice, Recipe, ShareCost};
use serde::Serialize;

pub use calibration::{Amount, Calibration, CalibrationData, CalibrationPlan};
pub use estimate::{CheaperChoice, Estimate, best_within};
pub use footprint::{Fit, Footprint, Serving};
pub use part::Part;
pub use planner::{Draft, Planner, Types};
pub use size::Size;

/// How the values of the types under eight bits are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// From the weights alone.
    Fast,
    /// Calibrated on text.
    Best,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Fast { "fast" } else { "best" })
    }
}

pub struct Plan {
    /// One for each of the model's specs.
    pub choices: Vec<Choice>,
    /// A source file's tensors that the forward pass does not use. They are copied.
    pub(crate) carried: Vec<TensorInfo>,
    /// What the output holds.
    pub tensors: Vec<TensorInfo>,
    /// Each source tensor that is left out, with the rule that allows it.
    pub dropped: Vec<(String, &'static str)>,
    /// `None` where no values have to be chosen.
    pub method: Option<Method>,
    /// What a mix is shown as.
    pub label: Option<Recipe>,
    /// Of the blocks' multiplications, those with FP4 activations.
    pub fp4_share: f64,
    /// What each share would cost. Empty unless that was measured.
    pub fp4_curve: Vec<ShareCost>,
    /// Whether its types were chosen from shapes alone, as in a dry run of a large model.
    pub is_guess: bool,
    /// `None` unless it calibrates on text.
    pub calibration: Option<CalibrationPlan>,
    /// On so many more tokens its block scales are trained.
    pub trained_tokens: usize,
    /// Of the whole job, with any other files.
    pub estimate: Estimate,
    /// The path and the size of the `mmproj` file that goes beside it.
    pub mmproj: Option<(PathBuf, u64)>,
    /// Of the whole model, in llama.cpp.
    pub footprint: Footprint,
    /// The size of the output.
    pub bytes: u64,
    /// An estimate, for the CPU.
    pub peak_memory: u64,
    /// The disk that the job takes beside its outputs while it runs.
    pub scratch_bytes: u64,
    /// How many files it is split into.
    pub shards: usize,
    /// The stages that it holds: all, unless it is a part. The last part has the carried tensors too.
    pub(crate) stages: RangeInclusive<usize>,
}

fn bits_per_weight(bytes: u64, tensors: &[TensorInfo]) -> f64 {
    8.0 * bytes as f64 / tensors.iter().map(TensorInfo::elements).sum::<usize>() as f64
}

impl Plan {
    /// The tensors that get FP4 activations.
    pub(crate) fn names_in_fp4(&self) -> Vec<&str> {
        let in_fp4 = self.choices.iter().filter(|choice| choice.fp4_inputs);
        in_fp4.map(|choice| choice.target.name.as_str()).collect()
    }

    pub fn bits_per_weight(&self) -> f64 {
        bits_per_weight(self.bytes, &self.tensors)
    }
}
