//! Qwen 4 and Qwen3.8-Flash-Next: Qwen3.5 on several streams, with low-rank mixers in place of its norms, an
//! indexer in its attention, and a table of n-grams.

mod ngrams;

use denforge_formats::{Result, ValueType, ensure};

use crate::family::Family;
use crate::layers::{Block, BlockIndexerConfig, PoolShape, Residual, STREAM_COUNT};
use crate::multimodal;
use crate::params::*;
use crate::qwen35::{self, Hybrid};
use crate::tensors::{DraftEnds, DraftNames, Fusion, SourceNames};
use crate::vllm::VllmNeeds;

const FUSIONS: &[Fusion] = &[
    Fusion::ATTENTION,
    Fusion::EXPERTS,
    Fusion::DELTA_INPUTS,
    Fusion::DELTA_RATES,
    Fusion { stem: "hc_attn_down_inject", parts: &["hc_attn_down", "hc_attn_inject"] },
    Fusion { stem: "hc_ffn_down_inject", parts: &["hc_ffn_down", "hc_ffn_inject"] },
];

pub const SPARSE: Family = Family {
    gguf_name: "qwen4exp",
    config_names: &[
        "Qwen4MoeForConditionalGeneration",
        "Qwen4MoeForCausalLM",
        "Qwen4ExpForConditionalGeneration",
        "Qwen4ExpForCausalLM",
        "qwen4_moe",
        "qwen4_moe_text",
        "qwen4_exp",
        "qwen4_exp_text",
    ],
    names: SourceNames { final_norm: "model.hyper_connection_mixer.hc_norm", ..SourceNames::USUAL },
    fusions: FUSIONS,
    draft_names: Some(DraftNames {
        block: "mtp.layers.0.",
        around: "mtp.",
        projection: &["fc_embedding", "fc_hidden"],
        embedding_norm: "pre_fc_norm_embedding",
        seed_norm: "pre_fc_norm_hidden",
        ends: DraftEnds::Mixer("hyper_connection_mixer"),
    }),
    vllm: VllmNeeds {
        unquantized: &["hc_", "ple_", "per_layer_token_embd"],
        carried: &ngrams::BUFFERS,
        ..VllmNeeds::NONE
    },
    ..qwen35::DENSE
};
pub const DENSE: Family = Family {
    config_names: &["Qwen4ForConditionalGeneration", "Qwen4ForCausalLM", "qwen4", "qwen4_text"],
    ..SPARSE
};

const RANK: Param<usize> = size("hyper_connection.low_rank").config(&["hc_lowrank"]).default(320);
const MAX_STREAMS: usize = 8;
/// llama.cpp has no key for it.
const SIGMOID_GATE: Param<bool> = flag("denforge.ssm.sigmoid_gate")
    .config(&["output_gate_type"])
    .parsed_by(|config, key| config.choice(key, &[("sigmoid", true), ("silu", false)]))
    .default(false)
    .usually(true);
const BLOCKS_KEY: &str = "attention.compress_ratios";

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    let outer = multimodal::enter_text_model(params)?;
    let is_sparse = match params.is_file() {
        true => params.keys.size(EXPERTS.key)?.is_some(),
        false => params.family.config_names != DENSE.config_names,
    };
    params.not_for_gguf(!is_sparse, "it has no experts, and llama.cpp runs Qwen 4 only with them");
    let mut hybrid = Hybrid::read(params, is_sparse)?;
    hybrid.delta_net.sigmoid_gate = params.get(SIGMOID_GATE)?;
    params.not_for_gguf(
        !hybrid.delta_net.sigmoid_gate,
        "output_gate_type is not sigmoid, which llama.cpp would silently take",
    );
    let streams = params.get(STREAM_COUNT.config(&["hc_count"]).default(4))?;
    ensure!(
        (2..=MAX_STREAMS).contains(&streams),
        "it has {streams} streams, but needs 2 to {MAX_STREAMS}; correct hc_count"
    );
    let rank = params.get(RANK)?;
    params.outline.streams = streams;
    params.outline.mixer_rank = Some(rank);
    hybrid.attention.indexer = Some(indexer(params, &hybrid, if is_sparse { 4 } else { 16 })?);
    let ngrams = ngrams::read(params, outer, &hybrid.recurrent)?;

    let block = |layer: usize| {
        let own_ngrams =
            ngrams.as_ref().filter(|(with_table, _)| *with_table == layer).map(|(_, config)| config.clone());
        let mixer = Residual::mixed("hc_attn", "attn_hyper_connection", rank).after_ngrams(own_ngrams);
        vec![
            hybrid.add_mixer(mixer, layer),
            hybrid.add_network(Residual::mixed("hc_ffn", "mlp_hyper_connection", rank)),
        ]
    };
    Ok((0..params.outline.layers + params.outline.drafts).map(block).collect())
}

fn indexer(params: &mut Params, hybrid: &Hybrid, usual_heads: usize) -> Result<BlockIndexerConfig> {
    params.config.only("indexer_kv_heads", [1])?;
    let heads = params.get(INDEX_HEADS.config(&["indexer_n_heads"]).default(usual_heads))?;
    let head_dim = params.get(INDEX_HEAD_DIM.config(&["indexer_head_dim"]).default(256))?;
    let budget = params.get(INDEX_TOP_K.config(&["indexer_budget"]).default(2048))?;
    check_limit("the indexer's number of heads", heads, 4096)?;
    check_limit("the indexer's head size", head_dim, MAX_HEAD_DIM)?;
    let rotated = hybrid.attention.rope.as_ref().map_or(0, |rope| rope.dimensions);
    ensure!(
        rotated <= head_dim,
        "the indexer's heads have {head_dim} values, and {rotated} are to be rotated; correct indexer_head_dim"
    );

    let block = block_length(params, &hybrid.recurrent)?;
    params.not_for_gguf(block == 1, "indexer_compress_ratio is 1, and llama.cpp would refuse to load it");
    let by_layer =
        Vec::from_iter(hybrid.recurrent.iter().map(|&recurrent| if recurrent { 0 } else { block as i32 }));
    params.write_list(BLOCKS_KEY, ValueType::I32, &by_layer, &vec![block as i32; params.outline.drafts]);
    Ok(BlockIndexerConfig { heads, head_dim, shape: PoolShape::new(block, budget)? })
}

fn block_length(params: &Params, recurrent: &[bool]) -> Result<usize> {
    if !params.is_file() {
        return Ok(params.config.size("indexer_compress_ratio")?.unwrap_or(4));
    }
    let stored =
        params.keys.required_per_layer::<u32>(BLOCKS_KEY, recurrent.len() + params.outline.drafts)?;
    let is_used = |&(layer, &length): &(usize, &u32)| length > 0 || recurrent.get(layer) != Some(&true);
    let lengths =
        Vec::from_iter(stored.iter().enumerate().filter(is_used).map(|(_, &length)| length as usize));
    let first = lengths.first().copied().unwrap_or(4);
    ensure!(
        first > 0 && lengths.iter().all(|&length| length == first),
        "{} must give every attention layer the same block, or llama.cpp ignores their indexers; convert the model again",
        params.keys.full(BLOCKS_KEY)
    );
    Ok(first)
}
