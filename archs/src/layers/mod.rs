//! The layers that architectures are made of. A layer's constructor declares its tensors, their calibration
//! groups and its state, and its forward pass gives what it adds to the stream.

mod access;
mod attention;
mod builder;
mod carriage;
mod connections;
mod delta_net;
mod draft;
mod ends;
mod experts;
mod feed_forward;
mod heads;
mod indexer;
mod kimi_delta;
mod latent_attention;
mod list;
mod mamba2;
mod mixer;
pub mod ngrams;
mod norm;
mod pool;
mod symmetries;
mod table;
mod update;

pub use attention::{AttentionConfig, BlockIndexerConfig, KeySource, OutputGates, QkNorms};
pub use builder::{Builder, Scope, Weights};
pub use connections::{ConnectionConfig, Reader, STREAM_COUNT};
pub use delta_net::DeltaNetConfig;
pub use draft::{DraftHead, Join, Seeds, draft_head};
pub use ends::{Embedding, Head};
pub use experts::{Experts, ExpertsConfig, RouterDefaults, Routing};
pub use feed_forward::{Activation, FeedForward};
pub use indexer::{IndexQueries, IndexerConfig};
pub use kimi_delta::KimiDeltaConfig;
pub use latent_attention::{LatentConfig, Selection};
pub use list::{Block, Layer, Residual, carry_selections};
pub use mamba2::MambaConfig;
use mixer::Mixer;
pub use norm::Normalization;
pub use pool::PoolShape;
pub use symmetries::{Channels, Member, Order, Side, Stream, Symmetries};
pub use table::Table;
pub use update::{LoadedLayer, Update};
