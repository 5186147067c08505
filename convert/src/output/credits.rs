//! What a model card says of where a file comes from.

use std::path::Path;

use denforge_formats::{Container, Metadata, Value};

use super::export;
use crate::public;
use crate::source::card::{BASE_KEY, HUB, RELATION_KEY, SOURCE_KEY, is_hub_id};

/// Other tools name the repository that they converted by one of the last two.
const SOURCE_KEYS: [&str; 3] =
    [SOURCE_KEY, "general.source.repo_url", "general.source.huggingface.repository"];

/// The texts are fit to be published.
#[derive(Default)]
pub struct Credits {
    pub name: Option<String>,
    /// `gguf`, `den` or `compressed-tensors`.
    pub format: String,
    /// Ids on the hub.
    pub base_models: Vec<String>,
    /// The hub's word for how it comes from them.
    pub relation: &'static str,
    /// The card's fields on the licence, with their values.
    pub licence: Vec<(&'static str, String)>,
}

fn hub_id(text: &str) -> Option<String> {
    let id = text.strip_prefix(HUB).unwrap_or(text);
    is_hub_id(id).then(|| id.to_owned())
}

impl Credits {
    /// From the keys of a file, or of an export.
    pub fn of(path: &Path) -> Self {
        let (mut keys, format) = match Container::open(path) {
            Ok(file) => (file.metadata, file.kind.to_string()),
            Err(_) => (export::keys_in(path).unwrap_or_default(), "compressed-tensors".to_owned()),
        };
        public::keys(&mut keys);
        let text = |key: &str| keys.get::<&str>(key).ok().flatten().map(str::to_owned);
        let (base_models, relation) = lineage(&keys);
        let licence = [
            ("license", "general.license"),
            ("license_name", "general.license.name"),
            ("license_link", "general.license.link"),
        ];
        let licence = licence.into_iter().filter_map(|(field, key)| Some((field, text(key)?))).collect();
        Self { name: text("general.name"), format, base_models, relation, licence }
    }
}

/// The repository that a file is quantized from, or else those that its source was made from.
fn lineage(keys: &Metadata) -> (Vec<String>, &'static str) {
    let id = |key: &str| hub_id(keys.get(key).ok()??);
    if let Some(source) = SOURCE_KEYS.into_iter().find_map(id) {
        return (vec![source], "quantized");
    }
    if let Some(base) = id(BASE_KEY) {
        return (vec![base], "finetune");
    }
    let is_parent =
        |(key, _): &(&str, &Value)| key.starts_with("general.base_model.") && key.ends_with(".repo_url");
    let parents: Vec<String> = keys.iter().filter(is_parent).filter_map(|(key, _)| id(key)).collect();
    // Those who publish quantizations name the model that they quantized as the base.
    let is_quantization = [RELATION_KEY, "general.quantized_by"].iter().any(|key| keys.value(key).is_some());
    let relation = match parents.len() {
        2.. => "merge",
        _ if is_quantization => "quantized",
        _ => "finetune",
    };
    (parents, relation)
}
