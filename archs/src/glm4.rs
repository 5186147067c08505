//! GLM-4.5 to 4.7: DeepSeek V3's experts after ordinary attention, whose heads turn in part.

use denforge_formats::Result;

use crate::deepseek3::networks::{NetworkDefaults, Networks};
use crate::deepseek3::{self, NO_GROUPS, Version};
use crate::family::Family;
use crate::layers::{AttentionConfig, Block, Layer, QkNorms, Residual, RouterDefaults};
use crate::params::*;

pub const FAMILY: Family =
    Family { gguf_name: "glm4moe", config_names: &["Glm4MoeForCausalLM", "glm4_moe"], ..deepseek3::V3 };

const NETWORKS: NetworkDefaults = NetworkDefaults {
    dense_layers: 1,
    experts: 128,
    used: 8,
    router: RouterDefaults { groups: NO_GROUPS, scale: 1.0 },
};
const BIASED: [&str; 3] = ["attn_q", "attn_k", "attn_v"];

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    deepseek3::read_outline(params, &Version { context: 131_072, ..deepseek3::VERSION_GLM })?;
    let heads = params.head_shape(HEAD_DIM)?;
    let rotated = rotated_dimensions(params, heads.head_dim, 0.5)?;
    let rope = RopeConfig::read_scaled(params, rotated, RopeSettings::USUAL)?.in_halves(heads.head_dim)?;
    params.store_rope(&rope, false);
    let networks = Networks::read(params, NETWORKS)?;
    params.write_drafts();
    // A file shows both options by its tensors alone.
    let is_biased = params.config.is_set("attention_bias")?;
    params.outline.biased = if is_biased { BIASED.to_vec() } else { params.stored_biases(&BIASED) };
    let has_norms =
        params.config.is_set("use_qk_norm")? || params.file_tensor("blk.0.attn_q_norm.weight").is_some();

    let norms = if has_norms { QkNorms::EachHead } else { QkNorms::None };
    let attention = AttentionConfig { rope: Some(rope), norms, ..AttentionConfig::new(heads) };
    let block = |layer| {
        vec![
            Residual::normed("attn_norm", "input_layernorm")
                .plus("self_attn", Layer::Attention(attention.clone())),
            networks.add_to(Residual::normed("post_attention_norm", "post_attention_layernorm"), layer),
        ]
    };
    Ok((0..params.outline.layers + params.outline.drafts).map(block).collect())
}
