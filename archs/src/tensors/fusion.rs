//! The tensors that llama.cpp's converter may store as one. Each family lists those that it has.

/// By GGUF stems within a block. The parts read one input, and their rows follow each other.
#[derive(Clone, Copy)]
pub struct Fusion {
    pub stem: &'static str,
    pub parts: &'static [&'static str],
}

impl Fusion {
    pub const ATTENTION: Self = Self { stem: "attn_qkv", parts: &["attn_q", "attn_k", "attn_v"] };
    pub const EXPERTS: Self = Self { stem: "ffn_gate_up_exps", parts: &["ffn_gate_exps", "ffn_up_exps"] };
    pub const DELTA_INPUTS: Self = Self { stem: "attn_qkv_gate", parts: &["attn_qkv", "attn_gate"] };
    pub const DELTA_RATES: Self = Self { stem: "ssm_beta_alpha", parts: &["ssm_beta", "ssm_alpha"] };
}
