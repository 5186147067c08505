//! Llama's tensor table.

use denforge_kernels::Pairing;

use super::Decoder;
pub use crate::multimodal::{SOURCE_EMBEDDING, SOURCE_HEAD};
use crate::rope::DIVISORS_TENSOR;
use crate::table::{Origin, Table};
use crate::{Role, TensorSpec};

pub const FFN_STEMS: [&str; 3] = ["ffn_gate", "ffn_up", "ffn_down"];

pub fn table(model: &Decoder) -> Vec<TensorSpec> {
    let Decoder { width, ffn_width, vocabulary, heads, head_norms, experts, .. } = *model;
    let (head_dim, dense) = (heads.head_dim, experts.is_none());
    let (queries, keys) = (heads.heads * head_dim, heads.kv_heads * head_dim);
    let (reads, writes) = (Role::Linear { group: 0 }, Role::Linear { group: 1 });
    // GGUF stem, source stem, shape, role, stage within the block, and whether this model has it.
    #[rustfmt::skip]
    let block: [(_, _, &[usize], _, _, _); 11] = [
        ("attn_norm",   "input_layernorm",          &[width],            Role::Float, 0, true),
        ("attn_q",      "self_attn.q_proj",         &[queries, width],   reads,       0, true),
        ("attn_k",      "self_attn.k_proj",         &[keys, width],      reads,       0, true),
        ("attn_v",      "self_attn.v_proj",         &[keys, width],      reads,       0, true),
        ("attn_q_norm", "self_attn.q_norm",         &[head_dim],         Role::Float, 0, head_norms),
        ("attn_k_norm", "self_attn.k_norm",         &[head_dim],         Role::Float, 0, head_norms),
        ("attn_output", "self_attn.o_proj",         &[width, queries],   writes,      0, true),
        ("ffn_norm",    "post_attention_layernorm", &[width],            Role::Float, 1, true),
        ("ffn_gate",    "mlp.gate_proj",            &[ffn_width, width], reads,       1, dense),
        ("ffn_up",      "mlp.up_proj",              &[ffn_width, width], reads,       1, dense),
        ("ffn_down",    "mlp.down_proj",            &[width, ffn_width], writes,      1, dense),
    ];

    let mut table = Table::default();
    table.copy("token_embd.weight", SOURCE_EMBEDDING, &[vocabulary, width], Role::Embedding);
    if let Some(divisors) = &model.rope.divisors {
        table.enter(1, "", "");
        table.derive(DIVISORS_TENSOR, Origin::Computed(divisors.clone()), &[head_dim / 2], Role::Float);
    }
    for layer in 0..model.layers() {
        for (stem, source_stem, shape, role, half, _) in block.into_iter().filter(|row| row.5) {
            table.enter(1 + 2 * layer + half, &format!("blk.{layer}."), &format!("model.layers.{layer}."));
            let bias = model.biased.contains(&stem).then_some(("bias", &shape[..1], Role::Float));
            for (suffix, shape, role) in [("weight", shape, role)].into_iter().chain(bias) {
                let source = table.source(&format!("{source_stem}.{suffix}"));
                let origin = match (stem, model.rope.pairing) {
                    ("attn_q" | "attn_k" | "attn_q_norm" | "attn_k_norm", Pairing::Adjacent) => {
                        Origin::InterleavedHeads { source, head_dim }
                    }
                    _ => Origin::Copied(source),
                };
                table.derive(&format!("{stem}.{suffix}"), origin, shape, role);
            }
        }
        if let Some(experts) = experts {
            experts.list(&mut table, ["mlp.gate", "mlp.experts"], width, 0);
        }
    }
    table.enter(1 + 2 * model.layers(), "", "");
    table.weight("output_norm", "model.norm", &[width], Role::Float);
    if !model.tied {
        table.copy("output.weight", SOURCE_HEAD, &[vocabulary, width], Role::Head);
    }
    table.specs
}
