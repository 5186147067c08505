//! The command line.

mod running;

use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};
use denforge_convert::{Format, Method};
use denforge_formats::{ContainerKind, Encoding};
use denforge_kernels::{Activations, Isa, MAX_GUESSES};
use denforge_quantize::parse_type;

pub use running::{GateName, Gates, Holding};

pub const MAX_CONTEXT: u64 = 1 << 24;

/// Turns a Hugging Face checkpoint into a verified NVFP4 file, and runs it.
#[derive(Parser)]
#[command(
    name = "denforge",
    version,
    after_help = "\
Exit codes: 0 passed; 1 a gate or check failed; 2 wrong usage or unusable input; 3 the environment failed.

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
    /// What weights are multiplied with: f32, int8, half, fp4 or fp4-experts [default: the device's fastest for run and bench, else f32]
    #[arg(long, global = true, value_name = "KIND", value_parser = parse_activations, help_heading = "Common options")]
    pub activations: Option<Activations>,
    /// The CPU kernels to use: portable, avx2, avx512 or avx512-vnni [default: the fastest]
    #[arg(long, global = true, value_parser = parse_isa, help_heading = "Common options")]
    isa: Option<Isa>,
}

impl Arguments {
    pub fn isa(&self) -> Isa {
        self.isa.unwrap_or_else(Isa::best)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Device {
    Auto,
    Cpu,
    Cuda(usize),
}

#[derive(Subcommand)]
pub enum Command {
    /// Convert, calibrate, quantize, write and verify
    Quantize(Quantize),
    /// Change the container, with no calibration
    Convert(Convert),
    /// Check a file, and with --reference measure it against its source
    Verify(Verify),
    /// Show a model's metadata and tensors
    Inspect {
        /// A GGUF, a .den, a checkpoint folder or a Hugging Face id
        file: PathBuf,
        /// The tokenizer for a checkpoint that has none: a Hugging Face id, a folder, a GGUF or a .den
        #[arg(long, value_name = "SRC")]
        tokenizer: Option<PathBuf>,
    },
    /// Generate text
    Run(Run),
    /// Measure prefill and decode speed
    Bench(Bench),
    /// Write raw logits for given token ids
    Logits(Logits),
    /// Judge a model as it runs: its cache, its text, its memory and its speed
    Gate(Gates),
    /// Compare every CUDA kernel with the CPU, and measure its speed
    Selftest(Selftest),
}

#[derive(Args)]
pub struct Quantize {
    #[command(flatten)]
    pub convert: Convert,
    /// How values under eight bits are chosen: best (calibrated) or fast (no data)
    #[arg(long, default_value = "best", value_parser = parse_method)]
    pub method: Method,
    /// A calibration text to mix with the one that the model writes, or a llama.cpp importance matrix
    #[arg(long, value_name = "FILE")]
    pub calib: Option<PathBuf>,
    /// Calibration tokens [default: 32768 up to a billion parameters, else 16384]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 22))]
    pub calib_tokens: Option<usize>,
    /// Pick each matrix's type for the least KLD within this size, such as 4.2GB or 900MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "bits")]
    pub target_size: Option<u64>,
    /// The same, with the size in bits for each weight
    #[arg(long, value_name = "X", value_parser = parse_non_negative)]
    pub bits: Option<f64>,
}

#[derive(Args)]
pub struct Convert {
    /// A Hugging Face id (org/name[@revision]), a checkpoint folder, a GGUF or a .den
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// The file to write, ending in .gguf or .den
    #[arg(short, long, value_name = "OUT")]
    pub output: PathBuf,
    /// gguf, den, or compressed-tensors, which makes OUT a folder [default: by OUT's extension]
    #[arg(long, value_parser = parse_format)]
    pub format: Option<Format>,
    /// Write only what Den's own loader reads: a Qwen3.5 .den with no extension, and a .vocab.gguf beside it
    #[arg(long, conflicts_with = "format")]
    pub den_compat: bool,
    /// The tokenizer for a checkpoint that has none: a Hugging Face id, a folder, a GGUF or a .den
    #[arg(long, value_name = "SRC")]
    pub tokenizer: Option<PathBuf>,
    /// nvfp4, f32, f16, bf16, q8_0, q6_k, q5_k, q5_0, q4_k, iq4_nl or iq4_xs [default: nvfp4 for quantize, the source's for convert]
    #[arg(long = "type", value_name = "TYPE", value_parser = parse_type)]
    pub encoding: Option<Encoding>,
    /// The type of matrices whose GGUF name matches; may be repeated, and the first match wins
    #[arg(long, value_name = "REGEX=TYPE")]
    pub tensor_type: Vec<String>,
    /// Take each matrix's type from a saved plan
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
    /// Save each matrix's type as JSON, to edit and replay with --plan
    #[arg(long, value_name = "FILE")]
    pub save_plan: Option<PathBuf>,
    /// Skip the KLD gate; the structure is still checked
    #[arg(long)]
    pub no_verify: bool,
    /// Show the plan and write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Replace an existing output
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub gate: Gate,
}

#[derive(Args)]
pub struct Gate {
    /// Evaluation text [default: an embedded one]
    #[arg(long, value_name = "FILE", help_heading = "Gate")]
    pub text: Option<PathBuf>,
    /// Tokens in a window, of which the second half is scored [default: 512]
    #[arg(long, value_name = "N", value_parser = count(3..=MAX_CONTEXT), help_heading = "Gate")]
    pub ctx: Option<usize>,
    /// The most windows to score [default: the whole text]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 32), help_heading = "Gate")]
    pub windows: Option<usize>,
    /// Limit on the mean KLD [default: 1e-4 for 16 bits and more, 0.02 for 8, 0.5 below]
    #[arg(long, value_name = "X", value_parser = parse_non_negative, help_heading = "Gate")]
    pub max_kld: Option<f64>,
    /// Write a report, as one page of HTML or as Markdown
    #[arg(long, value_name = "FILE.html|FILE.md", help_heading = "Gate")]
    pub report: Option<PathBuf>,
}

#[derive(Args)]
pub struct Verify {
    /// GGUF or .den files, or quantized checkpoint folders; several share one pass of the reference
    #[arg(value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
    /// Replace an existing report
    #[arg(long)]
    pub force: bool,
    /// The source: a Hugging Face id, a checkpoint folder, a GGUF or a .den
    #[arg(long, value_name = "SRC")]
    pub reference: Option<PathBuf>,
    /// The tokenizer for a checkpoint that has none: a Hugging Face id, a folder, a GGUF or a .den
    #[arg(long, value_name = "SRC", requires = "reference")]
    pub tokenizer: Option<PathBuf>,

    #[command(flatten)]
    pub gate: Gate,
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
    /// Temperature; 0 always takes the likeliest token
    #[arg(long, value_name = "X", default_value_t = 0.6, value_parser = parse_non_negative)]
    pub temp: f64,
    /// Draw only from the likeliest tokens that together have this probability
    #[arg(long, value_name = "X", default_value_t = 0.9, value_parser = parse_probability)]
    pub top_p: f64,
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
    pub holding: Holding,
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
    pub holding: Holding,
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
    /// Feed one token at a time, as generation does
    #[arg(long)]
    pub token_by_token: bool,
    /// Write the draft head's logits; it has none for the first token of a window
    #[arg(long, conflicts_with = "token_by_token")]
    pub draft_head: bool,
    #[command(flatten)]
    pub holding: Holding,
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

fn count(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

fn one_of<T: ToString>(text: &str, options: Vec<T>) -> Result<T, String> {
    let names: Vec<String> = options.iter().map(T::to_string).collect();
    let found = options.into_iter().find(|option| option.to_string().eq_ignore_ascii_case(text));
    found.ok_or_else(|| format!("use one of {}", names.join(", ")))
}

fn parse_activations(text: &str) -> Result<Activations, String> {
    one_of(text, Activations::ALL.to_vec())
}

fn parse_method(text: &str) -> Result<Method, String> {
    one_of(text, vec![Method::Best, Method::Fast])
}

fn parse_isa(text: &str) -> Result<Isa, String> {
    one_of(text, Isa::available()).map_err(|hint| format!("on this processor, {hint}"))
}

fn parse_device(text: &str) -> Result<Device, &'static str> {
    match text {
        "auto" => Ok(Device::Auto),
        "cpu" => Ok(Device::Cpu),
        "cuda" => Ok(Device::Cuda(0)),
        _ => text
            .strip_prefix("cuda:")
            .and_then(|index| index.parse().ok())
            .map(Device::Cuda)
            .ok_or("use auto, cpu or cuda[:N]"),
    }
}

fn parse_format(text: &str) -> Result<Format, &'static str> {
    match text {
        "gguf" => Ok(Format::Container(ContainerKind::Gguf)),
        "den" => Ok(Format::Container(ContainerKind::Den)),
        "compressed-tensors" => Ok(Format::CompressedTensors),
        _ => Err("use gguf, den or compressed-tensors"),
    }
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let text = text.to_ascii_lowercase();
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let unit = text[number.len()..].strip_suffix('b').unwrap_or(&text[number.len()..]);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000.0_f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| (number * base.powi(power as i32)).round());
    bytes
        .filter(|bytes| (1.0..1e18).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or("use bytes, or a size such as 4.2GB or 900MiB")
}

fn parse_non_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..1e30).contains(number)).ok_or("use a number that is zero or more")
}

fn parse_probability(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..=1.0).contains(number)).ok_or("use a number from 0 to 1")
}
