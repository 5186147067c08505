//! Llama's tensor table.

use super::Llama;
use crate::rope::DIVISORS_TENSOR;
use crate::table::{Origin, Table};
use crate::{Role, TensorSpec};

pub const SOURCE_EMBEDDING: &str = "model.embed_tokens.weight";
pub const SOURCE_HEAD: &str = "lm_head.weight";
pub const ATTENTION_STEMS: [&str; 4] = ["attn_q", "attn_k", "attn_v", "attn_output"];
pub const FFN_STEMS: [&str; 3] = ["ffn_gate", "ffn_up", "ffn_down"];

pub fn table(llama: &Llama) -> Vec<TensorSpec> {
    let Llama { width, ffn_width, vocabulary, heads, .. } = *llama;
    let (queries, keys) = (heads.heads * heads.head_dim, heads.kv_heads * heads.head_dim);
    let (reads, writes) = (Role::Linear { group: 0 }, Role::Linear { group: 1 });
    // GGUF stem, source stem, shape, role, stage within the block.
    #[rustfmt::skip]
    let block: [(&str, &str, &[usize], Role, usize); 9] = [
        ("attn_norm",   "input_layernorm",          &[width],            Role::Float, 0),
        ("attn_q",      "self_attn.q_proj",         &[queries, width],   reads,       0),
        ("attn_k",      "self_attn.k_proj",         &[keys, width],      reads,       0),
        ("attn_v",      "self_attn.v_proj",         &[keys, width],      reads,       0),
        ("attn_output", "self_attn.o_proj",         &[width, queries],   writes,      0),
        ("ffn_norm",    "post_attention_layernorm", &[width],            Role::Float, 1),
        ("ffn_gate",    "mlp.gate_proj",            &[ffn_width, width], reads,       1),
        ("ffn_up",      "mlp.up_proj",              &[ffn_width, width], reads,       1),
        ("ffn_down",    "mlp.down_proj",            &[width, ffn_width], writes,      1),
    ];

    let mut table = Table::default();
    table.copy("token_embd.weight", SOURCE_EMBEDDING, &[vocabulary, width], Role::Embedding);
    if let Some(divisors) = &llama.rope.divisors {
        table.enter(1, "", "");
        table.derive(DIVISORS_TENSOR, Origin::Computed(divisors.clone()), &[heads.head_dim / 2], Role::Float);
    }
    for layer in 0..llama.layers {
        for (stem, source_stem, shape, role, half) in block {
            table.enter(1 + 2 * layer + half, &format!("blk.{layer}."), &format!("model.layers.{layer}."));
            let bias = llama.biased.contains(&stem).then_some(("bias", &shape[..1], Role::Float));
            for (suffix, shape, role) in [("weight", shape, role)].into_iter().chain(bias) {
                let source = table.source(&format!("{source_stem}.{suffix}"));
                let origin = match stem {
                    "attn_q" | "attn_k" => Origin::InterleavedHeads { source, head_dim: heads.head_dim },
                    _ => Origin::Copied(source),
                };
                table.derive(&format!("{stem}.{suffix}"), origin, shape, role);
            }
        }
    }
    table.enter(1 + 2 * llama.layers, "", "");
    table.weight("output_norm", "model.norm", &[width], Role::Float);
    if !llama.tied {
        table.copy("output.weight", SOURCE_HEAD, &[vocabulary, width], Role::Head);
    }
    table.specs
}
