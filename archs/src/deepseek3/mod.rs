//! DeepSeek V3: latent attention and experts in groups, which Kimi K2 and GLM-4.7-Flash have too. V3.2 adds the
//! lightning indexer, and so does GLM-5.

pub mod attention;
mod families;
pub mod indexer;
pub mod networks;

use denforge_formats::Result;
use denforge_kernels::ExpertGroups;

use crate::config::SILU;
use crate::layers::{Block, Layer, Residual, RouterDefaults, carry_selections};
use crate::multimodal;
use crate::params::*;
pub use families::*;
use indexer::IndexerKind;
use networks::{NetworkDefaults, Networks};

/// What tells them apart, with transformers' defaults for each.
pub struct Version {
    pub context: usize,
    pub epsilon: f32,
    pub query_rank: usize,
    pub plain_dim: usize,
    pub value_dim: usize,
    pub rotates: bool,
    pub indexer: Option<IndexerKind>,
    pub networks: NetworkDefaults,
}

pub const NO_GROUPS: ExpertGroups = ExpertGroups { count: 1, used: 1 };

pub const VERSION_3: Version = Version {
    context: 4096,
    epsilon: 1e-6,
    query_rank: 1536,
    plain_dim: 128,
    value_dim: 128,
    rotates: true,
    indexer: None,
    networks: NetworkDefaults {
        dense_layers: 3,
        experts: 256,
        used: 8,
        router: RouterDefaults { groups: ExpertGroups { count: 8, used: 4 }, scale: 2.5 },
    },
};
pub const VERSION_32: Version =
    Version { context: 163_840, indexer: Some(IndexerKind::DeepSeek), ..VERSION_3 };
pub const VERSION_GLM: Version = Version {
    context: 202_752,
    epsilon: 1e-5,
    query_rank: 2048,
    plain_dim: 192,
    value_dim: 256,
    rotates: true,
    indexer: Some(IndexerKind::Glm),
    networks: NetworkDefaults {
        router: RouterDefaults { groups: NO_GROUPS, scale: 2.5 },
        ..VERSION_3.networks
    },
};
pub const VERSION_GLM_FLASH: Version = Version {
    query_rank: 768,
    indexer: None,
    networks: NetworkDefaults {
        dense_layers: 1,
        experts: 64,
        used: 4,
        router: RouterDefaults { groups: NO_GROUPS, scale: 1.8 },
    },
    ..VERSION_GLM
};

pub fn read(params: &mut Params, version: &Version) -> Result<Vec<Block>> {
    read_outline(params, version)?;
    params.config.only("attention_bias", [false])?;
    params.config.only("rope_interleave", [true])?;
    params.outline.head_takes_scale = false;
    let attentions = attention::read(params, version)?;
    indexer::check_first(attentions.iter().map(|attention| attention.selection))?;
    let networks = Networks::read(params, version.networks)?;
    params.write_drafts();

    let block = |(layer, attention)| {
        vec![
            Residual::normed("attn_norm", "input_layernorm")
                .plus("self_attn", Layer::LatentAttention(attention)),
            networks.add_to(Residual::normed("ffn_norm", "post_attention_layernorm"), layer),
        ]
    };
    let mut blocks = Vec::from_iter(attentions.into_iter().enumerate().map(block));
    carry_selections(&mut blocks, &mut params.outline);
    Ok(blocks)
}

/// Of a model whose draft block is numbered as one more layer.
pub fn read_outline(params: &mut Params, version: &Version) -> Result<()> {
    multimodal::enter_text_model(params)?;
    params.config.only("hidden_act", SILU)?;
    let layers = params.read_layers_before_drafts()?;
    // llama.cpp runs one draft block, and no more.
    params.outline.drafts = params.trailing_drafts()?.min(1);
    params.extras.first_free_block = Some(layers);
    params.outline.context = params.get(CONTEXT.default(version.context))?;
    params.outline.width = params.get(WIDTH)?;
    params.get(FEED_FORWARD)?;
    params.outline.vocabulary = params.vocabulary()?;
    params.outline.epsilon = params.get(EPSILON.default(version.epsilon))?;
    Ok(())
}
