//! DeepSeek V4: four residual streams, attention over a window and compressed entries, and experts.

mod attention;
mod config;
mod forward;
mod keys;
mod mixer;
mod tensors;

use denforge_formats::{Container, Metadata, Result, Source, ensure};
use denforge_kernels::{Backend, Gating, STREAMS, padded};

use crate::config::{Config, MAX_HEAD_DIM, check_experts};
use crate::registry::{Build, stage_names};
use crate::rope::{Ramp, STANDARD_RAMP};
use crate::table::layer_of;
use crate::{Arch, Checkpoint, Dimensions, DraftHead, Stage, TensorSpec};
use mixer::Mixer;

/// Layers at this ratio overlap their groups and have an indexer.
const SPARSE_RATIO: usize = 4;
const HEAVY_RATIO: usize = 128;

#[derive(Clone, Copy)]
struct Yarn {
    factor: f32,
    original_context: usize,
    ramp: Ramp,
}

#[derive(Clone, Copy)]
struct Layer {
    /// Tokens to a compressed entry, or zero for a window alone.
    ratio: usize,
    /// SwiGLU's clamp for routed and for shared experts; may be infinite.
    limits: [f32; 2],
}

/// The multi-token prediction block.
struct Draft {
    layer: Layer,
    /// Without one, the model's serves, as in llama.cpp.
    mixer: Option<Mixer>,
}

pub struct DeepSeek4 {
    layers: Vec<Layer>,
    draft: Option<Draft>,
    width: usize,
    vocabulary: usize,
    context: usize,
    epsilon: f32,
    heads: usize,
    head_dim: usize,
    rope_dim: usize,
    query_rank: usize,
    output_groups: usize,
    output_rank: usize,
    window: usize,
    rope_base: f32,
    /// These two apply to every rotation in a layer that compresses.
    compressed_rope_base: f32,
    yarn: Option<Yarn>,
    index_heads: usize,
    index_head_dim: usize,
    index_top_k: usize,
    experts: usize,
    experts_used: usize,
    expert_width: usize,
    shared_experts: usize,
    /// The leading layers, whose experts follow from the token's id.
    hash_layers: usize,
    gating: Gating,
    normalised: bool,
    routed_scale: f32,
    sinkhorn_iterations: usize,
    sinkhorn_epsilon: f32,
}

impl DeepSeek4 {
    fn validated(self) -> Result<Self> {
        check_experts(self.experts, self.experts_used)?;
        for (what, size, limit) in [
            ("the head size", self.head_dim.max(self.index_head_dim), MAX_HEAD_DIM),
            ("the number of heads", self.heads.max(self.index_heads), 4096),
            ("the sliding window", self.window, 1 << 16),
            ("the indexer's top k", self.index_top_k, 1 << 16),
            ("the number of Sinkhorn iterations", self.sinkhorn_iterations, 1000),
        ] {
            ensure!(size <= limit, "{what} is {size}, over the limit of {limit}");
        }
        let rotated = self.rope_dim;
        let indexes = self.layers.iter().any(|layer| layer.ratio == SPARSE_RATIO);
        ensure!(
            rotated > 0
                && rotated.is_multiple_of(2)
                && rotated <= self.head_dim
                && (!indexes || rotated <= self.index_head_dim),
            "{rotated} channels are rotated, which must be even and fit every head"
        );
        let (heads, groups) = (self.heads, self.output_groups);
        ensure!(
            (heads * self.head_dim).is_multiple_of(groups),
            "{heads} heads do not divide into {groups} output groups"
        );
        if let Some(layer) =
            self.layers.iter().find(|layer| ![0, SPARSE_RATIO, HEAVY_RATIO].contains(&layer.ratio))
        {
            denforge_formats::bail!(
                "the compression ratio {} is not implemented, only 0, 4 and 128",
                layer.ratio
            );
        }
        Ok(Self { hash_layers: self.hash_layers.min(self.layers.len()), ..self })
    }
}

impl Arch for DeepSeek4 {
    fn dimensions(&self) -> Dimensions {
        Dimensions { vocabulary: self.vocabulary, context: self.context, stream_width: STREAMS * self.width }
    }

    fn state_floats(&self, tokens: usize) -> usize {
        let compressed = |ratio: usize| match ratio {
            0 => 0,
            SPARSE_RATIO => {
                (tokens / ratio + 8 * ratio) * (padded(self.head_dim) + padded(self.index_head_dim))
            }
            _ => (tokens / ratio + 2 * ratio) * padded(self.head_dim),
        };
        self.layers.iter().map(|layer| self.window * padded(self.head_dim) + compressed(layer.ratio)).sum()
    }

    fn caches_heads(&self) -> bool {
        false
    }

    fn metadata(&self) -> Metadata {
        keys::to_metadata(self, None)
    }

    fn file_metadata(&self) -> Metadata {
        keys::to_metadata(self, self.draft.as_ref())
    }

    fn gguf_obstacle(&self) -> Option<String> {
        let obstacle = if self.gating != Gating::SqrtSoftplus {
            "scoring_func is not sqrtsoftplus, the only one that llama.cpp loads"
        } else if self.yarn.is_some_and(|yarn| yarn.ramp != STANDARD_RAMP) {
            "YaRN's beta_fast and beta_slow are not 32 and 1, which llama.cpp would silently use"
        } else if self.index_head_dim == self.head_dim || !self.index_head_dim.is_multiple_of(64) {
            "index_head_dim must be a multiple of 64 and differ from head_dim, or llama.cpp's rotation of the indexer's keys fails"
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
        let hashed = |layer: usize| name == format!("layers.{layer}.ffn.gate.bias");
        if self.draft.is_some() && name.starts_with(mixer::SOURCE_PREFIX) {
            Some("llama.cpp has no tensor for the draft block's mixer, so the metadata holds it")
        } else if name.starts_with("mtp.") {
            Some("only one draft block is carried, of the kind that has e_proj and h_proj")
        } else {
            (0..self.hash_layers).any(hashed).then_some("hash layers use no router bias")
        }
    }

    fn tolerates(&self, name: &str) -> bool {
        // A further draft block, or the router's bias for image tokens.
        layer_of(name, "blk.").is_some_and(|(layer, _)| layer >= self.layers.len())
            || name.ends_with(".exp_probs_b_vl.bias")
    }
}

impl Build for DeepSeek4 {
    const GGUF_NAME: &str = "deepseek4";
    const CONFIG_NAMES: &[&str] = &["DeepseekV4ForCausalLM", "deepseek_v4"];

    fn respell(name: &str) -> String {
        tensors::released_name(name)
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
