//! The seam between models and devices, and the CPU's and CUDA's sides of it.

mod activations;
mod backend;
mod batch;
mod calibration;
mod counts;
pub mod cpu;
pub mod cuda;
mod layers;
mod placement;
mod record;
pub mod rounding;

pub use activations::{Activations, InputRules, Multiplication};
pub use backend::{Backend, Divergence};
pub use batch::{Batch, Run};
pub use calibration::{CrossSum, Parking, Pick};
pub use counts::Counts;
pub use cpu::{Cpu, Isa};
pub use cuda::Cuda;
pub use layers::*;
pub use placement::{ExpertHits, KvFormat, KvType, Offload, Placement, Usage};
