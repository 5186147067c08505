//! The layers that architectures are made of. A layer's constructor declares its tensors, their calibration
//! groups and its state, and its forward pass gives what it adds to the stream.

mod attention;
mod builder;
mod delta_net;
mod draft;
mod ends;
mod experts;
mod feed_forward;
mod heads;
mod indexer;
mod latent_attention;
mod list;
mod mamba2;
mod norm;
mod probes;
mod symmetries;
mod table;
mod update;

pub use attention::{AttentionConfig, KeySource};
pub use builder::{Builder, Scope, Weights};
pub use delta_net::DeltaNetConfig;
pub use draft::{DraftEnds, DraftHead, DraftNames, Join, Seeds, draft_head};
pub use ends::{Embedding, Head};
pub use experts::{Experts, ExpertsConfig, RouterDefaults, Routing};
pub use feed_forward::{Activation, FeedForward};
pub use indexer::{IndexQueries, IndexerConfig};
pub use latent_attention::LatentConfig;
pub use list::{Block, Layer, Residual};
pub use mamba2::MambaConfig;
pub use norm::Normalization;
pub use symmetries::{Channels, Member, Order, Side, Stream, Symmetries};
pub use table::Table;
pub use update::{LoadedLayer, Update};
