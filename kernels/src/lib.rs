//! The seam between models and devices, and the CPU's side of it.

mod backend;
mod batch;
pub mod cpu;
mod layers;

pub use backend::{Activations, Backend, Divergence};
pub use batch::{Batch, Run};
pub use cpu::{Cpu, Isa};
pub use layers::*;
