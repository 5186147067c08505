//! Qwen3.5, dense or with experts: most layers mix tokens by a gated delta rule, and the rest by gated attention.

mod config;
mod delta_net;
mod forward;
mod keys;
mod sections;
mod tensors;

use denforge_formats::{Container, Metadata, Result, Source, ensure};
use denforge_kernels::{Backend, DeltaShape, HeadShape};

use crate::config::{Config, MAX_HEAD_DIM};
use crate::experts::Experts;
use crate::registry::{Build, stage_names};
use crate::rope::RopeConfig;
use crate::{Arch, Checkpoint, Dimensions, DraftHead, Stage, TensorSpec, multimodal};
use sections::Sections;

pub struct Qwen35 {
    width: usize,
    heads: HeadShape,
    delta: DeltaShape,
    taps: usize,
    /// For each layer, whether it has a delta net in place of attention.
    recurrent: Vec<bool>,
    /// Of the dense network, or else of the shared expert.
    ffn_width: usize,
    experts: Option<Experts>,
    vocabulary: usize,
    context: usize,
    epsilon: f32,
    rope: RopeConfig,
    sections: Sections,
    tied: bool,
    /// Whether there is a multi-token prediction block.
    drafts: bool,
}

impl Qwen35 {
    fn layers(&self) -> usize {
        self.recurrent.len()
    }

    fn validated(self) -> Result<Self> {
        let DeltaShape { key_heads, value_heads, key_dim, value_dim } = self.delta;
        ensure!(
            value_heads.is_multiple_of(key_heads),
            "the delta net's {value_heads} value heads cannot share {key_heads} key heads evenly; correct their numbers"
        );
        ensure!(
            key_dim.max(value_dim) <= MAX_HEAD_DIM,
            "the delta net's heads have {key_dim} and {value_dim} values, over the limit of {MAX_HEAD_DIM}"
        );
        Ok(Self { sections: self.sections.covering(self.rope.dimensions / 2, self.heads.head_dim), ..self })
    }
}

/// Every `interval`th layer has attention.
fn recurrent_layers(layers: usize, interval: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(interval)).collect()
}

impl Arch for Qwen35 {
    fn dimensions(&self) -> Dimensions {
        Dimensions { vocabulary: self.vocabulary, context: self.context, stream_width: self.width }
    }

    fn state_floats(&self, tokens: usize) -> usize {
        let memory = || self.delta.values() * self.delta.key_dim + self.taps * self.delta.channels();
        let cache = || 2 * tokens * self.heads.kv_heads * self.heads.head_dim;
        self.recurrent.iter().map(|&recurrent| if recurrent { memory() } else { cache() }).sum()
    }

    fn metadata(&self) -> Metadata {
        keys::to_metadata(self, false)
    }

    fn file_metadata(&self) -> Metadata {
        keys::to_metadata(self, self.drafts)
    }

    fn gguf_obstacle(&self) -> Option<String> {
        (self.delta.key_dim != self.delta.value_dim).then(|| {
            "linear_value_head_dim differs from linear_key_head_dim, and llama.cpp would refuse to load it".to_owned()
        })
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        tensors::table(self)
    }

    fn stage_names(&self) -> Vec<String> {
        stage_names(self.layers(), &[".attn", ".ffn"])
    }

    fn drop_rule(&self, name: &str) -> Option<&'static str> {
        if name.starts_with("mtp.") {
            return Some("only one draft block is carried, and only with its mtp.fc");
        }
        multimodal::drop_rule(name, self.tied)
    }

    /// A further draft block, or a draft block's own embedding or head.
    fn tolerates(&self, name: &str) -> bool {
        crate::table::layer_of(name, "blk.").is_some_and(|(layer, _)| layer >= self.layers())
    }
}

impl Build for Qwen35 {
    const GGUF_NAME: &str = "qwen35";
    const SPARSE_GGUF_NAME: &str = "qwen35moe";
    const CONFIG_NAMES: &[&str] = &[
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5ForCausalLM",
        "qwen3_5",
        "qwen3_5_text",
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
    ];

    fn respell(name: &str) -> String {
        multimodal::text_name(name).replace("model.mtp.", "mtp.")
    }

    fn from_checkpoint(config: Config, checkpoint: &Checkpoint) -> Result<Self> {
        config::from_checkpoint(config, checkpoint)?.validated()
    }

    fn from_container(container: &Container) -> Result<Self> {
        keys::from_container(container)?.validated()
    }

    fn stage<B: Backend>(&self, index: usize, backend: &B, source: &dyn Source) -> Result<Box<dyn Stage<B>>> {
        forward::stage(self, index, backend, source)
    }

    fn draft_head<B: Backend>(&self, backend: &B, source: &dyn Source) -> Result<DraftHead<B>> {
        forward::draft_head(self, backend, source)
    }
}
