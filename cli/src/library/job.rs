//! A job and its options.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use denforge_convert::{Format, GateOptions, Method, Mmproj, Part, Size};
use denforge_formats::Encoding;
use denforge_kernels::{Activations, Isa};

use super::events::{Callback, Cancellation, Event};
use crate::device::{Device, Machine};

/// A type that matrices can be written in, under llama.cpp's name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Type(pub(crate) Encoding);

#[allow(missing_docs, reason = "each is its own name")]
impl Type {
    pub const NVFP4: Self = Self(Encoding::NVFP4);
    /// Only for an export.
    pub const FP8: Self = Self(denforge_quantize::FP8);
    pub const F32: Self = Self(Encoding::F32);
    pub const F16: Self = Self(Encoding::F16);
    pub const BF16: Self = Self(Encoding::Bf16);
    pub const Q8_0: Self = Self(Encoding::Q8_0);
    pub const Q6_K: Self = Self(Encoding::Q6_K);
    pub const Q5_K: Self = Self(Encoding::Q5_K);
    pub const Q5_0: Self = Self(Encoding::Q5_0);
    pub const Q4_K: Self = Self(Encoding::Q4_K);
    pub const IQ4_NL: Self = Self(Encoding::IQ4_NL);
    pub const IQ4_XS: Self = Self(Encoding::IQ4_XS);
    pub const MXFP4: Self = Self(Encoding::Mxfp4);
    pub const Q4_0: Self = Self(Encoding::Q4_0);
    pub const Q3_K: Self = Self(Encoding::Q3_K);
    pub const Q2_K: Self = Self(Encoding::Q2_K);
    pub const IQ3_S: Self = Self(Encoding::IQ3_S);
    pub const IQ3_XXS: Self = Self(Encoding::IQ3_XXS);
    pub const IQ2_S: Self = Self(Encoding::IQ2_S);
    pub const IQ2_XS: Self = Self(Encoding::IQ2_XS);
    pub const IQ2_XXS: Self = Self(Encoding::IQ2_XXS);
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Kind {
    Quantize,
    Convert,
    #[default]
    Verify,
}

/// What one file of a ladder is to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rung {
    Mix(Size),
    Pure(Type),
}

/// The options of `quantize` alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Quantizing {
    pub method: Option<Method>,
    pub calibration: Option<PathBuf>,
    pub calibration_tokens: Option<usize>,
    pub trained_tokens: Option<usize>,
    pub time: Option<Duration>,
    pub size: Option<Size>,
    pub fp4_share: Option<f64>,
    pub context: Option<usize>,
    pub save_imatrix: Option<PathBuf>,
    /// The files after the first.
    pub more: Vec<Rung>,
}

/// The options of `quantize` and `convert`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Writing {
    pub format: Option<Format>,
    pub matrix_type: Option<Type>,
    pub tensor_types: Vec<(String, Type)>,
    pub mmproj: Mmproj,
    pub plan: Option<PathBuf>,
    pub save_plan: Option<PathBuf>,
    pub split_size: Option<u64>,
    pub part: Option<Part>,
    pub no_verify: bool,
    pub dry_run: bool,
}

/// Work to be [run](Self::run). A source is the folder of a checkpoint or an adapter, a GGUF, a `.den` or a Hugging Face id.
///
/// Each method is one of the command's options. One that the job's command lacks is an error when it is run.
#[derive(Clone, Debug)]
#[must_use]
pub struct Job {
    pub(crate) kind: Kind,
    /// What is written or verified.
    pub(crate) files: Vec<PathBuf>,
    /// For `verify`, the reference.
    pub(crate) source: Option<PathBuf>,
    pub(crate) base: Option<PathBuf>,
    pub(crate) quantizing: Quantizing,
    pub(crate) writing: Writing,
    pub(crate) tokenizer: Option<PathBuf>,
    pub(crate) pre_tokenizer: Option<String>,
    pub(crate) gate: GateOptions,
    pub(crate) reports: Vec<PathBuf>,
    pub(crate) max_memory: Option<u64>,
    pub(crate) force: bool,
    pub(crate) machine: Machine,
    pub(crate) callback: Callback,
    pub(crate) cancellation: Cancellation,
    /// What a report shows, if the job came from one.
    pub(crate) command_line: Option<String>,
}

