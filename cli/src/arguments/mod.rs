//! The command line.

mod files;
mod running;
mod values;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use denforge_convert::public;
use denforge_kernels::{Activations, Isa, MAX_GUESSES};

use crate::device::{Device, Machine};
pub use files::{Convert, Diff, Edit, Gate, Merge, Quantize, Verify};
pub use running::{GateName, Gates, PlacementOptions};
use values::{count, parse_activations, parse_device, parse_isa, parse_non_negative, parse_probability};

pub const MAX_CONTEXT: u64 = 1 << 24;

/// Turns a Hugging Face checkpoint into a verified, quantized file, and runs it.
#[derive(Parser)]
#[command(
    name = "denforge",
    version,
    after_help = "\
Exit codes: 0 passed; 1 a check failed; 2 wrong usage or unusable input; 3 the environment failed.

Example: denforge quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf"
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON object on stdout
    #[arg(long, global = true, help_heading = "Common options")]
    pub json: bool,
    /// auto, cpu or cuda[:N]
    #[arg(long, global = true, default_value = "auto", value_parser = parse_device, help_heading = "Common options")]
    pub device: Device,
    /// [default: one for each core]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024), help_heading = "Common options")]
    pub threads: Option<u16>,
    /// What weights are multiplied with: f32, int8, half, fp4 or fp4-experts [default: fp4 where a file marks it, and elsewhere the device's fastest for run and bench, or else f32]
    #[arg(long, global = true, value_name = "KIND", value_parser = parse_activations, help_heading = "Common options")]
    pub activations: Option<Activations>,
    /// The CPU kernels to use: portable, avx2, avx512 or avx512-vnni [default: the fastest]
    #[arg(long, global = true, value_parser = parse_isa, help_heading = "Common options")]
    isa: Option<Isa>,
}

impl Arguments {
    pub fn machine(&self) -> Machine {
        let threads = self.threads.map(usize::from);
        Machine { device: self.device, threads, activations: self.activations, isa: self.isa }
    }
}

/// For a report, as a shell would take it.
pub fn command_line() -> String {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let words: Vec<_> = public::arguments(&words).iter().map(|word| crate::text::quoted(word)).collect();
    format!("denforge {}", words.join(" "))
}

