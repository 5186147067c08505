//! The settings of a model, a tokenizer or a processor, in an export.

use serde_json::Value;

use super::{is_private, paths, secrets};

/// Such as `_name_or_path` and `tokenizer_file`. A short path in them cannot be told from an id.
const PATH_ENDINGS: [&str; 4] = ["_path", "_file", "_dir", "_folder"];
/// These hold the model's own text, which may look like a short path.
const MODEL_TEXT: [&str; 3] = ["token", "template", "schema"];

/// Leaves out each private setting. No runtime needs one, since the path or the secret is not its own.
pub fn config(settings: &mut Value) {
    clean(settings, false);
}

fn clean(value: &mut Value, is_model_text: bool) {
    let gives_away = |value: &Value, is_model_text: bool| match value.as_str() {
        Some(text) if is_model_text => secrets::hide(text) != text || paths::starts_at_root(text),
        text => text.is_some_and(is_private),
    };
    match value {
        Value::Array(items) => {
            items.retain(|item| !gives_away(item, is_model_text));
            items.iter_mut().for_each(|item| clean(item, is_model_text));
        }
        Value::Object(settings) => settings.retain(|name, value| {
            if name.ends_with("chat_template") || name == "added_tokens_decoder" {
                return true;
            }
            let names_path = PATH_ENDINGS.iter().any(|ending| name.trim_end_matches('s').ends_with(ending));
            let holds_text = value.is_string() || value.is_array();
            let is_private_by_name = holds_text && (names_path || secrets::is_named(name));
            let is_model_text = is_model_text || name.split('_').any(holds_model_text);
            clean(value, is_model_text);
            !is_private_by_name && !is_private(name) && !gives_away(value, is_model_text)
        }),
        _ => {}
    }
}

fn holds_model_text(word: &str) -> bool {
    MODEL_TEXT.contains(&word.trim_end_matches('s'))
}
