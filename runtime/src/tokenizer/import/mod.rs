//! Turns a checkpoint's tokenizer files into GGUF metadata.

mod json;
mod legacy;
mod proto;
mod roles;

use std::path::Path;

use denforge_formats::{Context, Metadata, Result, Value, ValueType, bail, ensure, file};

use super::keys::{self, kind};

const JSON_FILE: &str = "tokenizer.json";
const LEGACY_FILE: &str = "vocab.json";
/// Goes with vocab.json.
pub const MERGES_FILE: &str = "merges.txt";
/// The first that is present wins, as in transformers. The third is Mistral's name for a SentencePiece model.
pub const VOCABULARY_FILES: [&str; 4] = [JSON_FILE, "tokenizer.model", "tokenizer.model.v3", LEGACY_FILE];

pub struct Imported {
    pub metadata: Metadata,
    pub warnings: Vec<String>,
}

#[derive(Clone)]
struct Token {
    text: String,
    kind: u32,
    score: f32,
}

/// What either file format yields.
struct Draft {
    /// Indexed by id, one for each row of the embedding.
    tokens: Vec<Option<Token>>,
    /// Ids that have no row.
    overflow: Vec<u64>,
    /// Every key but the token lists.
    metadata: Metadata,
    warnings: Vec<String>,
    /// In place of the one that the file describes.
    splitter: Option<String>,
}

impl Draft {
    fn put(&mut self, id: u64, text: &str, kind: u32, score: f32) {
        match usize::try_from(id).ok().and_then(|id| self.tokens.get_mut(id)) {
            Some(slot) => *slot = Some(Token { text: text.to_owned(), kind, score }),
            None => self.overflow.push(id),
        }
    }

    /// A token that is matched before the text is split. `entry` has the fields of `added_tokens`.
    fn put_added(&mut self, id: u64, entry: &serde_json::Value) -> Result<()> {
        let Some(text) = entry["content"].as_str() else { bail!("the added token {id} has no content") };
        let marked = [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")]
            .iter()
            .any(|(open, close)| text.starts_with(open) && text.ends_with(close));
        let is_unknown = self
            .tokens
            .get(id as usize)
            .and_then(Option::as_ref)
            .is_some_and(|known| known.kind == kind::UNKNOWN);
        if ["lstrip", "rstrip", "single_word"].iter().any(|&option| entry[option] == true) {
            self.warnings.push(format!(
                "the token {text} has a rule about the space around it, which GGUF cannot carry"
            ));
        }
        if !is_unknown {
            self.put(
                id,
                text,
                if entry["special"] == true || marked { kind::CONTROL } else { kind::USER_DEFINED },
                0.0,
            );
        }
        Ok(())
    }

    fn id_of(&self, text: &str) -> Option<u32> {
        self.tokens
            .iter()
            .position(|token| token.as_ref().is_some_and(|token| token.text == text))
            .map(|id| id as u32)
    }
}

/// `rows` is the size of the embedding.
pub fn import(
    folder: &Path,
    config: &serde_json::Value,
    rows: usize,
    splitter: Option<&str>,
) -> Result<Imported> {
    let settings = file::read_optional_json(&folder.join("tokenizer_config.json"))?;
    let mut draft = Draft {
        tokens: vec![None; rows],
        overflow: Vec::new(),
        metadata: Metadata::default(),
        warnings: Vec::new(),
        splitter: splitter.map(str::to_owned),
    };
    let mut paths = VOCABULARY_FILES.into_iter().map(|name| folder.join(name));
    let Some(path) = paths.find(|path| file::is_present(path)) else {
        // Only mamba_ssm's configs have this key.
        let hint = if config.get("ssm_cfg").is_some() {
            ", which for the state-spaces releases is EleutherAI/gpt-neox-20b"
        } else {
            ""
        };
        bail!(
            "{}: has neither tokenizer.json nor tokenizer.model; name the folder or Hugging Face id of the \
             model's tokenizer with --tokenizer SRC{hint}",
            folder.display()
        );
    };
    if path.ends_with(JSON_FILE) {
        json::read(&file::read_json(&path)?, &mut draft).within(path.display())?;
    } else if path.ends_with(LEGACY_FILE) {
        let (json, splitter) = legacy::read(&path, &settings, splitter)?;
        draft.splitter = Some(splitter);
        json::read(&json, &mut draft).within(path.display())?;
    } else {
        let added = file::read_optional_json(&folder.join("added_tokens.json"))?;
        proto::read(&file::read(&path)?, &settings, &added, &mut draft).within(path.display())?;
    }
    ensure!(
        splitter.is_none() || draft.metadata.get(keys::MODEL)? == Some(keys::BYTE_LEVEL),
        "{}: is not byte-level BPE, so it has no splitter; leave out --splitter",
        path.display()
    );
    draft.overflow.sort_unstable();
    draft.overflow.dedup();
    ensure!(
        draft.overflow.is_empty(),
        "{}: {} token(s) lie past the embedding's {rows} rows, with ids {:?}; use the tokenizer that belongs to \
         these weights, or resize the embedding",
        path.display(),
        draft.overflow.len(),
        &draft.overflow[..draft.overflow.len().min(16)]
    );
    roles::read(folder, config, &settings, &mut draft)?;

    let Draft { tokens, mut metadata, warnings, .. } = draft;
    let padding = |id| Token { text: format!("[PAD{id}]"), kind: kind::UNUSED, score: -1e9 };
    let tokens: Vec<Token> =
        tokens.into_iter().enumerate().map(|(id, token)| token.unwrap_or_else(|| padding(id))).collect();
    if metadata.get(keys::MODEL)? == Some(keys::SENTENCEPIECE) {
        metadata.set(keys::SCORES, Value::array(ValueType::F32, tokens.iter().map(|token| token.score)));
    }
    metadata.set(keys::TYPES, Value::array(ValueType::I32, tokens.iter().map(|token| token.kind as i32)));
    metadata.set(keys::TOKENS, Value::array(ValueType::String, tokens.into_iter().map(|token| token.text)));
    Ok(Imported { metadata, warnings })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn only_a_mamba_ssm_checkpoint_is_pointed_to_gpt_neox() {
        for (config, is_named) in [(json!({ "ssm_cfg": { "layer": "Mamba2" } }), true), (json!({}), false)] {
            let error = super::import("no-such-folder".as_ref(), &config, 1, None).err().unwrap().to_string();
            assert!(error.contains("--tokenizer SRC"), "{error}");
            assert_eq!(error.contains("EleutherAI/gpt-neox-20b"), is_named, "{error}");
        }
    }
}
