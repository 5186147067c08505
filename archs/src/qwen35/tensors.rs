//! Qwen3.5's tensor table.

use denforge_kernels::DeltaShape;

use super::Qwen35;
use crate::multimodal::{SOURCE_EMBEDDING, SOURCE_HEAD};
use crate::table::{Origin, Table, projections};
use crate::transposition::{Axis, Transposition};
use crate::{Role, TensorSpec};

const READS: Role = Role::Linear { group: 0 };
const WRITES: Role = Role::Linear { group: 1 };

fn norm(table: &mut Table, stem: &str, source: &str, width: usize) {
    let origin = Origin::PlusOne(table.source(&format!("{source}.weight")));
    table.derive(&format!("{stem}.weight"), origin, &[width], Role::Float);
}

fn attention(table: &mut Table, &Qwen35 { width, heads, .. }: &Qwen35) {
    let (queries, keys) = (heads.heads * heads.head_dim, heads.kv_heads * heads.head_dim);
    for (part, rows) in [("q", 2 * queries), ("k", keys), ("v", keys)] {
        table.weight(&format!("attn_{part}"), &format!("self_attn.{part}_proj"), &[rows, width], READS);
    }
    norm(table, "attn_q_norm", "self_attn.q_norm", heads.head_dim);
    norm(table, "attn_k_norm", "self_attn.k_norm", heads.head_dim);
    table.weight("attn_output", "self_attn.o_proj", &[width, queries], WRITES);
}

fn delta_net(table: &mut Table, &Qwen35 { width, delta, taps, .. }: &Qwen35) {
    let (DeltaShape { key_heads, value_heads, value_dim, .. }, values, channels) =
        (delta, delta.values(), delta.channels());
    // A checkpoint keeps each key head's value heads together; GGUF deals them out in turn.
    let dealt = |axis, run| {
        Transposition { axis, outer: key_heads, inner: value_heads / key_heads, run }.unless_trivial()
    };
    let (by_head, by_value) = (dealt(Axis::Rows { first: 0 }, 1), dealt(Axis::Rows { first: 0 }, value_dim));
    let after_keys = dealt(Axis::Rows { first: 2 * delta.keys() }, value_dim);

    table.weight("attn_qkv", "linear_attn.in_proj_qkv", &[channels, width], READS).transposition = after_keys;
    table.weight("attn_gate", "linear_attn.in_proj_z", &[values, width], READS).transposition = by_value;
    table.may_fuse("attn_qkv_gate");
    // These have a row for each head, and their errors stay in its state.
    for (stem, source) in [("ssm_beta", "linear_attn.in_proj_b"), ("ssm_alpha", "linear_attn.in_proj_a")] {
        let spec = table.weight(stem, source, &[value_heads, width], Role::Precise);
        (spec.transposition, spec.takes_scale) = (by_head, true);
    }
    table.may_fuse("ssm_beta_alpha");

    let convolution = Origin::Reshaped(table.source("linear_attn.conv1d.weight"), vec![channels, 1, taps]);
    table.derive("ssm_conv1d.weight", convolution, &[channels, taps], Role::Float).transposition = after_keys;
    table.copy("ssm_dt.bias", "linear_attn.dt_bias", &[value_heads], Role::Float).transposition = by_head;
    let decay = Origin::NegatedExp(table.source("linear_attn.A_log"));
    table.derive("ssm_a", decay, &[value_heads], Role::Float).transposition = by_head;
    table.weight("ssm_norm", "linear_attn.norm", &[value_dim], Role::Float);
    table.weight("ssm_out", "linear_attn.out_proj", &[width, values], WRITES).transposition =
        dealt(Axis::Columns, value_dim);
}

fn mixer(table: &mut Table, model: &Qwen35, recurrent: bool) {
    norm(table, "attn_norm", "input_layernorm", model.width);
    if recurrent { delta_net(table, model) } else { attention(table, model) }
}

fn network(table: &mut Table, &Qwen35 { width, ffn_width, experts, .. }: &Qwen35) {
    norm(table, "post_attention_norm", "post_attention_layernorm", width);
    let Some(experts) = experts else {
        return table.feed_forward("", projections("mlp"), &[ffn_width, width], [0, 1]);
    };
    experts.list(table, ["mlp.gate", "mlp.experts"], width, 0);
    table.weight("ffn_gate_inp_shexp", "mlp.shared_expert_gate", &[1, width], Role::Float);
    table.feed_forward("_shexp", projections("mlp.shared_expert"), &[ffn_width, width], [2, 3]);
}

fn draft_block(table: &mut Table, model: &Qwen35) {
    let (prefix, width) = (format!("blk.{}.", model.layers()), model.width);
    table.enter(TensorSpec::DRAFT, &prefix, "mtp.layers.0.");
    mixer(table, model, false);
    network(table, model);
    table.enter(TensorSpec::DRAFT, &format!("{prefix}nextn."), "mtp.");
    table.weight("eh_proj", "fc", &[width, 2 * width], READS);
    for (stem, source) in
        [("enorm", "pre_fc_norm_embedding"), ("hnorm", "pre_fc_norm_hidden"), ("shared_head_norm", "norm")]
    {
        norm(table, stem, source, width);
    }
}

pub fn table(model: &Qwen35) -> Vec<TensorSpec> {
    let (embedding, mut table) = ([model.vocabulary, model.width], Table::default());
    table.copy("token_embd.weight", SOURCE_EMBEDDING, &embedding, Role::Embedding);
    for (layer, &recurrent) in model.recurrent.iter().enumerate() {
        let (prefix, source_prefix) = (format!("blk.{layer}."), format!("model.layers.{layer}."));
        table.enter(1 + 2 * layer, &prefix, &source_prefix);
        mixer(&mut table, model, recurrent);
        table.enter(2 + 2 * layer, &prefix, &source_prefix);
        network(&mut table, model);
    }
    table.enter(1 + 2 * model.layers(), "", "");
    norm(&mut table, "output_norm", "model.norm", model.width);
    if !model.tied {
        table.copy("output.weight", SOURCE_HEAD, &embedding, Role::Head);
    }
    if model.drafts {
        draft_block(&mut table, model);
    }
    table.specs
}
