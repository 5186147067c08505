//! Qwen3: Llama with a norm on each head's query and key.

use denforge_formats::Result;
use denforge_kernels::Pairing;

use crate::config::Config;
use crate::llama::{Decoder, Variation, Varied, Windows};
use crate::loader::ATTENTION_STEMS;
use crate::qwen2;

pub type Qwen3 = Varied<Differences>;

pub struct Differences;

impl Variation for Differences {
    const GGUF_NAME: &str = "qwen3";
    const CONFIG_NAMES: &[&str] = &["Qwen3ForCausalLM", "qwen3"];
    const CONTEXT: usize = 32_768;
    const HEAD_DIM: Option<usize> = Some(128);
    const PAIRING: Pairing = Pairing::Halves;
    const HEAD_NORMS: bool = true;

    fn biased(config: Config) -> Result<Vec<&'static str>> {
        Ok(if config.flag("attention_bias")? == Some(true) { ATTENTION_STEMS.to_vec() } else { Vec::new() })
    }

    fn windows(config: Config, layers: usize) -> Result<Windows> {
        qwen2::Differences::windows(config, layers)
    }

    fn gguf_obstacle(model: &Decoder) -> Option<&'static str> {
        model
            .biased
            .contains(&"attn_output")
            .then_some("attention_bias is true, and llama.cpp has no place for the output's bias")
    }
}
