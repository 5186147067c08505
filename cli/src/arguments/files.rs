//! The options of the commands that write and judge files.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use denforge_convert::{Format, GateOptions, Method, Mmproj, Part};

use super::MAX_CONTEXT;
use super::values::{
    Fits, Sizes, TypeName, count, parse_fits, parse_format, parse_method, parse_mmproj, parse_non_negative,
    parse_part, parse_probability, parse_size, parse_sizes, parse_tensor_type, parse_time, parse_type_name,
};
use crate::library::Type;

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
    /// Calibration tokens [default: by the model's widths and the device]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 22))]
    pub calib_tokens: Option<usize>,
    /// Then train the block scales of K and IQ types on so many more tokens, or 0 for none [default: 49152 on a GPU without --calib-tokens, or else 0]
    #[arg(long, value_name = "N", value_parser = count(0..=1 << 22))]
    pub train_tokens: Option<usize>,
    /// Calibrate as well as lets the whole job end within this time on this machine, such as 90s, 45m or 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub time: Option<Duration>,
    /// Pick each matrix's type for the least KLD within this size, such as 4.2GB or 900MiB; a list makes a file for each
    #[arg(long, value_name = "SIZE,...", value_parser = parse_sizes, conflicts_with = "bits")]
    pub target_size: Option<Sizes>,
    /// The same, with the size in bits for each weight
    #[arg(long, value_name = "X,...", value_parser = parse_non_negative, value_delimiter = ',')]
    pub bits: Vec<f64>,
    /// The best file that llama.cpp runs in this memory, such as 16GB; with 16GB+64GB, routed experts go to the host
    #[arg(long, value_name = "MEMORY,...", value_parser = parse_fits, conflicts_with_all = ["bits", "target_size"])]
    pub fit: Option<Fits>,
    /// The tokens that llama.cpp is to have room for, in --fit and in the plan [default: 8192]
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_CONTEXT))]
    pub context: Option<usize>,
    /// Also save an importance matrix of the calibration text, for llama.cpp's tools
    #[arg(long, value_name = "FILE")]
    pub save_imatrix: Option<PathBuf>,
    /// Give FP4 activations to the layers where they cost least, up to at least this share of the multiplications
    #[arg(long, value_name = "X", value_parser = parse_probability)]
    pub fp4_share: Option<f64>,
    /// Take a --type of under four bits, such as q2_k, for every matrix, and not as the size of a mix
    #[arg(long)]
    pub pure: bool,
}

#[derive(Args)]
pub struct Convert {
    /// A Hugging Face id (org/name[@revision]), the folder of a checkpoint or of a LoRA adapter, a GGUF or a .den
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// The model that an adapter is merged into [default: the one that its config names]
    #[arg(long, value_name = "SRC")]
    pub base: Option<PathBuf>,
    /// The file to write, ending in .gguf or .den; for several sizes, the start of their names or their folder
    #[arg(short, long, value_name = "OUT")]
    pub output: PathBuf,
    /// gguf, den, or compressed-tensors, which makes OUT a folder [default: by OUT's extension]
    #[arg(long, value_parser = parse_format)]
    pub format: Option<Format>,
    /// Write only what the Den inference engine's own loader reads: a Qwen3.5 .den with no extension, and a .vocab.gguf beside it
    #[arg(long, conflicts_with = "format")]
    pub den_compat: bool,
    /// The tokenizer for a checkpoint that has none: a Hugging Face id, a folder, a GGUF or a .den
    #[arg(long, value_name = "SRC")]
    pub tokenizer: Option<PathBuf>,
    /// llama.cpp's name for a pre-tokenizer, to stand in for one that llama.cpp does not know
    #[arg(long, value_name = "NAME")]
    pub splitter: Option<String>,
    /// A type such as nvfp4, bf16, q8_0 or iq4_xs; for quantize also a mix such as Q4_K_M or IQ2_M, or a list [default: nvfp4 for quantize, the source's for convert]
    #[arg(long = "type", value_name = "TYPE", value_parser = parse_type_name, value_delimiter = ',')]
    pub types: Vec<TypeName>,
    /// The type of matrices whose GGUF name matches; may be repeated, and the first match wins
    #[arg(long, value_name = "REGEX=TYPE", value_parser = parse_tensor_type)]
    pub tensor_type: Vec<(String, Type)>,
    /// The type of the mmproj file, for a model that takes images: f16, bf16, q8_0, f32 or none [default: f16]
    #[arg(long, value_name = "TYPE", value_parser = parse_mmproj)]
    pub mmproj: Option<Mmproj>,
    /// Take each matrix's type from a saved plan
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
    /// Save each matrix's type as JSON, to edit and replay with --plan
    #[arg(long, value_name = "FILE")]
    pub save_plan: Option<PathBuf>,
    /// Cut a GGUF or an export into files of at most this size [default: 5GB for an export]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub split_size: Option<u64>,
    /// Do only the Ith of N ranges of blocks; `denforge merge` joins and verifies the parts
    #[arg(long, value_name = "I/N", value_parser = parse_part, conflicts_with_all = ["split_size", "report"])]
    pub part: Option<Part>,
    /// Do not measure the KLD; the structure is still checked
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
    #[arg(long, value_name = "FILE", help_heading = "Verification")]
    pub text: Option<PathBuf>,
    /// Tokens in a window, of which the second half is scored [default: 512]
    #[arg(long, value_name = "N", value_parser = count(3..=MAX_CONTEXT), help_heading = "Verification")]
    pub ctx: Option<usize>,
    /// The most windows to score [default: the whole text]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 32), help_heading = "Verification")]
    pub windows: Option<usize>,
    /// Your own limit on the mean KLD [default: what the file's types explain on this model]
    #[arg(long, value_name = "X", value_parser = parse_non_negative, help_heading = "Verification")]
    pub max_kld: Option<f64>,
    /// Also judge on the source's answers to built-in prompts, and count the loops and broken tool calls of both
    #[arg(long, help_heading = "Verification")]
    pub answers: bool,
    /// Your own prompts for --answers: one on each line, or JSON Lines with messages and tools
    #[arg(long, value_name = "FILE", help_heading = "Verification")]
    pub prompts: Option<PathBuf>,
    /// Where an answer is cut off [default: 512, or 4096 for a model that reasons]
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_CONTEXT), help_heading = "Verification")]
    pub answer_tokens: Option<usize>,
    /// Save a small reference pack, which --reference takes in place of the source
    #[arg(long, value_name = "FILE", help_heading = "Verification")]
    pub save_reference: Option<PathBuf>,
    /// Write a full report in HTML, or a model card in Markdown; may be repeated
    #[arg(long, value_name = "FILE.html|FILE.md", help_heading = "Verification")]
    pub report: Vec<PathBuf>,
    /// Keep the whole command within this much memory, such as 2GB, or refuse at once
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_memory: Option<u64>,
}

