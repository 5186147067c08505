//! Upstream names a tensor by its slot number.

use crate::container::UNNAMED;

const GLOBAL: [&str; 3] = ["token_embd.weight", "output_norm.weight", "output.weight"];
const PER_LAYER: u32 = 32;
/// Each expert has its gate's rows and then its up's, and each half has a tensor scale of its own.
pub const FUSED_EXPERTS: &str = "ffn_gate_up_exps.weight";

/// The names within a layer; upstream skips the empty ones.
#[rustfmt::skip]
const LAYER: [&str; PER_LAYER as usize] = [
    "", "attn_q.weight", "attn_k.weight", "attn_v.weight",
    "attn_output.weight", "attn_q_norm.weight", "attn_k_norm.weight", "ffn_gate_inp.weight",
    "ffn_gate.weight", "ffn_up.weight", "ffn_down.weight", FUSED_EXPERTS,
    "ssm_alpha.weight", "attn_gate.weight", "ssm_out.weight", "ssm_a",
    "ssm_dt.bias", "ssm_conv1d.weight", "", "ssm_norm.weight",
    "attn_norm.weight", "post_attention_norm.weight", "", "",
    "attn_qkv.weight", "ssm_beta.weight", "ffn_down_exps.weight", "ffn_gate_shexp.weight",
    "ffn_up_shexp.weight", "ffn_down_shexp.weight", "ffn_gate_inp_shexp.weight", "",
];

/// The first slot that upstream gives no meaning.
pub fn first_free(layers: u32) -> u32 {
    layers.saturating_mul(PER_LAYER).saturating_add(GLOBAL.len() as u32)
}

pub fn slot_of(name: &str, layers: u32) -> Option<u32> {
    if let Some(slot) = GLOBAL.iter().position(|&global| global == name) {
        return Some(slot as u32);
    }
    let (layer, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    let layer = layer.parse().ok().filter(|&layer| layer < layers)?;
    let position = LAYER.iter().position(|&known| known == rest && !known.is_empty())?;
    first_free(layer).checked_add(position as u32)
}

pub fn name_of(slot: u32, layers: u32) -> String {
    let Some(index) = slot.checked_sub(GLOBAL.len() as u32) else { return GLOBAL[slot as usize].to_owned() };
    match (index / PER_LAYER, LAYER[(index % PER_LAYER) as usize]) {
        (layer, name) if layer < layers && !name.is_empty() => format!("blk.{layer}.{name}"),
        _ => format!("{UNNAMED}{slot}.weight"),
    }
}
