//! The phases of a job, and what each costs. A plan and a finished job are described alike.

use denforge_kernels::Counts;
use serde::Serialize;

/// A kind of work. A job may come back to it many times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Phase {
    /// Downloading, opening and planning.
    Preparing,
    /// Reading the source for its checksums and for damage.
    Checking,
    /// Finding what matters for a mix or for FP4 activations.
    Measuring,
    /// The model writes its calibration text.
    Sampling,
    /// Calibration's forward passes, with the work that it saves for a later run.
    Passes,
    /// Summing the inputs of dense layers.
    Sums,
    /// Factoring and rounding, and summing the inputs of experts.
    Solving,
    /// Training the block scales, with the text that the model writes for that.
    Training,
    /// The tensors that are not calibrated, and moving the output into place.
    Writing,
    /// Checking a file and comparing its tensors with the source's.
    Comparing,
    /// Measuring the KLD.
    Scoring,
    /// The source and the files answer prompts.
    Answering,
}

/// What one phase costs in all.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct PhaseCost {
    /// Which it is.
    pub name: Phase,
    /// A card works behind its host, so its time shows in the phase that waits for it.
    pub seconds: f64,
    /// `None` on the CPU.
    pub counts: Option<Counts>,
}

/// What a job costs.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Costs {
    /// In the order of [`Phase`], without those that the job skips.
    pub phases: Vec<PhaseCost>,
    /// Of all phases. `None` on the CPU.
    pub counts: Option<Counts>,
}

impl Costs {
    #[doc(hidden)]
    pub fn add(&mut self, name: Phase, seconds: f64, counts: Option<Counts>) {
        let index = self.phases.partition_point(|phase| phase.name < name);
        if self.phases.get(index).is_none_or(|phase| phase.name != name) {
            self.phases.insert(index, PhaseCost { name, seconds: 0.0, counts: None });
        }
        let phase = &mut self.phases[index];
        phase.seconds += seconds;
        if let Some(counts) = counts {
            *phase.counts.get_or_insert_default() += counts;
            *self.counts.get_or_insert_default() += counts;
        }
    }

    /// Of all phases.
    pub fn seconds(&self) -> f64 {
        self.phases.iter().map(|phase| phase.seconds).sum()
    }
}
