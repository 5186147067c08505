//! Cohere2-MoE's tensor table.

use super::Cohere2Moe;
pub use crate::multimodal::{SOURCE_EMBEDDING, SOURCE_HEAD};
use crate::table::{Table, projections};
use crate::{Role, TensorSpec};

/// GGUF stems after `nextn.`, and source stems.
pub const OPTIONAL_DRAFT: [(&str, &str); 3] = [
    ("embed_tokens", "embed_tokens"),
    ("shared_head_head", "shared_head.head"),
    ("shared_head_norm", "shared_head.norm"),
];

fn block(table: &mut Table, model: &Cohere2Moe, layer: usize, stage: usize) {
    let Cohere2Moe { width, heads, experts, expert_width, .. } = *model;
    let (queries, keys) = (heads.heads * heads.head_dim, heads.kv_heads * heads.head_dim);
    table.enter(stage, &format!("blk.{layer}."), &format!("model.layers.{layer}."));
    table.weight("attn_norm", "input_layernorm", &[width], Role::Float);
    for (part, rows) in [("q", queries), ("k", keys), ("v", keys)] {
        table.weight(
            &format!("attn_{part}"),
            &format!("self_attn.{part}_proj"),
            &[rows, width],
            Role::Linear { group: 0 },
        );
    }
    table.weight("attn_output", "self_attn.o_proj", &[width, queries], Role::Linear { group: 1 });
    // One norm feeds both branches, so a gate reads what the queries do.
    if layer < model.dense_layers {
        return table.feed_forward("", projections("mlp"), &[model.dense_width, width], [0, 2]);
    }
    table.weight("ffn_gate_inp", "mlp.gate", &[experts, width], Role::Float);
    table.feed_forward("_exps", projections("mlp.experts.*"), &[experts, expert_width, width], [2, 3]);
    if model.shared_experts > 0 {
        table.feed_forward(
            "_shexp",
            projections("mlp.shared_experts"),
            &[model.shared_experts * expert_width, width],
            [0, 4],
        );
    }
}

pub fn table(model: &Cohere2Moe) -> Vec<TensorSpec> {
    let (Cohere2Moe { width, vocabulary, .. }, mut table) = (model, Table::default());
    let (width, embedding) = (*width, [*vocabulary, *width]);
    table.copy("token_embd.weight", SOURCE_EMBEDDING, &embedding, Role::Embedding);
    (0..model.layers()).for_each(|layer| block(&mut table, model, layer, 1 + layer));
    table.enter(1 + model.layers(), "", "");
    table.weight("output_norm", "model.norm", &[width], Role::Float);
    if !model.tied {
        table.copy("output.weight", SOURCE_HEAD, &embedding, Role::Head);
    }
    for (layer, present) in (model.layers()..).zip(&model.drafts) {
        block(&mut table, model, layer, TensorSpec::DRAFT);
        table.weight("nextn.eh_proj", "eh_proj", &[width, 2 * width], Role::Linear { group: 0 });
        table.weight("nextn.enorm", "enorm", &[width], Role::Float);
        table.weight("nextn.hnorm", "hnorm", &[width], Role::Float);
        let kinds = [
            (&embedding[..], Role::Embedding),
            (&embedding, Role::Embedding),
            (&embedding[1..], Role::Float),
        ];
        for (((stem, source), (shape, role)), _) in
            OPTIONAL_DRAFT.into_iter().zip(kinds).zip(present).filter(|entry| *entry.1)
        {
            table.weight(&format!("nextn.{stem}"), source, shape, role);
        }
    }
    table.specs
}