#[derive(Subcommand)]
pub enum Command {
    /// Convert, calibrate, quantize, write and verify
    #[command(
        after_help = "Examples:\n  denforge quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf\n  denforge quantize ./checkpoint -o big.gguf --method fast --max-memory 8GB --split-size 48GB"
    )]
    Quantize(Box<Quantize>),
    /// Turn a Hugging Face checkpoint into a GGUF or a .den, or one of those into the other, with no calibration
    #[command(
        after_help = "Examples:\n  denforge convert ./checkpoint -o model.gguf\n  denforge convert model.gguf -o model.den"
    )]
    Convert(Convert),
    /// Check a file, and with --reference measure it against its source
    #[command(
        after_help = "Examples:\n  denforge verify model.gguf\n  denforge verify a.gguf b.gguf --reference ./checkpoint --report both.html"
    )]
    Verify(Verify),
    /// Join the files that --part made, and verify the whole
    #[command(
        after_help = "Examples:\n  denforge quantize ./checkpoint -o 1.gguf --part 1/2\n  denforge quantize ./checkpoint -o 2.gguf --part 2/2\n  denforge merge 1.gguf 2.gguf -o model.gguf"
    )]
    Merge(Merge),
    /// Change a chat template, the stop tokens or other metadata; the tensors keep their bytes
    #[command(
        after_help = "Examples:\n  denforge edit model.gguf --chat-template fixed.jinja\n  denforge edit model.gguf --stop-token \"<|im_end|>\" --set general.name=Smol -o new.gguf"
    )]
    Edit(Edit),
    /// List what differs between two files, or write only that
    #[command(
        after_help = "Examples:\n  denforge diff v1.den v2.den\n  denforge diff v1.den v2.den -o update.den"
    )]
    Diff(Diff),
    /// Show a model's metadata and tensors
    #[command(after_help = "Examples:\n  denforge inspect model.gguf --json")]
    Inspect {
        /// A GGUF, a .den, a checkpoint folder or a Hugging Face id
        file: PathBuf,
        /// The tokenizer for a checkpoint that has none: a Hugging Face id, a folder, a GGUF or a .den
        #[arg(long, value_name = "SRC")]
        tokenizer: Option<PathBuf>,
    },
    /// Generate text
    #[command(
        after_help = "Examples:\n  denforge run model.gguf --chat -p \"What is the capital of France?\""
    )]
    Run(Run),
    /// Measure prefill and decode speed
    #[command(after_help = "Examples:\n  denforge bench model.gguf --depth 4096 --kv k8v8")]
    Bench(Bench),
    /// Write raw logits for given token ids
    #[command(after_help = "Examples:\n  denforge logits model.gguf --tokens ids.i32 -o logits.f32")]
    Logits(Logits),
    /// Test a model as it runs: its cache, its text, its memory and its speed
    #[command(
        after_help = "Examples:\n  denforge gate kv model.gguf --kv nvfp4\n  denforge gate all model.gguf --reference ./checkpoint --report gates.html"
    )]
    Gate(Gates),
    /// Compare every CUDA kernel with the CPU, and measure its speed
    #[command(after_help = "Examples:\n  denforge selftest --quick")]
    Selftest(Selftest),
    /// Print the completions for a shell
    #[command(
        after_help = "Examples:\n  denforge completions bash > ~/.local/share/bash-completion/completions/denforge"
    )]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Run {
    /// A GGUF, a .den, a checkpoint folder or a Hugging Face id
    pub file: PathBuf,
    /// The tokenizer for a checkpoint that has none: a Hugging Face id, a folder, a GGUF or a .den
    #[arg(long, value_name = "SRC")]
    pub tokenizer: Option<PathBuf>,
    /// The text to continue, or with --chat the user's message
    #[arg(short, long, default_value = "", hide_default_value = true, allow_hyphen_values = true)]
    pub prompt: String,
    /// The most tokens to generate
    #[arg(short = 'n', value_name = "N", default_value_t = 128)]
    pub tokens: usize,
    /// Temperature; 0 always takes the likeliest token [default: the model's, or 0.6]
    #[arg(long, value_name = "X", value_parser = parse_non_negative)]
    pub temp: Option<f64>,
    /// Draw only from so many of the likeliest tokens; 0 is all [default: the model's, or 0]
    #[arg(long, value_name = "N")]
    pub top_k: Option<usize>,
    /// Draw only from the likeliest tokens that together have this probability [default: the model's, or 0.9]
    #[arg(long, value_name = "X", value_parser = parse_probability)]
    pub top_p: Option<f64>,
    /// Draw no token with under this share of the likeliest one's probability [default: the model's, or 0]
    #[arg(long, value_name = "X", value_parser = parse_probability)]
    pub min_p: Option<f64>,
    /// Make recent tokens less likely; 1 is off [default: the model's, or 1]
    #[arg(long, value_name = "X", value_parser = parse_non_negative)]
    pub repeat_penalty: Option<f64>,
    /// The same seed gives the same text
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Wrap the prompt in the model's chat template
    #[arg(long)]
    pub chat: bool,
    /// Guess up to N tokens ahead with the model's draft head or --draft-model, and check them in one pass; the text stays the same [default: 0, or 4 with --draft-model]
    #[arg(long, value_name = "N", value_parser = count(0..=MAX_GUESSES as u64))]
    pub draft: Option<usize>,
    /// A smaller model with the same tokenizer, to guess with
    #[arg(long, value_name = "FILE")]
    pub draft_model: Option<PathBuf>,
    /// The most tokens in all; the cache takes memory only as they come [default: the model's context]
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_CONTEXT))]
    pub ctx: Option<usize>,
    #[command(flatten)]
    pub placement: PlacementOptions,
}

#[derive(Args)]
pub struct Bench {
    /// A GGUF, a .den, a checkpoint folder or a Hugging Face id
    pub file: PathBuf,
    /// Timed runs to average, after one warm-up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count(1..=1000))]
    pub repetitions: usize,
    /// Tokens in the cache before each timed run
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count(0..=MAX_CONTEXT))]
    pub depth: usize,
    #[command(flatten)]
    pub placement: PlacementOptions,
}

#[derive(Args)]
pub struct Logits {
    /// A Hugging Face id, a checkpoint folder, a GGUF or a .den
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// Token ids, as raw little-endian int32
    #[arg(long, value_name = "IDS.i32")]
    pub tokens: PathBuf,
    /// Tokens in a window; each window starts from an empty state
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count(1..=MAX_CONTEXT))]
    pub ctx: usize,
    /// One row of raw float32 logits for each token
    #[arg(short, long, value_name = "OUT.f32")]
    pub output: PathBuf,
    /// Replace an existing output
    #[arg(long)]
    pub force: bool,
    /// Feed one token at a time, as generation does
    #[arg(long)]
    pub token_by_token: bool,
    /// Write the draft head's logits; it has none for the first token of a window
    #[arg(long, conflicts_with = "token_by_token")]
    pub draft_head: bool,
    #[command(flatten)]
    pub placement: PlacementOptions,
}

#[derive(Args)]
pub struct Selftest {
    /// Run only the checks whose names contain this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub only: String,
    /// Leave out the large shapes, which are the timed ones
    #[arg(long)]
    pub quick: bool,
}