impl Gate {
    pub fn options(&self) -> GateOptions {
        GateOptions {
            text: self.text.clone(),
            window: self.ctx,
            windows: self.windows,
            max_kld: self.max_kld,
            detailed: false,
            answers: self.answers,
            prompts: self.prompts.clone(),
            answer_tokens: self.answer_tokens,
            save_reference: self.save_reference.clone(),
        }
    }
}

#[derive(Args)]
pub struct Verify {
    /// GGUF or .den files, mmproj files, quantized checkpoint folders, or names such as org/repo:Q4_K_M; several share one pass of the reference
    #[arg(value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
    /// Replace an existing report
    #[arg(long)]
    pub force: bool,
    /// The source: a Hugging Face id, a checkpoint folder, a GGUF, a .den, a reference pack, or auto for what the file names
    #[arg(long, value_name = "SRC")]
    pub reference: Option<PathBuf>,
    /// The model that an adapter is merged into [default: the one that its config names]
    #[arg(long, value_name = "SRC", requires = "reference")]
    pub base: Option<PathBuf>,
    /// The tokenizer for a checkpoint that has none: a Hugging Face id, a folder, a GGUF or a .den
    #[arg(long, value_name = "SRC", requires = "reference")]
    pub tokenizer: Option<PathBuf>,
    /// llama.cpp's name for a pre-tokenizer, to stand in for one that llama.cpp does not know
    #[arg(long, value_name = "NAME", requires = "reference")]
    pub splitter: Option<String>,
    #[command(flatten)]
    pub gate: Gate,
}

#[derive(Args)]
pub struct Merge {
    /// Every file that one job made with --part, in any order
    #[arg(value_name = "PART", required = true)]
    pub parts: Vec<PathBuf>,
    /// The file to write, in the parts' container
    #[arg(short, long, value_name = "OUT")]
    pub output: PathBuf,
    /// The source to verify against [default: the one that the parts were made from]
    #[arg(long, value_name = "SRC")]
    pub reference: Option<PathBuf>,
    /// Cut the GGUF into files of at most this size, named as llama.cpp names them
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub split_size: Option<u64>,
    /// The type of the mmproj file, for a model that takes images: f16, bf16, q8_0, f32 or none [default: f16]
    #[arg(long, value_name = "TYPE", value_parser = parse_mmproj, conflicts_with = "no_verify")]
    pub mmproj: Option<Mmproj>,
    /// Do not measure the KLD; the structure is still checked
    #[arg(long, conflicts_with_all = ["reference", "report", "answers", "prompts", "answer_tokens", "save_reference"])]
    pub no_verify: bool,
    /// Replace an existing output
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub gate: Gate,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct Edit {
    /// A GGUF, any shard of one, or a .den
    pub file: PathBuf,
    /// Write here, and leave FILE as it is [default: replace FILE]
    #[arg(short, long, value_name = "OUT")]
    pub output: Option<PathBuf>,
    /// Take the chat template from a Jinja file, or from a tokenizer_config.json
    #[arg(long, value_name = "FILE", group = "change")]
    pub chat_template: Option<PathBuf>,
    /// A token's text or id; may be repeated. They replace the stop tokens, and the first is the EOS
    #[arg(long, value_name = "TOKEN", group = "change")]
    pub stop_token: Vec<String>,
    /// A key keeps its type, and a list is JSON; str:, bool:, u32:, i32:, u64: or f32: before VALUE sets the type
    #[arg(long, value_name = "KEY=VALUE", group = "change")]
    pub set: Vec<String>,
    /// Remove a key; may be repeated
    #[arg(long, value_name = "KEY", group = "change")]
    pub remove: Vec<String>,
    /// Replace an existing output
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Diff {
    /// The old GGUF or .den
    #[arg(value_name = "A")]
    pub old: PathBuf,
    /// The new one
    #[arg(value_name = "B")]
    pub new: PathBuf,
    /// Write a .den of the changes alone, which opens as B while A lies beside it
    #[arg(short, long, value_name = "OUT.den")]
    pub output: Option<PathBuf>,
    /// Replace an existing output
    #[arg(long)]
    pub force: bool,
}
