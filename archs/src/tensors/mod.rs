//! What a model's tensors are, and where a checkpoint or a file has each of them.

mod adapted;
mod checkpoint;
mod draft_names;
mod extras;
mod fused;
mod fusion;
mod loading;
mod origin;
mod place;
mod saving;
mod spec;
mod stacks;
mod storage;
mod transposition;
mod tying;

use denforge_formats::Container;

pub use checkpoint::Checkpoint;
pub use draft_names::{DraftEnds, DraftNames};
pub use extras::Extras;
pub use fusion::Fusion;
pub use origin::{HeadRows, Origin, SourceRows};
pub use place::{Place, ProbeKind};
pub use saving::{SavedPlace, SavedTensor};
pub use spec::{InputId, Placed, Role, TensorSpec, check_expert_numbers, check_shape};
pub(crate) use stacks::{Stacking, matrix_names};
pub(crate) use storage::read_storage;
pub use transposition::transposed;
pub(crate) use transposition::{Axis, Transposition};

/// What a model is opened from.
#[derive(Clone, Copy)]
pub enum Stored<'a> {
    Checkpoint(&'a Checkpoint),
    File(&'a Container),
}

impl Stored<'_> {
    /// Whether it has the tensor that a file calls `name` and a checkpoint `source`.
    pub fn has(self, name: &str, source: &str) -> bool {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.has(source),
            Self::File(file) => file.tensors.contains_key(name),
        }
    }
}

/// What an architecture's checkpoints call the parts that every model has.
pub struct SourceNames {
    pub embedding: &'static str,
    /// The prefix of a block, whose number replaces the `*`.
    pub block: &'static str,
    /// The gate, up and down projections of a feed-forward network.
    pub projections: [&'static str; 3],
    pub final_norm: &'static str,
    pub head: &'static str,
}

impl SourceNames {
    pub const USUAL: Self = Self {
        embedding: "model.embed_tokens",
        block: "model.layers.*.",
        projections: ["gate_proj", "up_proj", "down_proj"],
        final_norm: "model.norm",
        head: "lm_head",
    };
}

/// The name of a module's weight.
pub fn weight_of(stem: &str) -> String {
    format!("{stem}.weight")
}

/// The name of the bias that goes with a weight.
pub fn bias_of(weight: &str) -> String {
    format!("{}.bias", weight.strip_suffix(".weight").unwrap_or(weight))
}

/// The number of the block that a GGUF name lies in.
pub fn block_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

/// What a GGUF name has in common with those of its kind in other blocks, such as `.attn_q.weight`.
pub fn name_in_block(name: &str) -> Option<&str> {
    let rest = name.strip_prefix("blk.")?;
    Some(&rest[rest.find('.')?..])
}
