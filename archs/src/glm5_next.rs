//! GLM-5.3-Flash: GLM-5 behind hyper-connections. Most layers have Kimi's delta attention, and the others have
//! latent attention with no rotation and an indexer that pools its keys.

use denforge_formats::{Result, ValueType, ensure};
use denforge_kernels::Swiglu;
use serde_json::{Value, json};

use crate::deepseek3::indexer::{self, IndexerKind};
use crate::deepseek3::networks::{NetworkDefaults, Networks};
use crate::deepseek3::{self, VERSION_GLM, Version, attention};
use crate::family::Family;
use crate::layers::{
    Activation, Block, ConnectionConfig, KimiDeltaConfig, LatentConfig, Layer, Residual, carry_selections,
};
use crate::multimodal;
use crate::params::*;
use crate::qwen35::{LAYER_KINDS, at_interval};
use crate::vllm::VllmNeeds;

pub const FAMILY: Family = Family {
    gguf_name: "glm5-next",
    config_names: &["Glm5NextForConditionalGeneration", "glm5_next"],
    vllm: VllmNeeds { settings, unquantized: &["attn_", "indexer"], ..VllmNeeds::NONE },
    respell: multimodal::text_name,
    ties_head: multimodal::ties_head_if_told,
    ..deepseek3::V3
};

fn settings(config: &Value) -> Value {
    let mut settings = deepseek3::glm_settings(config);
    settings["mhc"] = json!(true);
    settings["mla_use_nope"] = json!(true);
    settings
}

const VERSION: Version = Version {
    context: 1 << 20,
    query_rank: 1536,
    plain_dim: 256,
    rotates: false,
    indexer: Some(IndexerKind::PooledGlm),
    networks: NetworkDefaults { experts: 288, ..VERSION_GLM.networks },
    ..VERSION_GLM
};
/// For routed experts, and for every other network.
const LIMIT_KEYS: [&str; 2] = ["swiglu_clamp_exp", "swiglu_clamp_shexp"];
/// Of the indexer's LayerNorm. transformers has no setting for it.
const INDEX_EPSILON_KEY: &str = "attention.layer_norm_epsilon";

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    deepseek3::read_outline(params, &VERSION)?;
    params.config.only("attention_bias", [false])?;
    params.config.only("mhc", [true])?;
    params.config.only("mla_use_nope", [true])?;
    params.keys.only(INDEX_EPSILON_KEY, 1e-6)?;
    params.write(INDEX_EPSILON_KEY, 1e-6f32);
    params.read_head_of_its_own();
    params.outline.head_takes_scale = false;
    params.outline.drafts_have_one_stream = true;
    let attentions = attention::read(params, &VERSION)?;
    let recurrent = recurrent_layers(params)?;
    let latent = attentions.iter().zip(&recurrent).filter(|(_, is_recurrent)| !**is_recurrent);
    indexer::check_first(latent.map(|(attention, _)| attention.selection))?;
    let delta = KimiDeltaConfig::read(params, attentions[0].heads)?;
    let connections = ConnectionConfig::read(params)?;
    connections.write_epsilon(params);
    let networks = Networks::read(params, VERSION.networks)?;
    params.outline.activation = Activation::Swiglu(Swiglu::clamped(limit(params)?));
    params.write_drafts();

    let block = |(layer, attention)| {
        let mut mixer = Residual::normed("attn_norm", "input_layernorm");
        let mut network = Residual::normed("ffn_norm", "post_attention_layernorm");
        // A draft block is past the list.
        if layer < recurrent.len() {
            mixer = mixer.connected("hc_attn", connections);
            network = network.connected("hc_ffn", connections);
        }
        let is_recurrent = recurrent.get(layer) == Some(&true);
        let attention = if is_recurrent {
            Layer::KimiDelta(delta)
        } else {
            Layer::LatentAttention(LatentConfig { output_takes_scale: false, ..attention })
        };
        vec![mixer.plus("self_attn", attention), networks.add_to(network, layer)]
    };
    let mut blocks = Vec::from_iter(attentions.into_iter().enumerate().map(block));
    carry_selections(&mut blocks, &mut params.outline);
    Ok(blocks)
}

/// A file gives such a layer no heads of keys.
fn recurrent_layers(params: &mut Params) -> Result<Vec<bool>> {
    let Outline { layers, drafts, .. } = params.outline;
    let recurrent = if params.is_file() {
        params
            .keys
            .required_per_layer::<u32>(KV_HEADS.key, layers)?
            .into_iter()
            .map(|heads| heads == 0)
            .collect()
    } else {
        params
            .config
            .per_layer("layer_types", layers, &LAYER_KINDS)?
            .unwrap_or_else(|| at_interval(layers, 4))
    };
    let heads = Vec::from_iter(recurrent.iter().map(|&recurrent| i32::from(!recurrent)));
    params.write_list(KV_HEADS.key, ValueType::I32, &heads, &vec![1; drafts]);
    Ok(recurrent)
}

/// SwiGLU's clamp, which may be infinite.
fn limit(params: &mut Params) -> Result<f32> {
    let Outline { layers, drafts, .. } = params.outline;
    let mut limit = params.config.positive("swiglu_limit")?.unwrap_or(10.0);
    if params.is_file() {
        let routed = params.keys.per_layer::<f32>(LIMIT_KEYS[0], layers)?.unwrap_or(vec![0.0]);
        let others = params.keys.per_layer::<f32>(LIMIT_KEYS[1], layers)?.unwrap_or_default();
        limit = routed[0];
        ensure!(
            routed.iter().chain(&others).all(|&other| other == limit),
            "{} differs between networks, which is not implemented; use a model with one limit",
            params.keys.full(LIMIT_KEYS[0])
        );
    }
    for key in LIMIT_KEYS {
        params.write_list(key, ValueType::F32, &vec![limit; layers], &vec![limit; drafts]);
    }
    Ok(if limit > 1e-6 { limit } else { f32::INFINITY })
}
