//! DeepSeek V3: latent attention and experts in groups. V3.2 adds the lightning indexer, and so does GLM-5.

use denforge_formats::{Context, Result, ValueType, bail, ensure};
use denforge_kernels::{ExpertGroups, Gating, Pairing, Rope};
use serde_json::json;

use crate::config::{Config, SILU};
use crate::family::Family;
use crate::layers::{
    Block, DraftNames, ExpertsConfig, IndexerConfig, LatentConfig, Layer, Residual, RouterDefaults,
};
use crate::params::*;
use crate::vllm::VllmNeeds;

pub const V3: Family = Family {
    draft_names: Some(DraftNames::TRAILING),
    vllm: VllmNeeds { settings: router_settings, ..VllmNeeds::NONE },
    ..Family::new("deepseek2", &["DeepseekV3ForCausalLM", "deepseek_v3"])
};
pub const V32: Family =
    Family { gguf_name: "deepseek32", config_names: &["DeepseekV32ForCausalLM", "deepseek_v32"], ..V3 };
pub const GLM: Family = Family {
    gguf_name: "glm-dsa",
    config_names: &["GlmMoeDsaForCausalLM", "glm_moe_dsa"],
    vllm: VllmNeeds {
        settings: || {
            let mut settings = router_settings();
            settings["indexer_rope_interleave"] = json!(true);
            settings
        },
        ..VllmNeeds::NONE
    },
    ..V3
};

fn router_settings() -> serde_json::Value {
    json!({ "scoring_func": "sigmoid", "topk_method": "noaux_tc" })
}

const LATENT_RANK: Param<usize> = size("attention.kv_lora_rank").config(&["kv_lora_rank"]).default(512);
const KEY_DIM: Param<usize> = size("attention.key_length_mla");
const HEAD_VALUE_DIM: Param<usize> = size("attention.value_length_mla").config(&["v_head_dim"]);
/// A tenth of YaRN's `mscale_all_dim`.
const YARN_WEIGHT: Param<f32> = positive("rope.scaling.yarn_log_multiplier");
const INDEXER_TYPES_KEY: &str = "attention.indexer.types";
/// From this context on, llama.cpp takes a GLM file with no list of indexers to share them.
const SHARING_CONTEXT: usize = 1 << 20;

/// What tells the three apart, with transformers' defaults for each.
pub struct Version {
    context: usize,
    epsilon: f32,
    query_rank: usize,
    plain_dim: usize,
    value_dim: usize,
    groups: ExpertGroups,
    /// How it rotates, and its usual number of heads.
    indexer: Option<(Pairing, usize)>,
}

pub const VERSION_3: Version = Version {
    context: 4096,
    epsilon: 1e-6,
    query_rank: 1536,
    plain_dim: 128,
    value_dim: 128,
    groups: ExpertGroups { count: 8, used: 4 },
    indexer: None,
};
pub const VERSION_32: Version =
    Version { context: 163_840, indexer: Some((Pairing::Halves, 64)), ..VERSION_3 };
pub const VERSION_GLM: Version = Version {
    context: 202_752,
    epsilon: 1e-5,
    query_rank: 2048,
    plain_dim: 192,
    value_dim: 256,
    groups: ExpertGroups { count: 1, used: 1 },
    indexer: Some((Pairing::Adjacent, 32)),
};

