//! The text model of Qwen3-VL: Qwen3, dense or with experts, with a rotation in sections.

use denforge_formats::Result;

use super::decoder::{Sparsity, Variation};
use super::{ORIGINAL, QWEN_EXPERTS, any_qwen3};
use crate::family::Family;
use crate::layers::Block;
use crate::multimodal;
use crate::params::*;
use crate::projector::deepstack_layers;
use crate::tensors::Stacking;
use crate::vllm::VllmNeeds;

pub const DENSE: Family = Family {
    respell: multimodal::text_name,
    ties_head: multimodal::ties_head_if_told,
    ..Family::new("qwen3vl", &["Qwen3VLForConditionalGeneration", "qwen3_vl"])
};
pub const SPARSE: Family = Family {
    gguf_name: "qwen3vlmoe",
    config_names: &["Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe"],
    vllm: VllmNeeds { settings: |_| serde_json::json!({ "norm_topk_prob": true }), ..VllmNeeds::NONE },
    stacking: |config| {
        let width = multimodal::text_config(config)?.size("hidden_size")?.unwrap_or(0);
        Ok(Stacking::PerhapsTransposed { width })
    },
    ..DENSE
};

/// The first layers, to whose streams an image adds features from within its tower.
const DEEPSTACK: Param<usize> = count("n_deepstack_layers");
const ROPE: SectionedRope = SectionedRope { base: 5e5, share: 1.0, sections: [24, 20, 20] };

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    let outer = multimodal::enter_text_model(params)?;
    // transformers ignores both.
    params.config.only("norm_topk_prob", [true])?;
    params.config.only(SHARE, [1])?;
    let base =
        Variation { context: 128_000, rope: |params, head_dim| ROPE.read(params, head_dim), ..ORIGINAL };
    let variation = if params.family.gguf_name == SPARSE.gguf_name {
        Variation { experts: Some(Sparsity { normalised: None, ..QWEN_EXPERTS }), ..base }
    } else {
        Variation { head_dim: HEAD_DIM.default(128), ..base }
    };
    let blocks = any_qwen3(params, variation)?;
    params.derive(DEEPSTACK, |_| Ok(deepstack_layers(outer.section_or_empty("vision_config")?)?.len()))?;
    Ok(blocks)
}
