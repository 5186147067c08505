//! Which tokens begin and end a text: settings spread over several files.

use denforge_formats::{Context, Result, ensure, file, invalid};
use serde_json::Value;

use super::{Draft, Folders};
use crate::tokenizer::keys;

/// Gives the stop tokens, the EOS first.
pub fn read(folders: &Folders, config: &Value, settings: &Value, draft: &mut Draft) -> Result<Vec<u32>> {
    let folder = folders.settings();
    let special_map = file::read_optional_json(&folder.join("special_tokens_map.json"))?;
    let generation = file::read_optional_json(&folders.generation().join("generation_config.json"))?;
    let rows = draft.tokens.len();
    let ids_in = |name: &str, json: &Value, key: &str| {
        token_ids(json, key, rows).within(folders.with_any(&[name]).join(name).display())
    };

    // A release that also takes images has a config for its text model, with ids of its own.
    let configured = |key: &str| -> Result<Vec<u32>> {
        Ok([ids_in("config.json", config, key)?, ids_in("config.json", &config["text_config"], key)?]
            .concat())
    };

    for (role, key) in
        [("bos", keys::BOS), ("eos", keys::EOS), ("unk", keys::UNKNOWN), ("pad", keys::PADDING)]
    {
        let named = [settings, &special_map].into_iter().find_map(|file| {
            let token = &file[format!("{role}_token")];
            draft.id_of(token.as_str().or(token["content"].as_str())?)
        });
        let id = named.or(configured(&format!("{role}_token_id"))?.first().copied());
        if let (Some(id), None) = (id, draft.metadata.value(key)) {
            draft.metadata.set(key, id);
        }
    }
    for (setting, flag, id) in
        [("add_bos_token", keys::ADD_BOS, keys::BOS), ("add_eos_token", keys::ADD_EOS, keys::EOS)]
    {
        let value = &settings[setting];
        ensure!(
            value.is_null() || value.is_boolean(),
            "{}: {setting} is {value}, but must be true or false; correct it",
            folder.join("tokenizer_config.json").display()
        );
        let wanted = draft.metadata.get(flag)?.unwrap_or(value == true);
        draft.metadata.set(flag, wanted && draft.metadata.value(id).is_some());
    }
    if draft.metadata.get(keys::ADD_EOS)? == Some(true) {
        draft.metadata.set(keys::ADD_EOS, false);
        let warning = "the tokenizer ends every text with EOS, as for training; that would end a prompt, so \
                       add_eos_token is turned off";
        draft.warnings.push(warning.to_owned());
    }
    draft.metadata.set(keys::CLEAN_SPACES, settings["clean_up_tokenization_spaces"] == true);

    let mut stops: Vec<u32> = draft.metadata.get(keys::EOS)?.into_iter().collect();
    for id in
        [configured("eos_token_id")?, ids_in("generation_config.json", &generation, "eos_token_id")?].concat()
    {
        if !stops.contains(&id) {
            stops.push(id);
        }
    }
    Ok(stops)
}

/// One id or a list. Configs use -1, or an id that the embedding lacks, for "none".
fn token_ids(json: &Value, key: &str, rows: usize) -> Result<Vec<u32>> {
    let value = &json[key];
    let listed = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let mut ids = Vec::new();
    for entry in listed.iter().filter(|entry| !entry.is_null()) {
        let id = entry.as_f64().filter(|id| id.fract() == 0.0);
        let id = id.ok_or_else(|| {
            invalid!("{key} is {value}, but must be a token id or a list of them; correct it")
        })?;
        ids.extend((0.0..rows as f64).contains(&id).then_some(id as u32));
    }
    Ok(ids)
}
