//! Model architectures. Each reads its hyperparameters with `params`, puts its stages together from `layers`,
//! and is listed in `registry`.

mod architecture;
mod cohere2moe;
mod config;
mod deepseek4;
mod family;
mod gemma4;
mod layers;
mod llama;
mod mamba2;
mod multimodal;
mod params;
mod pass;
mod qwen35;
mod registry;
mod stages;
mod tensors;

pub use architecture::{Architecture, Dimensions};
pub use denforge_kernels::Batch;
pub use layers::{DraftHead, Seeds};
pub use pass::{Few, Flow, Halt, Joins, Pass, Probes, SavedProducts, Snapshot, Stage, State, Tapped};
pub use tensors::{Checkpoint, Role, TensorSpec};
