//! The seam between models and devices, and the CPU's side of it.

mod backend;
pub mod cpu;

pub use backend::{Activations, Backend, Divergence, HeadShape, Rope};
pub use cpu::{Cpu, Isa};