/// Declares methods that each set one option.
macro_rules! options {
    ($($(#[$doc:meta])* $name:ident($($value:ident: $kind:ty)?) => $($field:ident).+ = $set:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self $(, $value: $kind)?) -> Self {
            self.$($field).+ = $set;
            self
        }
    )*};
}

impl Job {
    fn new(kind: Kind, source: Option<&Path>, file: &Path) -> Self {
        Self {
            kind,
            files: vec![file.to_owned()],
            source: source.map(Path::to_owned),
            base: None,
            quantizing: Quantizing::default(),
            writing: Writing::default(),
            tokenizer: None,
            pre_tokenizer: None,
            gate: GateOptions::default(),
            reports: Vec::new(),
            max_memory: None,
            force: false,
            machine: Machine::default(),
            callback: Callback::default(),
            cancellation: Cancellation::default(),
            command_line: None,
        }
    }

    /// Converts, calibrates, quantizes, writes and verifies.
    pub fn quantize(source: impl AsRef<Path>, output: impl AsRef<Path>) -> Self {
        Self::new(Kind::Quantize, Some(source.as_ref()), output.as_ref())
    }

    /// Writes a checkpoint as a GGUF or a `.den`, or one of those as the other, with no calibration.
    pub fn convert(source: impl AsRef<Path>, output: impl AsRef<Path>) -> Self {
        Self::new(Kind::Convert, Some(source.as_ref()), output.as_ref())
    }

    /// Checks a file. With a [reference](Self::reference), it also measures it against that source.
    pub fn verify(file: impl AsRef<Path>) -> Self {
        Self::new(Kind::Verify, None, file.as_ref())
    }

    /// One more file to verify. They share one pass of the reference.
    pub fn and_file(mut self, file: impl AsRef<Path>) -> Self {
        self.files.push(file.as_ref().to_owned());
        self
    }

    /// One more file to quantize, of this size. The output then begins the files' names, or is their folder.
    pub fn and_size(mut self, size: Size) -> Self {
        self.quantizing.more.push(Rung::Mix(size));
        self
    }

    /// Likewise, in one type.
    pub fn and_type(mut self, kind: Type) -> Self {
        self.quantizing.more.push(Rung::Pure(kind));
        self
    }

    /// `--tensor-type`: the type of the matrices whose GGUF name matches a regular expression. The first match wins.
    pub fn tensor_type(mut self, pattern: &str, kind: Type) -> Self {
        self.writing.tensor_types.push((pattern.to_owned(), kind));
        self
    }

    /// `--report`: a page whose name ends in `.html`, or a model card in `.md`. Each call adds one.
    pub fn report(mut self, file: impl AsRef<Path>) -> Self {
        self.reports.push(file.as_ref().to_owned());
        self
    }

