//! What a card says of running its files: their memory, their runtimes, commands and the prompt format.

use std::path::Path;

use denforge_convert::{Footprint, Serving};
use denforge_formats::{Encoding, TensorInfo};
use denforge_runtime::Model;

use super::{Block, Subject, Table};
use crate::text::{quoted, size};

const CONTEXTS: [(usize, &str); 3] =
    [(4096, "4K context"), (32_768, "32K context"), (131_072, "128K context")];

/// What it takes to load a file, from the most to the least common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Runtime {
    Any,
    Since2024,
    Since2025,
    Since2026,
    Vllm,
    Denforge,
}

impl Runtime {
    fn for_type(encoding: Encoding) -> Self {
        match encoding.canonical() {
            Encoding::NVFP4 => Self::Since2026,
            Encoding::Mxfp4 => Self::Since2025,
            other if other == Encoding::Bf16 || other.name().starts_with(['I', 'T']) => Self::Since2024,
            _ => Self::Any,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Any => "llama.cpp or Ollama",
            Self::Since2024 => "llama.cpp or Ollama, from mid-2024 on",
            Self::Since2025 => "llama.cpp or Ollama, from August 2025 on",
            Self::Since2026 => "llama.cpp, from spring 2026 on",
            Self::Vllm => "vLLM",
            Self::Denforge => "denforge",
        }
    }

    /// Whether most readers have it.
    pub fn is_common(self) -> bool {
        self <= Self::Since2025
    }
}

/// A model file of a card.
pub struct Listed<'a> {
    pub subject: Subject<'a>,
    model: Model,
    tensors: Vec<TensorInfo>,
    pub runtime: Runtime,
}

impl<'a> Listed<'a> {
    /// `None` for an `mmproj` file, and for one that does not open.
    pub fn of(subject: &Subject<'a>) -> Option<Self> {
        let model = Model::open(&subject.judged.path).ok()?;
        let tensors: Vec<TensorInfo> = model.specs.iter().filter_map(|spec| model.info(spec).ok()).collect();
        let runtime = match model.format().as_str() {
            "gguf" => tensors.iter().map(|info| Runtime::for_type(info.encoding)).max()?,
            "den" => Runtime::Denforge,
            _ => Runtime::Vllm,
        };
        Some(Self { subject: *subject, model, tensors, runtime })
    }

    fn footprint(&self, context: Option<usize>) -> Footprint {
        Footprint::of(&self.model, &self.tensors, Serving { context, ..Serving::default() }, None)
    }
}

pub fn memory(files: &[Listed]) -> Vec<Block> {
    let Some(first) = files.first() else { return Vec::new() };
    let longest = first.model.arch.dimensions().context;
    let mut contexts = Vec::from_iter(CONTEXTS.into_iter().filter(|&(tokens, _)| tokens < longest));
    contexts.push((longest, "Full context"));
    let row = |file: &Listed| {
        let sizes = contexts.iter().map(|&(tokens, _)| size(file.footprint(Some(tokens)).total));
        [file.subject.name()].into_iter().chain(sizes).chain([file.runtime.name().to_owned()]).collect()
    };
    let sizes = contexts.iter().map(|&(_, name)| (name, true));
    let headers = [("File", false)].into_iter().chain(sizes).chain([("Runs in", false)]).collect();
    let meaning = format!(
        "These are the weights, the cache and the working buffers, as llama.cpp counts them. The cache takes {} for \
         each token in 16 bits, and the full context has {longest} tokens. Leave about half a gigabyte more for a \
         graphics card's driver. A new architecture may need a newer runtime than its types do.",
        size(first.footprint(None).cache_bytes_per_token)
    );
    let table = Table { headers, rows: files.iter().map(row).collect() };
    vec![Block::Heading("Memory and runtimes".into()), Block::Table(table), Block::Paragraph(meaning)]
}

/// For one file, which lies in the reader's folder. `base` is the source's id.
pub fn commands(file: &Listed, mmproj: Option<&Subject>, base: Option<&str>) -> Vec<Block> {
    let name = quoted(&denforge_convert::public::sentence(&file.subject.name()));
    let mut steps = Vec::new();
    match file.runtime {
        Runtime::Vllm => steps.push(("With vLLM, in this folder:", "vllm serve .".to_owned())),
        Runtime::Denforge => steps.push(("With denforge:", format!("denforge run {name} --chat -p Hello"))),
        runtime => {
            let mmproj =
                mmproj.map(|mmproj| format!(" --mmproj {}", quoted(&mmproj.name()))).unwrap_or_default();
            steps.push((
                "With llama.cpp:",
                format!("llama-server -m {name}{mmproj} {}", file.footprint(None).options()),
            ));
            let is_whole = file.model.weight_files().len() == 1;
            if runtime.is_common() && is_whole {
                let from =
                    quoted(&format!("FROM ./{}", denforge_convert::public::sentence(&file.subject.name())));
                steps.push((
                    "With Ollama:",
                    format!("echo {from} > Modelfile\nollama create my-model\nollama run my-model"),
                ));
                let tokenizer = base.map(|id| format!(" --tokenizer {}", quoted(id))).unwrap_or_default();
                steps.push((
                    "With vLLM, whose support for GGUF is experimental and may need a plugin:",
                    format!("vllm serve ./{name}{tokenizer}"),
                ));
            }
        }
    }
    let mut blocks = vec![Block::Heading("How to run it".into())];
    blocks.extend(
        steps.into_iter().flat_map(|(lead, code)| [Block::Paragraph(lead.into()), Block::Code(code)]),
    );
    if let Some([before, after]) = file.model.tokenizer().ok().and_then(|tokenizer| tokenizer.chat_frame()) {
        blocks.push(Block::Paragraph(
            "The chat template is in the file, and these programs apply it. The prompt format is:".into(),
        ));
        blocks.push(Block::Code(format!("{before}{{prompt}}{after}").trim_end().to_owned()));
    }
    blocks
}

/// The reference pack that lies beside a file.
pub fn checking(file: &Path) -> Vec<Block> {
    let Some(pack) = denforge_convert::pack_beside(file) else { return Vec::new() };
    let [file, pack] =
        [file, &pack].map(|path| quoted(&path.file_name().unwrap_or_default().to_string_lossy()));
    let lead = "This checks a download, or measures another publisher's file on the same text, without downloading the source:";
    vec![Block::Paragraph(lead.into()), Block::Code(format!("denforge verify {file} --reference {pack}"))]
}
