//! Every key that adapter_config.json is known to have. Any other may change what the weights mean.

use denforge_formats::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::config::Config;

/// Those that the merge reads.
#[rustfmt::skip]
const READ: [&str; 18] = [
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "init_lora_weights",
    "lora_B_layout", "lora_alpha", "peft_type", "peft_version", "r", "rank_pattern", "revision",
    "target_parameters", "task_type", "trainable_token_indices", "unsloth_fused_expert_lora", "use_dora",
    "use_rslora",
];
/// They bear only on training, or the tensors show all that they say.
#[rustfmt::skip]
const HARMLESS: [&str; 22] = [
    "astra_config", "bias", "corda_config", "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode",
    "layers_pattern", "layers_to_transform", "loftq_config", "lora_bias", "lora_dropout", "lora_ga_config",
    "megatron_config", "megatron_core", "merge_weights", "modules_to_save", "qalora_group_size",
    "runtime_config", "target_modules", "unsloth_training_method", "velora_config",
];
/// They switch on kinds of LoRA that are not implemented.
#[rustfmt::skip]
const VARIANTS: [&str; 8] = [
    "alora_invocation_tokens", "arrow_config", "enable_lora", "kasa_config", "layer_replication",
    "monteclora_config", "use_bdlora", "use_qalora",
];
/// The others also change the base's weights, which the adapter does not record.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
const REMEDY: &str = "merge it with PEFT's merge_and_unload, and name the saved folder";

fn is_off(value: &Value) -> bool {
    [Value::Null, json!(false), json!([]), json!({})].contains(value)
}

/// Refuses what is not implemented. Gives the unknown keys, which are then all switched off.
pub fn check(json: &Value) -> Result<Vec<String>> {
    let kind = &json["peft_type"];
    ensure!(kind == "LORA", "peft_type is {kind}, and only LORA is implemented; {REMEDY}");
    let task = &json["task_type"];
    ensure!(task.is_null() || task == "CAUSAL_LM", "task_type is {task}; use an adapter for CAUSAL_LM");
    for key in VARIANTS {
        ensure!(is_off(&json[key]), "{key} is not implemented; {REMEDY}");
    }
    if let Some(start) = json["init_lora_weights"].as_str()
        && !PLAIN_STARTS.contains(&&*start.to_lowercase())
    {
        bail!(
            "init_lora_weights is {start}, which changes more than the adapter records; {REMEDY}, or save it \
             with path_initial_model_for_weight_conversion"
        );
    }
    let is_known = |key: &&str| READ.contains(key) || HARMLESS.contains(key) || VARIANTS.contains(key);
    let unknown: Vec<&str> = Config::new(json).keys().filter(|key| !is_known(key)).collect();
    if let Some(key) = unknown.iter().find(|key| !is_off(&json[key])) {
        bail!(
            "{key} = {} is unknown to denforge, and may change how the adapter is merged; remove the key if \
             it does not, or merge it with its trainer and name the saved folder",
            json[key]
        );
    }
    Ok(unknown.into_iter().map(str::to_owned).collect())
}
