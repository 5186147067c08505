//! Llama: grouped-query attention with rotary positions, and a gated feed-forward network.

mod config;
mod forward;
mod tensors;

use denforge_formats::{Container, Metadata, Result, Source};
use denforge_kernels::{Backend, HeadShape};

use crate::config::Config;
use crate::registry::{Build, stage_names};
use crate::rope::RopeConfig;
use crate::{Arch, Checkpoint, Dimensions, Stage, TensorSpec};

pub struct Llama {
    layers: usize,
    width: usize,
    ffn_width: usize,
    heads: HeadShape,
    vocabulary: usize,
    context: usize,
    epsilon: f32,
    rope: RopeConfig,
    /// Whether the embedding serves as the head.
    tied: bool,
    /// The stems of the linear layers that have a bias.
    biased: Vec<&'static str>,
}

impl Arch for Llama {
    fn dimensions(&self) -> Dimensions {
        Dimensions { vocabulary: self.vocabulary, context: self.context, stream_width: self.width }
    }

    fn state_floats(&self, tokens: usize) -> usize {
        2 * tokens * self.layers * self.heads.kv_heads * self.heads.head_dim
    }

    fn metadata(&self) -> Metadata {
        config::to_metadata(self)
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        tensors::table(self)
    }

    fn stage_names(&self) -> Vec<String> {
        stage_names(self.layers, &[".attn", ".ffn"])
    }

    fn drop_rule(&self, source_name: &str) -> Option<&'static str> {
        match source_name {
            tensors::SOURCE_HEAD if self.tied => Some("the head equals the embedding"),
            name if name.ends_with(".rotary_emb.inv_freq") => Some("rope frequencies follow from the config"),
            _ => None,
        }
    }
}

impl Build for Llama {
    const GGUF_NAME: &str = "llama";
    const CONFIG_NAMES: &[&str] = &["LlamaForCausalLM", "LLaMAForCausalLM", "llama"];

    fn from_checkpoint(config: Config, checkpoint: &Checkpoint) -> Result<Self> {
        config::from_checkpoint(config, checkpoint)
    }

    fn from_container(container: &Container) -> Result<Self> {
        config::from_container(container)
    }

    fn stage<B: Backend>(&self, index: usize, backend: &B, source: &dyn Source) -> Result<Box<dyn Stage<B>>> {
        forward::stage(self, index, backend, source)
    }
}
