//! Model architectures. Each has a folder with its config, its tensor table and its forward pass,
//! and one line in the registry below.

mod blocks;
mod config;
mod pass;
mod registry;
mod rope;
mod table;

pub use pass::{Batch, Flow, Halt, Pass, Stage, State, Tapped};
pub use registry::{Arch, Dimensions};
pub use table::{Origin, Role, TensorSpec};

mod llama;

registry::architectures! {
    llama::Llama,
}
