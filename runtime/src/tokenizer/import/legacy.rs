//! vocab.json and merges.txt, as the tokenizer.json that transformers would make of them.

use std::path::Path;

use denforge_formats::{Result, bail, file};
use serde_json::{Value, json};

use super::MERGES_FILE;

/// The JSON, and the splitter: the `given` one, or that of the tokenizer's class.
pub fn read(vocabulary_path: &Path, settings: &Value, given: Option<&str>) -> Result<(Value, String)> {
    let class = settings["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast");
    let splitter = match (given, class) {
        (Some(name), _) => name,
        (_, "GPT2Tokenizer") if settings["add_prefix_space"] != true => "gpt-2",
        (_, "Qwen2Tokenizer") => "qwen2",
        _ => bail!(
            "{}: does not say how text is split, nor does tokenizer_config.json; add tokenizer.json, or name a \
             --splitter",
            vocabulary_path.display()
        ),
    };
    let vocabulary = file::read_json(vocabulary_path)?;
    let merges = file::read_text(&vocabulary_path.with_file_name(MERGES_FILE))?;
    let merges: Vec<&str> =
        merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();

    // Later entries win.
    let listed = file::read_optional_json(&vocabulary_path.with_file_name("added_tokens.json"))?;
    let listed =
        listed.as_object().into_iter().flatten().map(|(text, id)| json!({ "id": id, "content": text }));
    let with_roles = ["bos", "eos", "unk", "pad"].into_iter().filter_map(|role| {
        let token = &settings[format!("{role}_token")];
        let text = token.as_str().or(token["content"].as_str())?;
        Some(json!({ "id": vocabulary.get(text)?, "content": text, "special": true }))
    });
    let described =
        settings["added_tokens_decoder"].as_object().into_iter().flatten().filter_map(|(id, entry)| {
            let mut entry = entry.as_object()?.clone();
            entry.insert("id".to_owned(), json!(id.parse::<u64>().ok()));
            Some(Value::Object(entry))
        });
    let json = json!({
        "added_tokens": listed.chain(with_roles).chain(described).collect::<Vec<_>>(),
        "normalizer": (class == "Qwen2Tokenizer").then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": { "type": "ByteLevel" },
        "model": { "type": "BPE", "vocab": vocabulary, "merges": merges },
    });
    Ok((json, splitter.to_owned()))
}