pub fn read(params: &mut Params, version: &Version) -> Result<Vec<Block>> {
    refuse_other_models(params.config)?;
    let layers = params.read_layers_before_drafts()?;
    // llama.cpp runs one draft block, and no more.
    let drafts = params.trailing_drafts()?.min(1);
    params.outline.drafts = drafts;
    params.extras.first_free_block = Some(layers);
    params.outline.context = params.get(CONTEXT.default(version.context))?;
    params.outline.width = params.get(WIDTH)?;
    let dense_width = params.get(FEED_FORWARD)?;
    params.outline.vocabulary = params.vocabulary()?;
    params.outline.epsilon = params.get(EPSILON.default(version.epsilon))?;
    params.outline.head_takes_scale = false;
    params.tie_head(params.config.is_set("tie_word_embeddings")?);
    let attention = attention(params, version)?;

    let dense_layers = params.derive(DENSE_LAYERS, |params| {
        let listed = params.config.leading_layers("mlp_layer_types", layers, "dense", "sparse")?;
        Ok(listed.unwrap_or(params.require(DENSE_LAYERS.default(3))?).min(layers))
    })?;
    let count = params.get(EXPERTS.config(&["n_routed_experts", "num_local_experts"]).default(256))?;
    let experts = ExpertsConfig::new(count, params.get(EXPERTS_USED.default(8))?, params.get(EXPERT_WIDTH)?)?;
    let experts =
        experts.with_biased_router(params, RouterDefaults { groups: version.groups, scale: 2.5 })?;
    // In DeepSeek V2's files, which have the same architecture, an absent key means a softmax.
    let absent = if version.indexer.is_some() { Gating::Sigmoid } else { Gating::Softmax };
    if params.get(GATING.default(Gating::Sigmoid).file_default(absent))? != Gating::Sigmoid {
        bail!("{} is not sigmoid, as in DeepSeek V2; use V3 or later", params.keys.full(GATING.key));
    }
    let shared = params.get(SHARED_EXPERTS.config(&["n_shared_experts"]).default(1))?;
    params.write_drafts();

    let block = |layer: usize| {
        let mixer = Residual::normed("attn_norm", "input_layernorm");
        let network = Residual::normed("ffn_norm", "post_attention_layernorm");
        let network = if layer < dense_layers {
            network.plus("mlp", Layer::FeedForward(dense_width))
        } else {
            let routed = network.plus("mlp", Layer::Experts(experts));
            routed.plus("mlp.shared_experts", Layer::SharedExperts(shared * experts.width))
        };
        vec![mixer.plus("self_attn", Layer::LatentAttention(attention.clone())), network]
    };
    Ok((0..layers + drafts).map(block).collect())
}

fn refuse_other_models(config: Config) -> Result<()> {
    config.only("hidden_act", SILU)?;
    config.only("attention_bias", [false])?;
    config.only("mlp_bias", [false])?;
    config.only("moe_layer_freq", [1])?;
    config.only("rope_interleave", [true])
}

/// Of a head's keys and of its values.
fn head_sizes(params: &mut Params, version: &Version, rope_dim: usize) -> Result<[usize; 2]> {
    // A file from before llama.cpp cached the latent has `attn_kv_b` whole, and the keys of ordinary attention.
    if params.is_file() && version.indexer.is_none() && params.find(KEY_DIM)?.is_none() {
        let heads = params.require(HEADS)?;
        ensure!(
            params.find(KV_HEADS)?.unwrap_or(heads) == heads,
            "{} is missing; convert the model again",
            params.keys.full(KEY_DIM.key)
        );
        params.not_for_gguf(
            true,
            "it has attn_kv_b in one piece, and llama.cpp would look for that in the new file",
        );
        let [key_dim, value_dim] = [params.require(HEAD_DIM)?, params.require(VALUE_DIM)?];
        return Ok([params.set(KEY_DIM, key_dim), params.set(HEAD_VALUE_DIM, value_dim)]);
    }
    let plain_dim = params.config.size("qk_nope_head_dim")?.unwrap_or(version.plain_dim);
    Ok([
        params.derive(KEY_DIM, |_| Ok(plain_dim + rope_dim))?,
        params.get(HEAD_VALUE_DIM.default(version.value_dim))?,
    ])
}

