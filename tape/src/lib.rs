//! The backward pass. A [`Tape`] is a backend that has another do each operation, and notes its *adjoint*: the
//! step that turns the gradient of the operation's result into those of its inputs.
//!
//! Products go backward on the device, and everything else on the host. Every sequence must start with its batch.

mod adjoints;
mod backend;
mod operations;
mod recording;

pub use adjoints::products::WeightGradient;
pub use recording::{Gradients, Tape, Variable};
