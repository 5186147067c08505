//! The options for how a model is held while it runs, and for the gates that judge it then.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use denforge_convert::Method;
use denforge_kernels::KvType;

use super::MAX_CONTEXT;
use super::values::{count, one_of, parse_method, parse_non_negative, parse_probability, parse_size};

#[derive(Args)]
#[command(next_help_heading = "Cache and experts")]
pub struct PlacementOptions {
    /// How keys and values are cached: f32, f16, k8v8, k8v4 or nvfp4 [default: f32, or k8v8 for gate]
    #[arg(long, value_name = "TYPE", value_parser = |text: &str| one_of(text, KvType::ALL.to_vec()))]
    pub kv: Option<KvType>,
    /// The newest tokens, which stay in F32 [default: DEN_NVFP4_KV_TAIL, or 1024]
    #[arg(long, value_name = "N", value_parser = count(0..=MAX_CONTEXT))]
    pub kv_tail: Option<usize>,
    /// The first tokens, which stay in F32
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(0..=MAX_CONTEXT))]
    pub kv_sink: usize,
    /// Keep the experts of the first N blocks off the card
    #[arg(long, value_name = "N")]
    pub cpu_moe: Option<usize>,
    /// The most to allocate on the card, such as 20GB; experts that do not fit are kept off it
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub vram: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum GateName {
    /// An F32 cache against --kv; fails if no quantized entry was read
    Kv,
    /// The same from 1024 tokens up, by doubling
    Context,
    /// Logit correlation, perplexity, loops and degenerate output, against --reference
    Coherence,
    /// Retrieval at several depths and lengths, against an F32 cache or --reference
    Needle,
    /// Damages copies of the weights and the cache; passes only if other gates then fail
    Negative,
    /// Two runs give the same bytes and the same logits
    Repro,
    /// The bytes of weights and cache against context length
    Memory,
    /// Decoding against --min-speed or the baseline
    Speed,
    /// Records accuracy and speed, and fails on a drop in accuracy
    Baseline,
    /// Those that apply
    All,
}

#[derive(Args)]
pub struct Gates {
    pub name: GateName,
    /// A GGUF, a .den, a checkpoint folder or a Hugging Face id
    pub file: PathBuf,
    /// What coherence and needle compare with: the source, or a Q8_0 file
    #[arg(long, value_name = "SRC")]
    pub reference: Option<PathBuf>,
    /// The tokenizer for a checkpoint that has none: a Hugging Face id, a folder, a GGUF or a .den
    #[arg(long, value_name = "SRC")]
    pub tokenizer: Option<PathBuf>,
    /// The text, which is repeated if it is too short [default: an embedded one]
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// Tokens to run [default: 8192 for context and memory, else 2048; at most the model's context]
    #[arg(long, value_name = "N", value_parser = count(3..=MAX_CONTEXT))]
    pub ctx: Option<usize>,
    /// Limit on a cache's mean KLD [default: 1e-4 for f16, 0.001 for k8v8, else 0.01]
    #[arg(long, value_name = "X", value_parser = parse_non_negative)]
    pub max_kld: Option<f64>,
    /// Limit on the mean correlation of logits, for coherence
    #[arg(long, value_name = "X", default_value_t = 0.9, value_parser = parse_probability)]
    pub min_correlation: f64,
    /// Limit on perplexity over the reference's, or the baseline's [default: 1.5, or 1.01]
    #[arg(long, value_name = "X", value_parser = parse_non_negative)]
    pub max_perplexity_ratio: Option<f64>,
    /// Limit on weights and cache together, for memory
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_memory: Option<u64>,
    /// The floor for decoding, in tokens a second
    #[arg(long, value_name = "X", value_parser = parse_non_negative)]
    pub min_speed: Option<f64>,
    /// The file of recorded results [default: denforge-baseline.json, except for all]
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// Replace this model's and device's record in the baseline
    #[arg(long)]
    pub update: bool,
    /// How repro quantizes: fast or best
    #[arg(long, default_value = "fast", value_parser = parse_method)]
    pub method: Method,
    /// Write a report, as one page of HTML or as Markdown
    #[arg(long, value_name = "FILE.html|FILE.md")]
    pub report: Vec<PathBuf>,
    /// Replace an existing report
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub placement: PlacementOptions,
}
