//! Model architectures. Each reads its hyperparameters with `params`, puts its stages together from `layers`,
//! and is listed in `registry`.

mod adapter;
mod architecture;
mod cohere2moe;
mod config;
mod deepseek3;
mod deepseek4;
mod deepseek41;
mod family;
mod gemma3;
mod gemma4;
mod glm4;
mod glm5_next;
mod gpt_oss;
mod hybrids;
mod layers;
mod llama;
mod mamba2;
mod multimodal;
mod muse;
mod params;
mod pass;
mod projector;
mod qwen35;
mod qwen4;
mod registry;
mod stages;
mod tensors;
mod vllm;

pub use adapter::{ADAPTER_CONFIG_FILE, Adapter, AdapterConfig};
pub use architecture::{Architecture, Dimensions};
pub use deepseek4::template::ENCODER_FILE;
pub use denforge_kernels::Batch;
pub use layers::{Channels, DraftHead, Member, Order, Seeds, Side, Stream, Symmetries};
pub use multimodal::TOWER_RULES;
pub use params::overridden_settings;
pub use pass::{
    Disturbance, Few, Flow, Halt, Joins, Memory, Pass, Probes, SavedProducts, Snapshot, Stage, State, Tapped,
};
pub use projector::{PROCESSOR_FILES, Projector, ProjectorTensor};
pub use qwen35::loses_scale_in_den;
pub use tensors::{
    Checkpoint, InputId, Place, ProbeKind, Role, SavedPlace, SavedTensor, TensorSpec, bias_of, block_of,
    name_in_block, transposed,
};
pub use vllm::VllmNeeds;
