//! The ways in which a family may differ from Llama.

use denforge_formats::Result;
use denforge_kernels::Pairing;

use super::Decoder;
use super::tensors::FFN_STEMS;
use crate::config::Config;
use crate::loader::ATTENTION_STEMS;

/// For each layer, how many positions it sees, unless that is all.
pub type Windows = Vec<Option<usize>>;

pub trait Variation: Sync {
    const GGUF_NAME: &str;
    const CONFIG_NAMES: &[&str];
    /// What transformers takes for an absent `max_position_embeddings`.
    const CONTEXT: usize;
    /// The same for `head_dim`, unless it divides the width among the heads.
    const HEAD_DIM: Option<usize> = None;
    /// How llama.cpp rotates. For adjacent pairs, the rows of queries and keys are interleaved.
    const PAIRING: Pairing;
    /// Whether each head's query and key are normalised.
    const HEAD_NORMS: bool = false;
    /// Whether routed experts take the place of every network.
    const SPARSE: bool = false;

    /// The GGUF stems of the linear layers that have a bias.
    fn biased(config: Config) -> Result<Vec<&'static str>>;
    fn windows(config: Config, layers: usize) -> Result<Windows>;
    /// What llama.cpp gets wrong for this family alone.
    fn gguf_obstacle(_model: &Decoder) -> Option<&'static str> {
        None
    }
}

pub struct Original;

impl Variation for Original {
    const GGUF_NAME: &str = "llama";
    const CONFIG_NAMES: &[&str] = &["LlamaForCausalLM", "LLaMAForCausalLM", "llama"];
    const CONTEXT: usize = 2048;
    const PAIRING: Pairing = Pairing::Adjacent;

    fn biased(config: Config) -> Result<Vec<&'static str>> {
        let mut biased = Vec::new();
        for (key, stems) in [("attention_bias", ATTENTION_STEMS.as_slice()), ("mlp_bias", &FFN_STEMS)] {
            if config.flag(key)? == Some(true) {
                biased.extend(stems);
            }
        }
        Ok(biased)
    }

    fn windows(config: Config, layers: usize) -> Result<Windows> {
        config.only("sliding_window", &[]).map(|()| vec![None; layers])
    }
}
