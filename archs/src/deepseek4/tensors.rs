//! DeepSeek V4's tensor table, under the released names.

use denforge_kernels::{STREAM_WEIGHTS, STREAMS};

use super::{DeepSeek4, SPARSE_RATIO};
use crate::table::{Origin, Table};
use crate::{Role, TensorSpec};

/// From the names that transformers uses in memory or saves to the released ones, in this order.
#[rustfmt::skip]
const RENAMES: [(&str, &str); 27] = [
    ("embed_tokens.", "embed."), ("lm_head.", "head."), ("hc_head.hc_", "hc_head_"),
    (".attn_hc.", ".hc_attn_"), (".ffn_hc.", ".hc_ffn_"),
    (".input_layernorm.", ".attn_norm."), (".post_attention_layernorm.", ".ffn_norm."),
    (".self_attn.", ".attn."), (".mlp.", ".ffn."), (".attn.norm.", ".attn.kv_norm."),
    (".compressor.indexer.scorer.", ".indexer."), (".compressor.indexer.q_b_proj.", ".indexer.wq_b."),
    (".compressor.indexer.", ".indexer.compressor."), (".compressor.kv_norm.", ".compressor.norm."),
    (".compressor.gate_proj.", ".compressor.wgate."), (".position_bias", ".ape"), (".sinks", ".attn_sink"),
    (".q_a_proj.", ".wq_a."), (".q_b_proj.", ".wq_b."), (".kv_proj.", ".wkv."), (".o_a_proj.", ".wo_a."),
    (".o_b_proj.", ".wo_b."), (".q_a_norm.", ".q_norm."), (".e_score_correction_bias", ".bias"),
    (".gate_proj.", ".w1."), (".down_proj.", ".w2."), (".up_proj.", ".w3."),
];

pub fn released_name(name: &str) -> String {
    let mut name = name.strip_prefix("model.").unwrap_or(name).to_owned();
    for (from, to) in RENAMES {
        if name.contains(from) {
            name = name.replace(from, to);
        }
    }
    name
}

fn connection(table: &mut Table, stem: &str, source: &str, [weights, scales]: [usize; 2], width: usize) {
    for (part, shape) in [("fn", &[weights, STREAMS * width][..]), ("base", &[weights]), ("scale", &[scales])]
    {
        table.copy(&format!("{stem}_{part}.weight"), &format!("{source}_{part}"), shape, Role::Float);
    }
}

fn compressor(table: &mut Table, stem: &str, source: &str, ratio: usize, [entry, width]: [usize; 2]) {
    let rows = if ratio == SPARSE_RATIO { 2 * entry } else { entry };
    table.weight(&format!("{stem}_kv"), &format!("{source}.wkv"), &[rows, width], Role::Precise);
    table.weight(&format!("{stem}_gate"), &format!("{source}.wgate"), &[rows, width], Role::Precise);
    table.copy(&format!("{stem}_ape.weight"), &format!("{source}.ape"), &[ratio, rows], Role::Float);
    table.weight(&format!("{stem}_norm"), &format!("{source}.norm"), &[entry], Role::Float);
}

