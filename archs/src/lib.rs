//! Model architectures. Each has a folder with its config, its tensor table and its forward pass,
//! and one line in the registry below.

mod blocks;
mod checkpoint;
mod config;
mod draft;
mod experts;
mod fused;
mod journal;
mod keys;
mod loader;
mod multimodal;
mod pass;
mod probes;
mod registry;
mod rope;
mod state;
mod table;
mod transposition;

pub use checkpoint::Checkpoint;
pub use denforge_kernels::Batch;
pub use draft::{DraftHead, Seeds};
pub use journal::Journal;
pub use pass::{Flow, Halt, Pass, Stage, Tapped};
pub use probes::Probes;
pub use registry::{Arch, Dimensions};
pub use state::{Few, Snapshot, State};
pub use table::{Role, TensorSpec};

// rustfmt does not see modules that a macro declares: run `cargo fmt -- archs/src/*/mod.rs`.
registry::architectures! {
    llama::Llama,
    cohere2moe::Cohere2Moe,
    deepseek4::DeepSeek4,
    mamba2::Mamba2,
    mistral::Mistral,
    qwen2::Qwen2,
    qwen3::Qwen3,
    qwen3moe::Qwen3Moe,
    qwen35::Qwen35,
    gemma4::Gemma4,
}
