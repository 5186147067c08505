//! The tokens that transformers adds to a vocabulary from the files beside it.

use std::path::Path;

use denforge_formats::{Result, file, invalid};
use serde_json::{Value, json};

/// In the order in which transformers adds them.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct Added {
    pub text: String,
    pub is_special: bool,
    /// transformers takes only the order from these, and gives a new token the next free id.
    pub listed_id: Option<u64>,
    /// With the fields of tokenizer.json's `added_tokens`.
    pub entry: Value,
}

fn text_of(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str()).filter(|text| !text.is_empty())
}

/// Those that have a role, or are listed as special.
fn special_texts(settings: &Value) -> Vec<&str> {
    let others = settings.as_object().into_iter().flatten();
    let others = others.filter(|(key, _)| key.ends_with("_token") && !ROLES.contains(&key.as_str()));
    let mut tokens: Vec<&Value> = ROLES.iter().map(|role| &settings[role]).collect();
    tokens.extend(others.map(|(_, token)| token));
    for list in ["extra_special_tokens", "additional_special_tokens"] {
        tokens.extend(settings[list].as_array().into_iter().flatten());
        tokens.extend(settings[list].as_object().into_iter().flat_map(|named| named.values()));
    }
    tokens.into_iter().filter_map(text_of).collect()
}

/// `settings` is tokenizer_config.json.
pub fn read(folder: &Path, settings: &Value) -> Result<Vec<Added>> {
    let mut numbered = Vec::new();
    let mut special_map = Value::Null;
    if let Some(decoder) = settings["added_tokens_decoder"].as_object() {
        for (id, entry) in decoder {
            let path = folder.join("tokenizer_config.json");
            let wrong =
                || invalid!("{}: the added token {id:?} has no id or no content; correct it", path.display());
            entry["content"].as_str().ok_or_else(wrong)?;
            numbered.push((id.parse::<u64>().map_err(|_| wrong())?, entry.clone()));
        }
    } else {
        // transformers reads these two only where that list is missing.
        special_map = file::read_optional_json(&folder.join("special_tokens_map.json"))?;
        let path = folder.join("added_tokens.json");
        for (text, id) in file::read_optional_json(&path)?.as_object().into_iter().flatten() {
            let wrong = || invalid!("{}: gives {text:?} the id {id}; correct it", path.display());
            numbered.push((id.as_u64().ok_or_else(wrong)?, json!({ "content": text })));
        }
    }
    numbered.sort_by_key(|(id, _)| *id);

    let specials = [special_texts(settings), special_texts(&special_map)].concat();
    let listed = numbered.into_iter().map(|(id, entry)| (Some(id), entry));
    let named = specials.iter().map(|text| (None, json!({ "content": text })));
    let added = listed.chain(named).filter_map(|(listed_id, entry)| {
        let text = text_of(&entry)?.to_owned();
        // A token that is listed as not special stays so, unless it has a role.
        let has_role = ROLES.iter().any(|role| text_of(&settings[role]) == Some(&text));
        let is_special =
            entry["special"].as_bool().map_or(specials.contains(&&*text), |flag| flag || has_role);
        Some(Added { text, is_special, listed_id, entry })
    });
    let mut seen = std::collections::HashSet::new();
    Ok(added.filter(|token| seen.insert(token.text.clone())).collect())
}
