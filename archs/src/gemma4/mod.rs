//! Gemma 4, dense or with experts: sliding and full attention, with a norm on both sides of every layer.
//!
//! The small models also give each layer an embedding of its own, and their last layers reuse keys and values.

mod attention;
mod config;
mod forward;
mod keys;
mod network;
mod stream;
mod tensors;

use denforge_formats::{Container, Metadata, Result, Source, ensure};
use denforge_kernels::{Backend, HeadShape};

use crate::config::Config;
use crate::experts::Experts;
use crate::registry::{Build, stage_names};
use crate::rope::RopeConfig;
use crate::table::layer_of;
use crate::{Arch, Checkpoint, Dimensions, Stage, TensorSpec, multimodal};

pub struct Gemma4 {
    width: usize,
    layers: Vec<Layer>,
    full: Kind,
    sliding: Kind,
    /// The layers from this one on have no keys and values of their own.
    first_sharer: usize,
    /// The size of each layer's own embedding; may be zero.
    layer_input: usize,
    experts: Option<Experts>,
    vocabulary: usize,
    context: usize,
    epsilon: f32,
    logit_cap: Option<f32>,
    tied: bool,
}

struct Layer {
    slides: bool,
    ffn_width: usize,
}

/// What all full layers have in common, or all sliding ones.
struct Kind {
    heads: HeadShape,
    rope: RopeConfig,
    window: Option<usize>,
    /// Whether one projection gives both keys and values.
    keys_are_values: bool,
}

impl Gemma4 {
    fn kind(&self, layer: usize) -> &Kind {
        if self.layers[layer].slides { &self.sliding } else { &self.full }
    }

    /// The width of a layer's keys, and of its values.
    fn key_width(&self, layer: usize) -> usize {
        self.kind(layer).heads.kv_heads * self.kind(layer).heads.head_dim
    }

    fn sharers(&self) -> std::ops::Range<usize> {
        self.first_sharer..self.layers.len()
    }

    /// The last layer of the same kind that has keys and values of its own.
    fn lender(&self, sharer: usize) -> Option<usize> {
        self.layers[..self.first_sharer].iter().rposition(|layer| layer.slides == self.layers[sharer].slides)
    }

    /// Whether a tensor, given by its layer and the rest of its name, is one of these of a layer that shares.
    fn is_unused(&self, place: Option<(usize, &str)>, stems: &[&str]) -> bool {
        place.is_some_and(|(layer, rest)| {
            self.sharers().contains(&layer) && stems.iter().any(|stem| rest.starts_with(stem))
        })
    }

    fn validated(self) -> Result<Self> {
        ensure!(
            self.sharers().all(|sharer| self.lender(sharer).is_some()),
            "{} layers share keys and values, which leaves some no layer of their kind to take them from; correct \
             the number of shared layers",
            self.sharers().len()
        );
        Ok(self)
    }
}

impl Arch for Gemma4 {
    fn dimensions(&self) -> Dimensions {
        let stream_width = stream::width_before(self, self.layers.len());
        Dimensions { vocabulary: self.vocabulary, context: self.context, stream_width }
    }

    fn state_floats(&self, tokens: usize) -> usize {
        let kept = |layer| 2 * self.key_width(layer) * tokens.min(self.kind(layer).window.unwrap_or(tokens));
        (0..self.layers.len()).map(kept).sum()
    }

    fn metadata(&self) -> Metadata {
        keys::to_metadata(self)
    }

    fn gguf_obstacle(&self) -> Option<String> {
        let assumed = |sharer: usize| self.first_sharer - 1 - usize::from(self.layers[sharer].slides);
        let obstacle = if self.first_sharer < 2 {
            "only one layer has keys and values of its own, and llama.cpp would refuse to load it"
        } else if self.sharers().any(|sharer| self.lender(sharer) != Some(assumed(sharer))) {
            "num_kv_shared_layers does not start after a sliding and a full layer, as llama.cpp assumes"
        } else {
            return None;
        };
        Some(obstacle.to_owned())
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        tensors::table(self)
    }

    fn stage_names(&self) -> Vec<String> {
        stage_names(self.layers.len(), &[".attn", ".ffn"])
    }

    fn drop_rule(&self, name: &str) -> Option<&'static str> {
        let is_unused = self.is_unused(layer_of(name, "model.layers."), &["self_attn.k_", "self_attn.v_"]);
        is_unused
            .then_some("its layer takes keys and values from an earlier one")
            .or(multimodal::drop_rule(name, self.tied))
    }

    fn tolerates(&self, name: &str) -> bool {
        self.is_unused(layer_of(name, "blk."), &["attn_k", "attn_v"])
    }
}

impl Build for Gemma4 {
    const GGUF_NAME: &str = "gemma4";
    const CONFIG_NAMES: &[&str] = &[
        "Gemma4ForConditionalGeneration",
        "Gemma4ForCausalLM",
        "gemma4",
        "gemma4_text",
        "Gemma4UnifiedForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "gemma4_unified",
        "gemma4_unified_text",
    ];

    fn respell(name: &str) -> String {
        multimodal::text_name(name)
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
}