fn attention(table: &mut Table, model: &DeepSeek4, ratio: usize) {
    let DeepSeek4 {
        width,
        heads,
        head_dim,
        query_rank,
        output_groups: parts,
        index_heads,
        index_head_dim,
        ..
    } = *model;
    let (first, linear, ranks) =
        (table.specs.len(), |group| Role::Linear { group }, parts * model.output_rank);
    connection(table, "hc_attn", "hc_attn", [STREAM_WEIGHTS, 3], width);
    table.weight("attn_norm", "attn_norm", &[width], Role::Float);
    table.weight("attn_q_a", "attn.wq_a", &[query_rank, width], linear(0));
    table.weight("attn_q_a_norm", "attn.q_norm", &[query_rank], Role::Float);
    table.weight("attn_q_b", "attn.wq_b", &[heads * head_dim, query_rank], linear(1));
    table.weight("attn_kv", "attn.wkv", &[head_dim, width], linear(0));
    table.weight("attn_kv_a_norm", "attn.kv_norm", &[head_dim], Role::Float);
    table.copy("attn_sinks.weight", "attn.attn_sink", &[heads], Role::Float);
    if ratio > 0 {
        compressor(table, "attn_compressor", "attn.compressor", ratio, [head_dim, width]);
    }
    if ratio == SPARSE_RATIO {
        compressor(table, "indexer_compressor", "attn.indexer.compressor", ratio, [index_head_dim, width]);
        table.weight(
            "indexer.attn_q_b",
            "attn.indexer.wq_b",
            &[index_heads * index_head_dim, query_rank],
            linear(1),
        );
        table.weight("indexer.proj", "attn.indexer.weights_proj", &[index_heads, width], Role::Precise);
    }
    table.weight(
        "attn_output_a",
        "attn.wo_a",
        &[ranks, heads * head_dim / parts],
        Role::Grouped { group: 2, parts },
    );
    table.weight("attn_output_b", "attn.wo_b", &[width, ranks], linear(3));
    // llama.cpp fails to load a file in which any of these has a tensor scale.
    table.specs[first..].iter_mut().for_each(|spec| spec.takes_scale = false);
}

fn experts(table: &mut Table, model: &DeepSeek4, hashed: bool) {
    let DeepSeek4 { width, experts, expert_width, .. } = *model;
    connection(table, "hc_ffn", "hc_ffn", [STREAM_WEIGHTS, 3], width);
    table.weight("ffn_norm", "ffn_norm", &[width], Role::Float);
    table.weight("ffn_gate_inp", "ffn.gate", &[experts, width], Role::Float);
    if hashed {
        let shape = [model.vocabulary, model.experts_used];
        table.copy("ffn_gate_tid2eid.weight", "ffn.gate.tid2eid", &shape, Role::Lookup { experts });
    } else {
        table.copy("exp_probs_b.bias", "ffn.gate.bias", &[experts], Role::Float);
    }
    let sources = |stem: &str| ["w1", "w3", "w2"].map(|part| format!("{stem}.{part}"));
    table.feed_forward(
        "_shexp",
        sources("ffn.shared_experts"),
        &[model.shared_experts * expert_width, width],
        [0, 1],
    );
    table.feed_forward("_exps", sources("ffn.experts.*"), &[experts, expert_width, width], [2, 3]);
}

fn draft_block(table: &mut Table, model: &DeepSeek4) {
    let width = model.width;
    table.enter(TensorSpec::DRAFT, &format!("blk.{}.", model.layers.len()), "mtp.0.");
    attention(table, model, 0);
    experts(table, model, false);
    let halves =
        Origin::SideBySide(["e_proj.weight", "h_proj.weight"].map(|name| table.source(name)), [width; 2]);
    table.derive("nextn.eh_proj.weight", halves, &[width, 2 * width], Role::Linear { group: 0 });
    for (stem, source) in [("enorm", "enorm"), ("hnorm", "hnorm"), ("shared_head_norm", "norm")] {
        table.weight(&format!("nextn.{stem}"), source, &[width], Role::Float);
    }
}

pub fn table(model: &DeepSeek4) -> Vec<TensorSpec> {
    let (embedding, mut table) = ([model.vocabulary, model.width], Table::default());
    table.weight("token_embd", "embed", &embedding, Role::Embedding);
    for (index, layer) in model.layers.iter().enumerate() {
        let prefixes = (format!("blk.{index}."), format!("layers.{index}."));
        table.enter(1 + 2 * index, &prefixes.0, &prefixes.1);
        attention(&mut table, model, layer.ratio);
        table.enter(2 + 2 * index, &prefixes.0, &prefixes.1);
        experts(&mut table, model, index < model.hash_layers);
    }
    table.enter(1 + 2 * model.layers.len(), "", "");
    connection(&mut table, "output_hc", "hc_head", [STREAMS, 1], model.width);
    table.weight("output_norm", "norm", &[model.width], Role::Float);
    // llama.cpp would load a scale here and silently ignore it.
    table.weight("output", "head", &embedding, Role::Head).takes_scale = false;
    if model.draft.is_some() {
        draft_block(&mut table, model);
    }
    table.specs
}
