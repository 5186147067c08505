//! What is known of an architecture before any of its hyperparameters.

use std::path::Path;

use denforge_formats::Result;

use crate::config::Config;
use crate::tensors::{DraftNames, Fusion, SourceNames, Stacking};
use crate::vllm::VllmNeeds;

pub struct Family {
    pub gguf_name: &'static str,
    /// Its `architectures` and `model_type` values in config.json.
    pub config_names: &'static [&'static str],
    /// Whether a config that has none of those names is this architecture's all the same.
    pub claims_unnamed: fn(Config) -> bool,
    /// Whether the model looks tokens up by their classes, which only its tokenizer can give.
    pub needs_token_map: fn(Config) -> bool,
    /// Whether llama.cpp has its vocabulary from tokenizer.model, even beside a tokenizer.json.
    pub prefers_sentencepiece: bool,
    /// Where transformers keeps the model under its head. A checkpoint of that part alone lacks it.
    pub base_prefix: &'static str,
    /// Gives a checkpoint's tensor the name that the layers use.
    pub respell: fn(&str) -> String,
    /// Whether a config makes the embedding and the head one tensor.
    pub ties_head: fn(Config) -> Result<bool>,
    pub names: SourceNames,
    pub stacking: fn(Config) -> Result<Stacking>,
    pub fusions: &'static [Fusion],
    pub draft_names: Option<DraftNames>,
    /// The stages of each block.
    pub parts: &'static [Part],
    /// For releases that come with none. It takes the checkpoint's folder.
    pub chat_template: Option<fn(&Path) -> &'static str>,
    pub vllm: VllmNeeds,
}

impl Family {
    pub const fn new(gguf_name: &'static str, config_names: &'static [&'static str]) -> Self {
        Self {
            gguf_name,
            config_names,
            claims_unnamed: |_| false,
            needs_token_map: |_| false,
            prefers_sentencepiece: false,
            base_prefix: "model.",
            respell: str::to_owned,
            ties_head: |config| config.is_set("tie_word_embeddings"),
            names: SourceNames::USUAL,
            stacking: |_| Ok(Stacking::ByRows),
            fusions: &[Fusion::ATTENTION, Fusion::EXPERTS],
            draft_names: None,
            parts: &[Part::Mixer, Part::FeedForward],
            chat_template: None,
            vllm: VllmNeeds::NONE,
        }
    }
}

/// A stage of a block. Two small stages give calibration less to replay than one large one.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Whole,
    /// Attention, or whatever mixes tokens in its place.
    Mixer,
    FeedForward,
}
