//! Which tokens begin and end a text, and the chat templates: settings spread over several files.

use std::path::Path;

use denforge_formats::{Result, Value as Stored, ValueType, file};
use serde_json::Value;

use super::Draft;
use crate::tokenizer::keys;

pub fn read(folder: &Path, config: &Value, settings: &Value, draft: &mut Draft) -> Result<()> {
    let special_map = file::read_optional_json(&folder.join("special_tokens_map.json"))?;
    let generation = file::read_optional_json(&folder.join("generation_config.json"))?;
    let rows = draft.tokens.len() as u64;
    // One id or a list. Configs use -1 and the like for "none".
    let ids_in = |value: &Value| -> Vec<u32> {
        let listed = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        listed.iter().filter_map(Value::as_u64).filter(|&id| id < rows).map(|id| id as u32).collect()
    };

    for (role, key) in
        [("bos", keys::BOS), ("eos", keys::EOS), ("unk", keys::UNKNOWN), ("pad", keys::PADDING)]
    {
        let named = [settings, &special_map].into_iter().find_map(|file| {
            let token = &file[format!("{role}_token")];
            draft.id_of(token.as_str().or(token["content"].as_str())?)
        });
        let id = named.or_else(|| ids_in(&config[format!("{role}_token_id")]).first().copied());
        if let (Some(id), None) = (id, draft.metadata.value(key)) {
            draft.metadata.set(key, id);
        }
    }
    for (setting, flag, id) in
        [("add_bos_token", keys::ADD_BOS, keys::BOS), ("add_eos_token", keys::ADD_EOS, keys::EOS)]
    {
        let wanted = draft.metadata.get(flag)?.unwrap_or(settings[setting] == true);
        draft.metadata.set(flag, wanted && draft.metadata.value(id).is_some());
    }
    draft.metadata.set(keys::CLEAN_SPACES, settings["clean_up_tokenization_spaces"] == true);

    let mut stops: Vec<u32> = draft.metadata.get(keys::EOS)?.into_iter().collect();
    for id in [config, &generation].into_iter().flat_map(|file| ids_in(&file["eos_token_id"])) {
        if !stops.contains(&id) {
            stops.push(id);
        }
    }
    for (key, &id) in [keys::EOS, keys::END_OF_TURN, keys::END_OF_MESSAGE].into_iter().zip(&stops) {
        draft.metadata.set(key, id);
    }
    if stops.len() > 3 {
        draft.metadata.set(keys::STOP_IDS, Stored::array(ValueType::U32, stops));
    }
    read_templates(folder, settings, draft)
}

fn read_templates(folder: &Path, settings: &Value, draft: &mut Draft) -> Result<()> {
    let own_file = folder.join("chat_template.jinja");
    if file::is_present(&own_file) {
        draft.metadata.set(keys::CHAT_TEMPLATE, file::read_text(&own_file)?);
        return Ok(());
    }
    let wrapped = file::read_optional_json(&folder.join("chat_template.json"))?;
    match if wrapped.is_null() { &settings["chat_template"] } else { &wrapped["chat_template"] } {
        Value::String(template) => draft.metadata.set(keys::CHAT_TEMPLATE, template.as_str()),
        Value::Array(named) => {
            let mut names = Vec::new();
            for (name, template) in
                named.iter().filter_map(|entry| entry["name"].as_str().zip(entry["template"].as_str()))
            {
                if name == "default" {
                    draft.metadata.set(keys::CHAT_TEMPLATE, template);
                } else {
                    draft.metadata.set(format!("{}.{name}", keys::CHAT_TEMPLATE), template);
                    names.push(name);
                }
            }
            if !names.is_empty() {
                draft.metadata.set(keys::CHAT_TEMPLATE_NAMES, Stored::array(ValueType::String, names));
            }
        }
        _ => {}
    }
    Ok(())
}
