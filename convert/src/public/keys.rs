//! The keys of a GGUF or a `.den`.

use std::collections::BTreeMap;

use denforge_formats::{Metadata, Value};

use super::{is_private, paths, secrets, value};

/// Lists of repositories, with a `.count` and keys under each one's number.
const LISTS: [&str; 2] = ["general.base_model", "general.dataset"];
/// A part names its source for `merge`, which leaves those keys out of the whole. A transform's steps
/// are numbers, whose letters may look like a path.
const UNTOUCHED: [&str; 3] = ["tokenizer.", "denforge.part.", "denforge.transform.steps"];
/// `llama-quantize` writes these as they were typed.
const PATH_KEYS: [&str; 2] = ["quantize.imatrix.file", "quantize.imatrix.dataset"];

pub fn keys(metadata: &mut Metadata) {
    LISTS.iter().for_each(|list| drop_private_entries(metadata, list));
    let is_published = |(key, _): &(&str, &Value)| !UNTOUCHED.iter().any(|start| key.starts_with(start));
    let published = metadata.iter().filter(is_published).map(|(key, value)| (key.to_owned(), value.clone()));
    for (key, value) in published.collect::<Vec<_>>() {
        match value {
            Value::String(_) if key.rsplit('.').next().is_some_and(secrets::is_named) => {
                metadata.remove(&key);
            }
            Value::String(path) if PATH_KEYS.contains(&key.as_str()) => {
                metadata.set(key, paths::name_of(&secrets::hide(&path)));
            }
            value => metadata.set(key, cleaned(value)),
        }
    }
}

fn cleaned(given: Value) -> Value {
    match given {
        Value::String(text) => Value::String(value(&text)),
        Value::Array(kind, items) => Value::Array(kind, items.into_iter().map(cleaned).collect()),
        other => other,
    }
}

/// Converters take a path for an id, and spread it over a name, an organization and an address on the hub.
fn drop_private_entries(metadata: &mut Metadata, list: &str) {
    let prefix = format!("{list}.");
    let mut entries = BTreeMap::<u32, Vec<(String, Value)>>::new();
    for (key, value) in metadata.iter() {
        let numbered = key.strip_prefix(&prefix).and_then(|rest| rest.split_once('.'));
        if let Some((Ok(index), field)) = numbered.map(|(index, field)| (index.parse(), field)) {
            entries.entry(index).or_default().push((field.to_owned(), value.clone()));
        }
    }
    let gives_away = |(field, value): &(String, Value)| match value {
        Value::String(text) => is_private(text) || (field == "name" && text.contains('/')),
        _ => false,
    };
    let (private, kept): (Vec<_>, Vec<_>) =
        entries.into_values().partition(|fields| fields.iter().any(gives_away));
    if private.is_empty() {
        return;
    }
    metadata.remove_prefixed(&prefix);
    if !kept.is_empty() {
        metadata.set(format!("{list}.count"), kept.len() as u32);
    }
    for (index, fields) in kept.into_iter().enumerate() {
        fields.into_iter().for_each(|(field, value)| metadata.set(format!("{list}.{index}.{field}"), value));
    }
}