    options! {
        /// `--reference`: the source that a file is verified against.
        reference(source: impl AsRef<Path>) => source = Some(source.as_ref().to_owned());
        /// `--base`: the model that an adapter is merged into.
        base(source: impl AsRef<Path>) => base = Some(source.as_ref().to_owned());
        /// `--mmproj`.
        mmproj(kind: Mmproj) => writing.mmproj = kind;
        /// `--method`.
        method(method: Method) => quantizing.method = Some(method);
        /// `--calib`: a text, or an importance matrix.
        calib(file: impl AsRef<Path>) => quantizing.calibration = Some(file.as_ref().to_owned());
        /// `--calib-tokens`.
        calib_tokens(count: usize) => quantizing.calibration_tokens = Some(count);
        /// `--train-tokens`: trains the block scales on so many more tokens, or with 0 on none.
        train_tokens(count: usize) => quantizing.trained_tokens = Some(count);
        /// `--time`: calibrates as well as lets the whole job end within this time.
        time(time: Duration) => quantizing.time = Some(time);
        /// `--target-size`, `--bits`, `--fit`, or a `--type` such as Q4_K_M: picks the best mix of types within a size.
        size(size: Size) => quantizing.size = Some(size);
        /// `--context`: the tokens that llama.cpp is to have room for.
        context(tokens: usize) => quantizing.context = Some(tokens);
        /// `--save-imatrix`.
        save_imatrix(file: impl AsRef<Path>) => quantizing.save_imatrix = Some(file.as_ref().to_owned());
        /// `--fp4-share`: the least share of the multiplications, from 0 to 1, that get FP4 activations.
        fp4_share(share: f64) => quantizing.fp4_share = Some(share);
        /// `--format` or `--den-compat`.
        format(format: Format) => writing.format = Some(format);
        /// `--type`.
        matrix_type(kind: Type) => writing.matrix_type = Some(kind);
        /// `--plan`: takes each matrix's type from a saved plan.
        plan(file: impl AsRef<Path>) => writing.plan = Some(file.as_ref().to_owned());
        /// `--save-plan`.
        save_plan(file: impl AsRef<Path>) => writing.save_plan = Some(file.as_ref().to_owned());
        /// `--split-size`, in bytes.
        split_size(bytes: u64) => writing.split_size = Some(bytes);
        /// `--part`.
        part(part: Part) => writing.part = Some(part);
        /// `--no-verify`: checks the structure, and does not measure the KLD.
        no_verify() => writing.no_verify = true;
        /// `--dry-run`: gives the plan, and writes no model.
        dry_run() => writing.dry_run = true;
        /// `--tokenizer`, for a checkpoint that has none.
        tokenizer(source: impl AsRef<Path>) => tokenizer = Some(source.as_ref().to_owned());
        /// `--splitter`: llama.cpp's name for a pre-tokenizer, in place of one that it does not know.
        splitter(name: &str) => pre_tokenizer = Some(name.to_owned());
        /// `--text`: what the KLD is measured on.
        text(file: impl AsRef<Path>) => gate.text = Some(file.as_ref().to_owned());
        /// `--ctx`: the tokens in each window of that text.
        ctx(tokens: usize) => gate.window = Some(tokens);
        /// `--windows`: the most windows to score.
        windows(count: usize) => gate.windows = Some(count);
        /// `--max-kld`.
        max_kld(limit: f64) => gate.max_kld = Some(limit);
        /// `--answers`: also judges on the source's answers to built-in prompts.
        answers() => gate.answers = true;
        /// `--prompts`: the same, on prompts of your own.
        prompts(file: impl AsRef<Path>) => gate.prompts = Some(file.as_ref().to_owned());
        /// `--answer-tokens`: where an answer is cut off.
        answer_tokens(count: usize) => gate.answer_tokens = Some(count);
        /// `--save-reference`: saves a pack, which [`reference`](Self::reference) takes in place of the source.
        save_reference(file: impl AsRef<Path>) => gate.save_reference = Some(file.as_ref().to_owned());
        /// `--max-memory`, in bytes.
        max_memory(bytes: u64) => max_memory = Some(bytes);
        /// `--force`: replaces outputs that exist.
        force() => force = true;
        /// `--device`.
        device(device: Device) => machine.device = device;
        /// `--threads`.
        threads(count: usize) => machine.threads = Some(count);
        /// `--activations`.
        activations(kind: Activations) => machine.activations = Some(kind);
        /// `--isa`.
        isa(isa: Isa) => machine.isa = Some(isa);
        /// Calls `callback` from the job's threads, one call at a time.
        on_progress(callback: impl Fn(Event) + Send + Sync + 'static) => callback = Callback(Arc::new(callback));
        /// Lets the job be stopped.
        cancelled_by(cancellation: &Cancellation) => cancellation = cancellation.clone();
    }
}
