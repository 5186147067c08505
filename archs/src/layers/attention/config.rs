//! The options of grouped-query attention.

use denforge_kernels::HeadShape;

use super::BlockIndexerConfig;
use crate::params::RopeConfig;

#[derive(Clone)]
pub struct AttentionConfig {
    pub heads: HeadShape,
    pub rope: Option<RopeConfig>,
    pub window: Option<usize>,
    /// Multiplies the scores.
    pub scale: f32,
    pub norms: QkNorms,
    pub gates: OutputGates,
    /// Whether each head has a learned score that takes part of its attention and adds nothing.
    pub sinks: bool,
    /// Whether the checkpoint rotates halves and llama.cpp adjacent pairs, so that rows must be reordered.
    pub interleaved: bool,
    /// Whether a checkpoint has the queries', keys' and values' rows in one matrix.
    pub fused_in_source: bool,
    pub keys: KeySource,
    pub indexer: Option<BlockIndexerConfig>,
}

/// How queries and keys are normalised before they are rotated.
#[derive(Clone, Copy, PartialEq)]
pub enum QkNorms {
    None,
    /// Each head on its own, all with the same weights.
    EachHead,
    /// The same, where a checkpoint has no weights, and the queries are multiplied by this.
    Constant(f32),
    /// All heads together.
    Whole,
}

/// Where the gates come from whose sigmoids multiply the heads' outputs.
#[derive(Clone, Copy, PartialEq)]
pub enum OutputGates {
    None,
    /// Each head's follow its query.
    InQueries,
    Projected,
}

/// Where keys and values come from. Probes, and symmetries within the layer, are known only for `Projected`.
#[derive(Clone, Copy, PartialEq)]
pub enum KeySource {
    Projected,
    /// Each head of values is normalised, with no weight.
    NormalisedValues {
        /// Whether the keys' projection gives the values too.
        keys_are_values: bool,
        /// Whether it leaves both in the pass, for later layers.
        lends: bool,
    },
    /// It takes them from the pass, and still caches them itself.
    Borrowed,
}

impl AttentionConfig {
    /// With none of the options.
    pub fn new(heads: HeadShape) -> Self {
        let scale = 1.0 / (heads.head_dim as f32).sqrt();
        Self {
            heads,
            rope: None,
            window: None,
            scale,
            norms: QkNorms::None,
            gates: OutputGates::None,
            sinks: false,
            interleaved: false,
            fused_in_source: false,
            keys: KeySource::Projected,
            indexer: None,
        }
    }
}
