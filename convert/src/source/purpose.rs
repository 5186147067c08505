//! Refuses models that have a text generator's weights and another job. llama.cpp's converter gives them
//! keys and tensors of their own, without which their files would load and answer wrongly.

use std::path::Path;

use denforge_formats::{Context, Result, bail, file};
use serde_json::Value;

use super::card::CARD_FILE;

const EMBEDDING: &str = "an embedding model";
const RERANKER: &str = "a reranker";
const CLASSIFIER: &str = "a classifier";

/// The files by which that converter knows them.
const FILES: [(&str, &str); 9] = [
    ("modules.json", "an embedding model or a reranker of sentence-transformers"),
    ("embedding_config.json", EMBEDDING),
    ("decision_config.json", CLASSIFIER),
    ("h2o_lightning_shim.py", CLASSIFIER),
    ("head.pt", CLASSIFIER),
    ("helper/shim.py", CLASSIFIER),
    ("joint_head_config.json", CLASSIFIER),
    ("lev_release.json", CLASSIFIER),
    ("schema_config.json", CLASSIFIER),
];
/// The ends of the names of transformers' classes.
const CLASSES: [(&str, &str); 4] = [
    ("ForSequenceClassification", "a classifier or a reranker"),
    ("ForTokenClassification", CLASSIFIER),
    ("ForQuestionAnswering", CLASSIFIER),
    ("RewardModel", "a reward model"),
];

fn refuse(sign: &str, job: &str) -> Result<()> {
    bail!(
        "is {job}, as {sign} shows, and denforge converts only models that generate text; use llama.cpp's \
         convert_hf_to_gguf.py"
    )
}

/// `has` takes a file's path within the checkpoint.
pub fn check_files(has: impl Fn(&str) -> bool) -> Result<()> {
    match FILES.into_iter().find(|(name, _)| has(name)) {
        Some((name, job)) => {
            refuse(&format!("its {name}"), job).remedy("if it does generate text, move that file away")
        }
        None => Ok(()),
    }
}

/// `name` is the model's id, or its folder's name.
pub fn check(folder: &Path, name: &str) -> Result<()> {
    check_files(|name| file::is_present(&folder.join(name)))?;
    // Opening the model reports a config that cannot be read.
    let Ok(config) = file::read_json(&folder.join("config.json")) else { return Ok(()) };
    let class = config["architectures"][0].as_str().unwrap_or_default();
    if let Some((_, job)) = CLASSES.into_iter().find(|(end, _)| class.ends_with(end)) {
        return refuse(&format!("its class {class}"), job);
    }
    check_settings(&config)?;
    check_settings(&config["text_config"])?;

    // Qwen3's rerankers have the config and the tensors of a text generator.
    let is_qwen3 = class.starts_with("Qwen3") || config["model_type"] == "qwen3";
    let names = format!("{name} {}", config["_name_or_path"]);
    let card = file::read_text(&folder.join(CARD_FILE)).unwrap_or_default();
    if is_qwen3 && names.to_lowercase().contains("qwen3-reranker") {
        return refuse("its name", RERANKER);
    }
    if is_qwen3 && card.to_lowercase().contains("# qwen3-reranker") {
        return refuse(&format!("a heading of its {CARD_FILE}"), RERANKER);
    }
    Ok(())
}

fn check_settings(config: &Value) -> Result<()> {
    for (key, value) in [("is_causal", false), ("use_bidirectional_attention", true)] {
        if config[key] == value {
            return refuse(&format!("{key} = {value}"), "an encoder, whose tokens also attend to later ones");
        }
    }
    match ["classifier_pooling", "decision_format"].into_iter().find(|key| !config[key].is_null()) {
        Some(key) => refuse(&format!("its config's {key}"), CLASSIFIER),
        None => Ok(()),
    }
}
