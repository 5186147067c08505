//! FP4 activations: which matrices get them, and the channel scales that lower their cost.

mod share;
mod smoothing;
mod survey;

pub use share::{Fp4Costs, ShareCost, Units};
pub use smoothing::Smoothing;
pub use survey::surveyed_windows;
