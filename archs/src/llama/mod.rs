//! Llama: grouped-query attention with rotary positions, and a gated feed-forward network.
//!
//! A family that differs in a few details is a [`Variation`], and needs no table or forward pass of its own.

mod config;
mod forward;
mod keys;
mod tensors;
mod variation;

use std::marker::PhantomData;

use denforge_formats::{Container, Metadata, Result, Source};
use denforge_kernels::{Backend, HeadShape};

use crate::config::Config;
use crate::experts::Experts;
use crate::registry::{Build, stage_names};
use crate::rope::RopeConfig;
use crate::{Arch, Checkpoint, Dimensions, Stage, TensorSpec};
pub use variation::{Variation, Windows};

pub type Llama = Varied<variation::Original>;

pub struct Varied<V>(Decoder, PhantomData<V>);

pub struct Decoder {
    pub width: usize,
    pub heads: HeadShape,
    /// The stems of the linear layers that have a bias.
    pub biased: Vec<&'static str>,
    /// One for each layer.
    windows: Windows,
    head_norms: bool,
    /// Of the dense network, or of each expert.
    ffn_width: usize,
    experts: Option<Experts>,
    vocabulary: usize,
    context: usize,
    epsilon: f32,
    rope: RopeConfig,
    /// Whether the embedding serves as the head.
    tied: bool,
}

impl Decoder {
    fn layers(&self) -> usize {
        self.windows.len()
    }
}

impl<V: Variation> Arch for Varied<V> {
    fn dimensions(&self) -> Dimensions {
        Dimensions { vocabulary: self.0.vocabulary, context: self.0.context, stream_width: self.0.width }
    }

    fn state_floats(&self, tokens: usize) -> usize {
        let kept = self.0.windows.iter().map(|window| tokens.min(window.unwrap_or(tokens)));
        2 * self.0.heads.kv_heads * self.0.heads.head_dim * kept.sum::<usize>()
    }

    fn metadata(&self) -> Metadata {
        keys::to_metadata(&self.0, V::GGUF_NAME)
    }

    fn gguf_obstacle(&self) -> Option<String> {
        let Decoder { windows, experts, rope, .. } = &self.0;
        if let Some(window) = windows.iter().flatten().min() {
            return Some(format!(
                "sliding_window is {window}, which llama.cpp would silently ignore past that many tokens (to stay \
                 within them, set max_position_embeddings to {window})"
            ));
        }
        let obstacle = if experts.is_some_and(|experts| !experts.normalised) {
            "norm_topk_prob is false, and llama.cpp would silently normalise"
        } else if rope.divisors.is_some() && V::GGUF_NAME != Llama::GGUF_NAME {
            "its rope scaling needs a table of frequencies, which llama.cpp would refuse to load"
        } else {
            V::gguf_obstacle(&self.0)?
        };
        Some(obstacle.to_owned())
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        tensors::table(&self.0)
    }

    fn stage_names(&self) -> Vec<String> {
        stage_names(self.0.layers(), &[".attn", ".ffn"])
    }

    fn drop_rule(&self, source_name: &str) -> Option<&'static str> {
        match source_name {
            tensors::SOURCE_HEAD if self.0.tied => Some("the head equals the embedding"),
            name if name.ends_with(".rotary_emb.inv_freq") => Some("rope frequencies follow from the config"),
            _ => None,
        }
    }
}

impl<V: Variation> Build for Varied<V> {
    const GGUF_NAME: &str = V::GGUF_NAME;
    const CONFIG_NAMES: &[&str] = V::CONFIG_NAMES;

    fn from_checkpoint(config: Config, checkpoint: &Checkpoint) -> Result<Self> {
        Ok(Self(config::from_checkpoint::<V>(config, checkpoint)?, PhantomData))
    }

    fn from_container(container: &Container) -> Result<Self> {
        Ok(Self(keys::from_container::<V>(container)?, PhantomData))
    }

    fn stage<B: Backend>(&self, index: usize, backend: &B, source: &dyn Source) -> Result<Box<dyn Stage<B>>> {
        forward::stage(&self.0, index, backend, source)
    }
}
