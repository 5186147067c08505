//! Mistral: Llama with an optional sliding window. Its files are Llama's.

use denforge_formats::Result;
use denforge_kernels::Pairing;

use crate::config::Config;
use crate::llama::{Variation, Varied, Windows};

pub type Mistral = Varied<Differences>;

pub struct Differences;

/// As in transformers, a window that is `null` is none, and one that is absent has this size.
const DEFAULT_WINDOW: usize = 4096;

pub fn window(config: Config) -> Result<Option<usize>> {
    if config.mentions("sliding_window") { config.size("sliding_window") } else { Ok(Some(DEFAULT_WINDOW)) }
}

impl Variation for Differences {
    const GGUF_NAME: &str = "llama";
    const CONFIG_NAMES: &[&str] = &["MistralForCausalLM", "mistral"];
    const CONTEXT: usize = 131_072;
    const PAIRING: Pairing = Pairing::Adjacent;

    fn biased(_: Config) -> Result<Vec<&'static str>> {
        Ok(Vec::new())
    }

    fn windows(config: Config, layers: usize) -> Result<Windows> {
        // transformers takes such a config for Ministral, or ignores the key, by how it is loaded.
        config.only("layer_types", &[])?;
        Ok(vec![window(config)?; layers])
    }
}
