//! The memory that llama.cpp takes to run a file: one sequence, an F16 cache, flash attention and its usual batch.

use std::collections::BTreeMap;

use denforge_archs::{Memory, Role, TensorSpec};
use denforge_formats::TensorInfo;
use denforge_runtime::Model;
use serde::Serialize;

/// The tokens that llama.cpp computes at once.
const BATCH: usize = 512;
/// It rounds a cache up to so many tokens.
const CACHE_STEP: usize = 256;
const USUAL_CONTEXT: usize = 8192;
/// The rows of the residual stream that are alive at once, and those that the vision tower's inputs add.
const STREAMS: usize = 6;
const IMAGE_STREAMS: usize = 18;
/// Small inputs, padding, and the logits that are handed out.
const SUNDRIES: usize = 1 << 20;

/// The memory that a file has to run in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fit {
    /// A card's, or the only memory.
    pub bytes: u64,
    /// What the host has for routed experts, beside a card.
    pub host_bytes: Option<u64>,
}

/// What llama.cpp allocates to run a file, in bytes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Footprint {
    /// The tokens that it has room for.
    pub context: usize,
    /// What each further token adds to the cache, once any sliding windows are full.
    pub cache_bytes_per_token: u64,
    /// Without the draft head, which llama.cpp loads only on request.
    pub weights: u64,
    /// The cache and any recurrent state.
    pub cache: u64,
    /// The buffers that it computes in.
    pub working: u64,
    /// The `mmproj` file, with its own buffers.
    pub mmproj: u64,
    /// All of those.
    pub total: u64,
    /// The part of the total that lies on the host. It is zero unless the host has a memory of its own.
    pub on_host: u64,
    /// The first blocks whose routed experts lie there, for `--n-cpu-moe`.
    pub cpu_moe_blocks: usize,
}

fn cache_bytes(model: &Model, context: usize) -> usize {
    let cells = context.next_multiple_of(CACHE_STEP);
    let bytes = |memory: &Memory| match *memory {
        Memory::Cache { heads, window } => {
            let within =
                window.map_or(cells, |window| (window + BATCH).next_multiple_of(CACHE_STEP).min(cells));
            2 * Memory::Cache { heads, window: None }.floats(within)
        }
        Memory::Entries { .. } => 2 * memory.floats(cells),
        Memory::Recent { .. } | Memory::Tokens => 4 * memory.floats(cells),
    };
    (0..model.arch.stage_names().len() - 1).flat_map(|stage| model.arch.memories(stage)).map(bytes).sum()
}

fn working_bytes(model: &Model, context: usize) -> usize {
    let dimensions = model.arch.dimensions();
    let keys = model.arch.metadata();
    let has = |part: &str| keys.iter().any(|(key, _)| key.contains(part));
    let row = |spec: &TensorSpec| match spec.shape[..] {
        [experts, rows, columns] if spec.is_routed() => {
            (experts as f64 * model.arch.share_of_tokens(spec)).round() as usize * rows.max(columns)
        }
        _ => spec.widest_row(),
    };
    // A layer holds its gate, its up and their product. The head's logits take their place.
    let layer = 3 * model.specs.iter().map(row).max().unwrap_or(0);
    let streams = STREAMS + if has("deepstack") { IMAGE_STREAMS } else { 0 };
    // Attention's mask is F16. An indexer has scores and a mask of its own.
    let for_each_cell = if has("indexer") { 10 } else { 2 };
    let rows = 4 * (layer.max(dimensions.vocabulary) + streams * dimensions.stream_width);
    BATCH.min(context.next_multiple_of(CACHE_STEP))
        * (rows + for_each_cell * context.next_multiple_of(CACHE_STEP))
        + SUNDRIES
}

/// Whether llama.cpp keeps it on the host whatever it is told. A tied embedding is on the card too, as the head.
fn is_looked_up(spec: &TensorSpec) -> bool {
    matches!(spec.role, Role::Embedding | Role::Table)
}

fn is_tied_head(model: &Model, spec: &TensorSpec) -> bool {
    spec.role == Role::Embedding && model.specs.iter().all(|spec| spec.role != Role::Head)
}

/// Whether a tensor takes a card's memory even with all the routed experts on the host.
pub fn needs_card(model: &Model, spec: &TensorSpec) -> bool {
    is_tied_head(model, spec) || !(spec.is_routed() || is_looked_up(spec))
}

/// How a file is run.
#[derive(Clone, Copy, Default)]
pub struct Serving {
    /// `None` takes a usual one.
    pub context: Option<usize>,
    /// The size of the `mmproj` file.
    pub mmproj_bytes: u64,
}

impl Footprint {
    /// Of the model with these tensors. With a host's memory to `fit`, as few experts go there as the card allows.
    pub fn of(model: &Model, tensors: &[TensorInfo], serving: Serving, fit: Option<Fit>) -> Self {
        let context = serving.context.unwrap_or(USUAL_CONTEXT.min(model.arch.dimensions().context));
        let card = fit.filter(|fit| fit.host_bytes.is_some()).map(|fit| fit.bytes);
        let mut weights = 0;
        let mut on_host = 0;
        let mut experts = BTreeMap::new();
        for info in tensors {
            let Some(spec) = model.spec(&info.name).filter(|spec| spec.stage != TensorSpec::DRAFT) else {
                continue;
            };
            let scales = if info.scaled { 4 * spec.parts() } else { 0 };
            let bytes =
                (info.byte_len().unwrap_or(0).next_multiple_of(32) + scales.next_multiple_of(32)) as u64;
            weights += bytes;
            if card.is_some() && is_looked_up(spec) {
                on_host += bytes;
                weights += if is_tied_head(model, spec) { bytes } else { 0 };
            } else if spec.is_routed() {
                *experts.entry(spec.block().unwrap_or(0)).or_insert(0) += bytes;
            }
        }
        let cache = cache_bytes(model, context) as u64;
        let working = working_bytes(model, context) as u64;
        let mmproj = serving.mmproj_bytes * 3 / 2;
        let total = weights + cache + working + mmproj;
        let mut cpu_moe_blocks = 0;
        for (block, bytes) in experts {
            if card.is_some_and(|card| total - on_host > card) {
                on_host += bytes;
                cpu_moe_blocks = block + 1;
            }
        }
        const FAR: usize = 1 << 24;
        let cache_bytes_per_token = ((cache_bytes(model, 2 * FAR) - cache_bytes(model, FAR)) / FAR) as u64;
        Self {
            context,
            cache_bytes_per_token,
            weights,
            cache,
            working,
            mmproj,
            total,
            on_host,
            cpu_moe_blocks,
        }
    }

    /// The bytes by which it is too large for the card, and for the host.
    pub(super) fn excess_over(&self, fit: Fit) -> [u64; 2] {
        [
            (self.total - self.on_host).saturating_sub(fit.bytes),
            self.on_host.saturating_sub(fit.host_bytes.unwrap_or(0)),
        ]
    }

    /// What tells llama.cpp's programs to run the file so.
    pub fn options(&self) -> String {
        let placing = match self.cpu_moe_blocks {
            0 => String::new(),
            blocks => format!(" -ngl 999 --n-cpu-moe {blocks}"),
        };
        format!("-c {} -np 1 -fa on{placing}", self.context)
    }
}
