//! DeepSeek V4's released tensor names, which its layers use.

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
