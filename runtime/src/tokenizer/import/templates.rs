//! A checkpoint's chat templates: the default one, and those that have names, such as `tool_use`.

use std::collections::BTreeMap;
use std::path::Path;

use denforge_formats::{Metadata, Result, Value as Stored, ValueType, file};
use serde_json::Value;

use super::SETTINGS_FILE;
use crate::tokenizer::keys;

/// Holds a file `NAME.jinja` for each named template.
pub const TEMPLATES_FOLDER: &str = "additional_chat_templates";
const DEFAULT: &str = "default";

/// The files in [`TEMPLATES_FOLDER`], by their paths from the checkpoint's folder.
pub fn named_files(folder: &Path) -> Vec<String> {
    let names = file::names_in(&folder.join(TEMPLATES_FOLDER)).into_iter();
    let names = names.filter(|name| name.ends_with(".jinja") && !name.starts_with('.'));
    names.map(|name| format!("{TEMPLATES_FOLDER}/{name}")).collect()
}

/// One text, a list of names with texts, or a map from names to texts.
fn in_json(json: &Value) -> Vec<(&str, &str)> {
    match json {
        Value::String(template) => vec![(DEFAULT, template)],
        Value::Array(list) => {
            list.iter().filter_map(|entry| entry["name"].as_str().zip(entry["template"].as_str())).collect()
        }
        Value::Object(map) => map.iter().filter_map(|(name, text)| Some((&**name, text.as_str()?))).collect(),
        _ => Vec::new(),
    }
}

/// A damaged file counts, so that reading it reports the damage.
pub fn are_in(folder: &Path) -> bool {
    let mut found = Metadata::default();
    read(folder, None, &mut found).is_err() || found.iter().len() > 0
}

/// A file of its own outranks chat_template.json, and that tokenizer_config.json. An empty one counts as none.
pub fn read(folder: &Path, built_in: Option<&str>, metadata: &mut Metadata) -> Result<()> {
    let settings = &file::read_optional_json(&folder.join(SETTINGS_FILE))?;
    let mut templates = BTreeMap::new();
    let mut offer = |name: &str, template: &str| {
        if !template.trim().is_empty() {
            // The name becomes part of a key.
            let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            templates.insert(name, template.to_owned());
        }
    };
    offer(DEFAULT, built_in.unwrap_or_default());
    let wrapped = file::read_optional_json(&folder.join("chat_template.json"))?;
    for (name, template) in [settings, &wrapped].into_iter().flat_map(|json| in_json(&json["chat_template"]))
    {
        offer(name, template);
    }
    for path in named_files(folder).into_iter().map(|name| folder.join(name)) {
        offer(&path.file_stem().unwrap_or_default().to_string_lossy(), &file::read_text(&path)?);
    }
    let own_file = folder.join("chat_template.jinja");
    if file::is_present(&own_file) {
        offer(DEFAULT, &file::read_text(&own_file)?);
    }

    if let Some(template) = templates.remove(DEFAULT) {
        metadata.set(keys::CHAT_TEMPLATE, template);
    }
    for (name, template) in &templates {
        metadata.set(format!("{}.{name}", keys::CHAT_TEMPLATE), template.as_str());
    }
    if !templates.is_empty() {
        metadata.set(keys::CHAT_TEMPLATE_NAMES, Stored::array(ValueType::String, templates.into_keys()));
    }
    Ok(())
}
