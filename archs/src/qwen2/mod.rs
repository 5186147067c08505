//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.

use denforge_formats::Result;
use denforge_kernels::Pairing;

use crate::config::{Config, SLIDING_KINDS};
use crate::llama::{Decoder, Variation, Varied, Windows};
use crate::mistral;

pub type Qwen2 = Varied<Differences>;

pub struct Differences;

/// The releases give a size and switch it off.
pub fn window(config: Config) -> Result<Option<usize>> {
    if config.flag("use_sliding_window")? == Some(true) { mistral::window(config) } else { Ok(None) }
}

impl Variation for Differences {
    const GGUF_NAME: &str = "qwen2";
    const CONFIG_NAMES: &[&str] = &["Qwen2ForCausalLM", "qwen2"];
    const CONTEXT: usize = 32_768;
    const PAIRING: Pairing = Pairing::Halves;

    fn biased(_: Config) -> Result<Vec<&'static str>> {
        Ok(vec!["attn_q", "attn_k", "attn_v"])
    }

    fn windows(config: Config, layers: usize) -> Result<Windows> {
        let (window, first) = (window(config)?, config.count("max_window_layers")?.unwrap_or(28));
        let sliding = config.per_layer("layer_types", layers, &SLIDING_KINDS)?;
        let sliding = sliding.unwrap_or_else(|| (0..layers).map(|layer| layer >= first).collect());
        Ok(sliding.into_iter().map(|sliding| window.filter(|_| sliding)).collect())
    }

    fn gguf_obstacle(&Decoder { width, heads, .. }: &Decoder) -> Option<&'static str> {
        (heads.heads * heads.head_dim != width)
            .then_some("head_dim is not hidden_size over the heads, and llama.cpp would refuse to load it")
    }
}
