//! Cohere2-MoE: attention and experts side by side under one norm, mostly with a sliding window.

mod config;
mod forward;
mod keys;
mod tensors;

use denforge_formats::{Container, Metadata, Result, Source, ensure};
use denforge_kernels::{Backend, Gating, HeadShape};

use crate::config::{Config, check_experts};
use crate::registry::{Build, stage_names};
use crate::rope::RopeConfig;
use crate::{Arch, Checkpoint, Dimensions, DraftHead, Stage, TensorSpec};

pub struct Cohere2Moe {
    width: usize,
    heads: HeadShape,
    vocabulary: usize,
    context: usize,
    epsilon: f32,
    /// LayerNorm, as opposed to RMSNorm.
    centred: bool,
    rope: RopeConfig,
    window: usize,
    /// One for each layer.
    sliding: Vec<bool>,
    dense_layers: usize,
    dense_width: usize,
    /// Whether dense layers have positions even without a window.
    dense_rope: bool,
    experts: usize,
    experts_used: usize,
    expert_width: usize,
    shared_experts: usize,
    /// Whether routed and shared experts are averaged, as opposed to summed.
    averaged: bool,
    gating: Gating,
    normalised: bool,
    routed_scale: f32,
    logit_scale: f32,
    tied: bool,
    /// For each multi-token prediction block, which of [`tensors::OPTIONAL_DRAFT`] it has.
    drafts: Vec<[bool; 3]>,
}

impl Cohere2Moe {
    fn layers(&self) -> usize {
        self.sliding.len()
    }

    /// Settings that change nothing take one value, so that equal models have equal keys.
    fn validated(mut self) -> Result<Self> {
        check_experts(self.experts, self.experts_used)?;
        ensure!(self.dense_layers <= self.layers(), "there are more dense layers than layers");
        if self.dense_layers == 0 {
            self.dense_width = self.expert_width;
        }
        self.dense_rope |= self.sliding[..self.dense_layers].iter().all(|&sliding| sliding);
        self.averaged |= self.shared_experts == 0;
        Ok(self)
    }
}

impl Arch for Cohere2Moe {
    fn dimensions(&self) -> Dimensions {
        Dimensions { vocabulary: self.vocabulary, context: self.context, stream_width: self.width }
    }

    fn state_floats(&self, tokens: usize) -> usize {
        let kept = self.sliding.iter().map(|&sliding| if sliding { tokens.min(self.window) } else { tokens });
        2 * self.heads.kv_heads * self.heads.head_dim * kept.sum::<usize>()
    }

    fn metadata(&self) -> Metadata {
        keys::to_metadata(self, 0)
    }

    fn file_metadata(&self) -> Metadata {
        keys::to_metadata(self, self.drafts.len())
    }

    fn gguf_obstacle(&self) -> Option<String> {
        let obstacle = if !self.dense_rope {
            "prefix_dense_sliding_window_pattern is not 1, so full dense layers have no positions, and llama.cpp \
             would silently give them some"
        } else if !self.averaged {
            "shared_expert_combination_strategy is \"sum\", and llama.cpp would silently average"
        } else {
            return None;
        };
        Some(obstacle.to_owned())
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        tensors::table(self)
    }

    fn stage_names(&self) -> Vec<String> {
        stage_names(self.layers(), &[""])
    }

    fn drop_rule(&self, name: &str) -> Option<&'static str> {
        match name {
            tensors::SOURCE_HEAD if self.tied => Some("the head equals the embedding"),
            name if name.ends_with(".bias") => Some("the bias is all zeros"),
            name if name.ends_with(".rotary_emb.inv_freq") => Some("rope frequencies follow from the config"),
            _ => None,
        }
    }
}

impl Build for Cohere2Moe {
    const GGUF_NAME: &str = "cohere2moe";
    const CONFIG_NAMES: &[&str] = &["Cohere2MoeForCausalLM", "cohere2_moe"];

    fn respell(name: &str) -> String {
        name.replace(".nextn.", ".").replace(".shared_head_", ".shared_head.")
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
