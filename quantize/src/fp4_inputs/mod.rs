//! FP4 activations: which matrices get them, and the channel scales that lower their cost.

mod share;
mod smoothing;
mod survey;

use std::collections::BTreeSet;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::Encoding;

use crate::Choice;
pub use share::{Fp4Costs, ShareCost, Units};
pub use smoothing::Smoothing;

/// The NVFP4 matrices that get FP4 activations.
#[derive(Clone, Debug, PartialEq)]
pub enum Fp4Inputs {
    None,
    Experts,
    All,
    Named(BTreeSet<String>),
}

impl Fp4Inputs {
    /// A draft head is neither calibrated nor gated, so it keeps wider ones.
    pub fn covers(&self, spec: &TensorSpec, choice: &Choice) -> bool {
        let is_multiplied = spec.input().is_some() || spec.role == Role::Head;
        let is_asked = match self {
            Self::None => false,
            Self::Experts => spec.is_routed(),
            Self::All => true,
            Self::Named(names) => names.contains(&spec.name),
        };
        is_asked
            && is_multiplied
            && spec.stage != TensorSpec::DRAFT
            && choice.target.encoding == Encoding::NVFP4
    }
}