fn attention(params: &mut Params, version: &Version) -> Result<LatentConfig> {
    let config = params.config;
    let heads = params.get(HEADS)?;
    config.only("num_key_value_heads", [heads])?;
    params.set(KV_HEADS, 1);
    // An absent rank is the default, and `null` is none.
    let absent_rank = if config.mentions("q_lora_rank") { 0 } else { version.query_rank };
    let query_rank = params.get(QUERY_RANK.default(absent_rank).file_default(0))?;
    let latent_rank = params.get(LATENT_RANK)?;
    let rope_dim = params.get(ROPE_DIM.config(&["qk_rope_head_dim"]).default(64))?;
    let [key_dim, value_dim] = head_sizes(params, version, rope_dim)?;
    let row = params.set(HEAD_DIM, latent_rank + rope_dim);
    params.set(VALUE_DIM, latent_rank);
    check_limit("the number of heads", heads, 4096)?;
    check_limit("the head size", row.max(key_dim).max(value_dim), MAX_HEAD_DIM)?;
    ensure!(
        rope_dim < key_dim && rope_dim.is_multiple_of(2),
        "{rope_dim} of a head's {key_dim} values cannot be rotated in pairs; correct qk_rope_head_dim"
    );
    let Outline { layers, drafts, vocabulary, .. } = params.outline;
    let is_taken_for_lite = matches!((layers, vocabulary), (26 | 27, _) | (48, 128_256));
    params.not_for_gguf(
        version.indexer.is_none() && query_rank > 0 && is_taken_for_lite,
        "it has q_lora_rank, which llama.cpp ignores in a model with this number of layers",
    );
    params.not_for_gguf(
        query_rank == 0 && drafts > 0,
        "its draft block has no q_lora_rank, which llama.cpp needs",
    );

    let (rope, yarn_gain) = rotation(params, rope_dim, version)?;
    let indexer = version.indexer.map(|(pairing, heads)| indexer(params, pairing, heads)).transpose()?;
    ensure!(
        indexer.is_none_or(|indexer| query_rank > 0 && indexer.head_dim >= rope_dim),
        "the indexer needs a q_lora_rank, and an index_head_dim of at least qk_rope_head_dim; correct them"
    );
    Ok(LatentConfig {
        heads,
        query_rank: (query_rank > 0).then_some(query_rank),
        latent_rank,
        plain_dim: key_dim - rope_dim,
        value_dim,
        rope: Rope { head_dim: row, ..rope },
        scale: yarn_gain * yarn_gain / (key_dim as f32).sqrt(),
        indexer,
    })
}

/// With the factor by which YaRN lengthens whole queries and keys, and not only their rotated values.
fn rotation(params: &mut Params, dimensions: usize, version: &Version) -> Result<(Rope, f32)> {
    let (key, section) = scaling_section(params.config)?;
    section.only(SHARE, [1]).within(key)?;
    let base = section.positive("rope_theta")?.unwrap_or(params.require(ROPE_BASE)?);
    let plain = RopeConfig::plain(dimensions, params.set(ROPE_BASE, base));
    let Some(yarn) = Yarn::read(params, section, &["mscale", "mscale_all_dim"]).within(key)? else {
        return Ok((plain.rotation(&[]), 1.0));
    };
    yarn.write_with_ramp(params);
    let weight = params.derive(YARN_WEIGHT, |_| {
        let all = section.required_positive("mscale_all_dim").within(key)?;
        ensure!(
            section.positive("mscale")? == Some(all),
            "{key}: an mscale other than mscale_all_dim is not implemented; use a model without it"
        );
        Ok(0.1 * all)
    })?;
    params.not_for_gguf(
        version.indexer.is_some() && weight != 0.1,
        "mscale_all_dim is not 1, and llama.cpp would silently scale the rotated values",
    );
    Ok((plain.rotation(&plain.yarn_divisors(yarn)), 1.0 + weight * yarn.factor.ln()))
}

fn indexer(params: &mut Params, pairing: Pairing, usual_heads: usize) -> Result<IndexerConfig> {
    let Outline { layers, context, .. } = params.outline;
    let config = params.config;
    config.only("indexer_rope_interleave", [pairing == Pairing::Adjacent])?;
    // GLM-5.2 lets layers share an earlier layer's choice.
    config.only("indexer_types", [json!(vec!["full"; layers])])?;
    config.only("index_topk_freq", [1])?;
    config.refuse("index_topk_pattern")?;
    if pairing == Pairing::Adjacent {
        let unlisted = !params.is_file() || context < SHARING_CONTEXT;
        let own = params.keys.per_layer(INDEXER_TYPES_KEY, layers)?.unwrap_or(vec![unlisted; layers]);
        ensure!(!own.contains(&false), "layers that share an indexer are not implemented; use GLM-5 or 5.1");
        params.write_list(INDEXER_TYPES_KEY, ValueType::Bool, &own, &[]);
    }
    let heads = params.get(INDEX_HEADS.default(usual_heads))?;
    let head_dim = params.get(INDEX_HEAD_DIM)?;
    let top_k = params.get(INDEX_TOP_K.default(2048))?;
    check_limit("the indexer's number of heads", heads, 4096)?;
    check_limit("the indexer's head size", head_dim, MAX_HEAD_DIM)?;
    check_limit("the indexer's top k", top_k, 1 << 16)?;
    params.not_for_gguf(
        !head_dim.is_power_of_two() || head_dim < 64,
        "index_head_dim must be a power of two from 64 on, or llama.cpp's rotation of the indexer's keys fails",
    );
    Ok(IndexerConfig { heads, head_dim, top_k, pairing })
}
