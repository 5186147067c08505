//! Qwen3-MoE: Qwen3 with routed experts in every layer.

use denforge_formats::Result;
use denforge_kernels::Pairing;

use crate::config::Config;
use crate::llama::{Decoder, Variation, Varied, Windows};
use crate::{qwen2, qwen3};

pub type Qwen3Moe = Varied<Differences>;

pub struct Differences;

impl Variation for Differences {
    const GGUF_NAME: &str = "qwen3moe";
    const CONFIG_NAMES: &[&str] = &["Qwen3MoeForCausalLM", "qwen3_moe"];
    const CONTEXT: usize = 32_768;
    const PAIRING: Pairing = Pairing::Halves;
    const HEAD_NORMS: bool = true;
    const SPARSE: bool = true;

    fn biased(config: Config) -> Result<Vec<&'static str>> {
        qwen3::Differences::biased(config)
    }

    fn windows(config: Config, layers: usize) -> Result<Windows> {
        Ok(vec![qwen2::window(config)?; layers])
    }

    fn gguf_obstacle(model: &Decoder) -> Option<&'static str> {
        qwen3::Differences::gguf_obstacle(model)
    }
}
