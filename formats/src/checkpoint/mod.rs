//! The weights of Hugging Face checkpoints.

mod pytorch;
pub mod safetensors;
