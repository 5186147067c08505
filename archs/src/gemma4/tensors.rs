//! Gemma 4's tensor table.

use super::{Gemma4, Kind};
use crate::multimodal::{SOURCE_EMBEDDING, SOURCE_HEAD};
use crate::rope::DIVISORS_TENSOR;
use crate::table::{Origin, Table, projections};
use crate::{Role, TensorSpec};

fn attention(table: &mut Table, model: &Gemma4, layer: usize) {
    let (&Kind { heads, keys_are_values, .. }, width) = (model.kind(layer), model.width);
    let (queries, keys, reads) =
        (heads.heads * heads.head_dim, model.key_width(layer), Role::Linear { group: 0 });
    table.weight("attn_norm", "input_layernorm", &[width], Role::Float);
    table.weight("attn_q", "self_attn.q_proj", &[queries, width], reads);
    table.weight("attn_q_norm", "self_attn.q_norm", &[heads.head_dim], Role::Float);
    if layer < model.first_sharer {
        table.weight("attn_k", "self_attn.k_proj", &[keys, width], reads);
        table.weight("attn_k_norm", "self_attn.k_norm", &[heads.head_dim], Role::Float);
        if !keys_are_values {
            table.weight("attn_v", "self_attn.v_proj", &[keys, width], reads);
        }
    }
    table.weight("attn_output", "self_attn.o_proj", &[width, queries], Role::Linear { group: 1 });
    table.weight("post_attention_norm", "post_attention_layernorm", &[width], Role::Float);
}

fn network(table: &mut Table, model: &Gemma4, layer: usize) {
    let Gemma4 { width, layer_input, .. } = *model;
    table.weight("ffn_norm", "pre_feedforward_layernorm", &[width], Role::Float);
    table.feed_forward("", projections("mlp"), &[model.layers[layer].ffn_width, width], [0, 1]);
    if let Some(experts) = model.experts {
        table.weight("post_ffw_norm_1", "post_feedforward_layernorm_1", &[width], Role::Float);
        table.weight("pre_ffw_norm_2", "pre_feedforward_layernorm_2", &[width], Role::Float);
        // Despite its name, this is the weight of the router's norm.
        table.copy("ffn_gate_inp.scale", "router.scale", &[width], Role::Float);
        let factors = table.source("router.per_expert_scale");
        experts.list(table, ["router.proj", "experts"], width, 2);
        if let Some(down) = table.specs.last_mut() {
            down.factors = Some(factors);
        }
        table.weight("post_ffw_norm_2", "post_feedforward_layernorm_2", &[width], Role::Float);
    }
    table.weight("post_ffw_norm", "post_feedforward_layernorm", &[width], Role::Float);
    if layer_input > 0 {
        table
            .weight("inp_gate", "per_layer_input_gate", &[layer_input, width], Role::Linear { group: 4 })
            .takes_scale = false;
        table
            .weight("proj", "per_layer_projection", &[width, layer_input], Role::Linear { group: 5 })
            .takes_scale = false;
        table.weight("post_norm", "post_per_layer_input_norm", &[width], Role::Float);
    }
    table.copy("layer_output_scale.weight", "layer_scalar", &[1], Role::Float);
}

pub fn table(model: &Gemma4) -> Vec<TensorSpec> {
    let (&Gemma4 { width, vocabulary, layer_input, .. }, mut table) = (model, Table::default());
    table.copy("token_embd.weight", SOURCE_EMBEDDING, &[vocabulary, width], Role::Embedding);
    if layer_input > 0 {
        let inputs = model.layers.len() * layer_input;
        table.weight(
            "per_layer_token_embd",
            "model.embed_tokens_per_layer",
            &[vocabulary, inputs],
            Role::Embedding,
        );
        table.weight(
            "per_layer_model_proj",
            "model.per_layer_model_projection",
            &[inputs, width],
            Role::Precise,
        );
        table.weight("per_layer_proj_norm", "model.per_layer_projection_norm", &[layer_input], Role::Float);
    }
    table.enter(1, "", "");
    let divisors = Origin::Computed(model.full.rope.divisors.clone().unwrap_or_default());
    table.derive(DIVISORS_TENSOR, divisors, &[model.full.heads.head_dim / 2], Role::Float);
    for layer in 0..model.layers.len() {
        for (half, list) in [attention, network].into_iter().enumerate() {
            table.enter(1 + 2 * layer + half, &format!("blk.{layer}."), &format!("model.layers.{layer}."));
            list(&mut table, model, layer);
        }
    }
    table.enter(1 + 2 * model.layers.len(), "", "");
    table.weight("output_norm", "model.norm", &[width], Role::Float);
    if !model.tied {
        table.copy("output.weight", SOURCE_HEAD, &[vocabulary, width], Role::Head);
    }
    table.specs
}
