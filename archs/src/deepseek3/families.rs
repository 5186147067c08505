//! The releases that are DeepSeek V3 or its close kin.

use serde_json::{Value, json};

use crate::family::Family;
use crate::multimodal;
use crate::tensors::DraftNames;
use crate::vllm::VllmNeeds;

pub const V3: Family = Family {
    draft_names: Some(DraftNames::TRAILING),
    vllm: VllmNeeds { settings: router_settings, ..VllmNeeds::NONE },
    ..Family::new("deepseek2", &["DeepseekV3ForCausalLM", "deepseek_v3", "kimi_k2"])
};
pub const V32: Family =
    Family { gguf_name: "deepseek32", config_names: &["DeepseekV32ForCausalLM", "deepseek_v32"], ..V3 };
pub const GLM: Family = Family {
    gguf_name: "glm-dsa",
    config_names: &["GlmMoeDsaForCausalLM", "glm_moe_dsa"],
    vllm: VllmNeeds { settings: glm_settings, ..VllmNeeds::NONE },
    ..V3
};
pub const GLM_FLASH: Family = Family { config_names: &["Glm4MoeLiteForCausalLM", "glm4_moe_lite"], ..V3 };
pub const KIMI: Family = Family {
    config_names: &["KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration", "kimi_k25"],
    respell: |name| as_released(&multimodal::text_name(name)),
    vllm: VllmNeeds { spelling: kimi_spelling, ..V3.vllm },
    ties_head: multimodal::ties_head_unless_told,
    ..V3
};

fn router_settings(_: &Value) -> Value {
    json!({ "scoring_func": "sigmoid", "topk_method": "noaux_tc" })
}

pub fn glm_settings(config: &Value) -> Value {
    let mut settings = router_settings(config);
    settings["indexer_rope_interleave"] = json!(true);
    // vLLM does not read the list.
    if let Some(types) = config["indexer_types"].as_array() {
        let letters = types.iter().map(|kind| if kind == "shared" { 'S' } else { 'F' });
        settings["index_topk_pattern"] = json!(String::from_iter(letters));
    }
    settings
}

/// transformers saves two of Kimi's modules under other names than the release has.
fn as_released(name: &str) -> String {
    name.replace("model.blocks.", "model.layers.").replace(".encoder.patch_embed.", ".patch_embed.")
}

/// As the release has them, with a whole language model beside the tower.
fn kimi_spelling(name: String) -> String {
    let name = as_released(&name);
    match name.split_once('.') {
        Some(("model", rest)) => rest.replace("language_model.", "language_model.model."),
        _ => format!("language_model.{name}"),
    }
}
