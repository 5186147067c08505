//! The names of a draft block's tensors in a checkpoint.

/// llama.cpp names them alike in every architecture.
pub struct DraftNames {
    /// The prefix of the block's own layers. Its number replaces any `*`.
    pub block: &'static str,
    /// The same for the tensors below.
    pub around: &'static str,
    /// One matrix, or its left and right halves.
    pub projection: &'static [&'static str],
    pub embedding_norm: &'static str,
    pub seed_norm: &'static str,
    pub ends: DraftEnds,
}

impl DraftNames {
    /// For a draft block that is numbered and named as one more layer.
    pub const TRAILING: Self = Self {
        block: "model.layers.*.",
        around: "model.layers.*.",
        projection: &["eh_proj"],
        embedding_norm: "enorm",
        seed_norm: "hnorm",
        ends: DraftEnds::AnyOf {
            embedding: "embed_tokens",
            head: "shared_head.head",
            norm: "shared_head.norm",
        },
    };
}

/// Which ends a draft block has of its own. For the others, the model's serve.
pub enum DraftEnds {
    Norm(&'static str),
    Mixer(&'static str),
    AnyOf { embedding: &'static str, head: &'static str, norm: &'static str },
}
