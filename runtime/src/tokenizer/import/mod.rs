//! Turns a checkpoint's tokenizer files into GGUF metadata.

pub(super) mod added;
mod folders;
mod json;
mod legacy;
mod proto;
mod roles;
mod templates;
mod tiktoken;

use std::collections::HashMap;
use std::path::Path;

use denforge_formats::{Context, Metadata, Result, Value, ValueType, bail, ensure, file, invalid};

use super::SPACE;
use super::chat::closing_token;
use super::keys::{self, kind};
use crate::generation::GENERATION_FILE;
use added::Added;
pub use folders::Folders;
pub use templates::TEMPLATES_FOLDER;

const JSON_FILE: &str = "tokenizer.json";
const SETTINGS_FILE: &str = "tokenizer_config.json";
const PROTO_FILE: &str = "tokenizer.model";
const TIKTOKEN_FILE: &str = "tiktoken.model";
const LEGACY_FILE: &str = "vocab.json";
/// Goes with vocab.json.
pub const MERGES_FILE: &str = "merges.txt";
/// The first that is present wins, as in transformers. The third is Mistral's name for a SentencePiece model.
pub const VOCABULARY_FILES: [&str; 5] =
    [JSON_FILE, PROTO_FILE, "tokenizer.model.v3", TIKTOKEN_FILE, LEGACY_FILE];

const IMAGE_TOKEN: &str = "<image_soft_token>";

/// What transformers reads beside the vocabulary.
pub const SETTINGS_FILES: [&str; 6] = [
    GENERATION_FILE,
    SETTINGS_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];

/// Every file that a tokenizer in this folder has or could have, by its path from there.
pub fn file_names(folder: &Path) -> Vec<String> {
    let fixed = SETTINGS_FILES.into_iter().chain(VOCABULARY_FILES).chain([MERGES_FILE]);
    fixed.map(str::to_owned).chain(templates::named_files(folder)).collect()
}

/// What the model and the user ask of a tokenizer.
pub struct Needs<'a> {
    /// The model's config.json.
    pub config: &'a serde_json::Value,
    /// The size of the embedding.
    pub rows: usize,
    /// In place of the one that the files describe.
    pub splitter: Option<&'a str>,
    /// For a checkpoint that has none.
    pub chat_template: Option<&'a str>,
    /// Whether tokenizer.model wins over tokenizer.json.
    pub prefers_sentencepiece: bool,
}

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
    /// The added tokens that have a rule about the space around them.
    spaced: Vec<String>,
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
        self.mark_added(id, text, entry["special"] == true, entry);
        Ok(())
    }

    fn mark_added(&mut self, id: u64, text: &str, is_special: bool, rules: &serde_json::Value) {
        let has_rule = ["lstrip", "rstrip", "single_word"].iter().any(|&option| rules[option] == true);
        if has_rule && !self.spaced.iter().any(|other| other == text) {
            self.spaced.push(text.to_owned());
        }
        let known = self.tokens.get(id as usize).and_then(Option::as_ref);
        match known.map(|known| (known.kind, known.text == text)) {
            Some((kind::UNKNOWN, _) | (kind::CONTROL, true)) => {}
            _ if is_special || looks_special(text) => self.put(id, text, kind::CONTROL, 0.0),
            _ => self.put(id, text, kind::USER_DEFINED, 0.0),
        }
    }

    /// As transformers does, it gives each new token the next id, whichever id its file lists.
    fn add_listed(&mut self, listed: Vec<Added>) {
        let known =
            self.tokens.iter().zip(0..).filter_map(|(token, id)| Some((token.as_ref()?.text.clone(), id)));
        let ids: HashMap<String, u64> = known.collect();
        let mut next = ids.values().max().map_or(0, |last| last + 1);
        for Added { text, is_special, listed_id, entry } in listed {
            let id = ids.get(&text).copied().unwrap_or(next);
            next = next.max(id + 1);
            if id >= self.tokens.len() as u64 {
                self.warnings
                    .push(format!("the token {text} lies past the embedding's last row, so it is left out"));
                continue;
            }
            if let Some(listed_id) = listed_id.filter(|&listed_id| listed_id != id) {
                self.warnings.push(format!(
                    "the token {text} is listed with the id {listed_id}, and gets {id} as in transformers"
                ));
            }
            self.mark_added(id, &text, is_special, &entry);
        }
    }

    /// Gemma 3 lists them as added tokens, which llama.cpp would print as they are spelled.
    fn print_runs_of_spaces(&mut self) {
        let is_run = |token: &Token| {
            token.kind == kind::USER_DEFINED && token.text.chars().all(|letter| letter == SPACE)
        };
        self.tokens
            .iter_mut()
            .flatten()
            .filter(|token| is_run(token))
            .for_each(|token| token.kind = kind::NORMAL);
    }

    fn id_of(&self, text: &str) -> Option<u32> {
        self.tokens
            .iter()
            .position(|token| token.as_ref().is_some_and(|token| token.text == text))
            .map(|id| id as u32)
    }
}

/// As llama.cpp's converter has it: some releases forget to mark such tokens.
fn looks_special(text: &str) -> bool {
    let brackets = [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")];
    ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text)
        || brackets.iter().any(|(open, close)| text.starts_with(open) && text.ends_with(close))
}

/// Unlike a config, it may not hold Python's `Infinity` or `NaN`: no library loads that.
pub(super) fn read_tokenizer_json(path: &Path) -> Result<serde_json::Value> {
    let object = serde_json::from_str(&file::read_text(path)?).map_err(|error| {
        invalid!("{}: is not valid JSON ({error}); fix it or download it again", path.display())
    })?;
    Ok(serde_json::Value::Object(object))
}

pub fn import(folders: &Folders, needs: &Needs) -> Result<Imported> {
    let folder = folders.settings();
    let Needs { config, rows, splitter, chat_template, prefers_sentencepiece } = *needs;
    let settings = file::read_optional_json(&folder.join(SETTINGS_FILE))?;
    let mut draft = Draft {
        tokens: vec![None; rows],
        overflow: Vec::new(),
        metadata: Metadata::default(),
        warnings: Vec::new(),
        splitter: splitter.map(str::to_owned),
        spaced: Vec::new(),
    };
    let preferred = prefers_sentencepiece.then_some(PROTO_FILE);
    let mut paths = preferred.into_iter().chain(VOCABULARY_FILES).map(|name| folders.vocabulary().join(name));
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
        json::read(&read_tokenizer_json(&path)?, &mut draft).within(path.display())?;
    } else if path.ends_with(TIKTOKEN_FILE) {
        draft.splitter = Some(splitter.unwrap_or(tiktoken::SPLITTER).to_owned());
        json::read(&tiktoken::read(&path, &settings, rows)?, &mut draft).within(path.display())?;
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
        "{}: is not byte-level BPE, so it has no pre-tokenizer; leave out --splitter",
        path.display()
    );
    if prefers_sentencepiece {
        // Gemma 3's text-only releases have no row for the image token that ends their list.
        draft
            .overflow
            .retain(|&id| settings["added_tokens_decoder"][id.to_string()]["content"] != IMAGE_TOKEN);
    }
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
    draft.add_listed(added::read(folder, &settings)?);
    json::show_gemma4_marks(&mut draft);
    if prefers_sentencepiece {
        draft.print_runs_of_spaces();
    }
    let stops = roles::read(folders, config, &settings, &mut draft)?;
    templates::read(folders.templates(), chat_template, &mut draft.metadata)?;

    let Draft { tokens, mut metadata, mut warnings, spaced, .. } = draft;
    if let [first, others @ ..] = &spaced[..] {
        let others = if others.is_empty() { String::new() } else { format!(", as do {} more", others.len()) };
        warnings.push(format!(
            "the token {first} has a rule about the space around it, which GGUF cannot carry{others}"
        ));
    }
    let padding = |id| Token { text: format!("[PAD{id}]"), kind: kind::UNUSED, score: -1e9 };
    let tokens: Vec<Token> =
        tokens.into_iter().enumerate().map(|(id, token)| token.unwrap_or_else(|| padding(id))).collect();
    if metadata.get(keys::MODEL)? == Some(keys::SENTENCEPIECE) {
        metadata.set(keys::SCORES, Value::array(ValueType::F32, tokens.iter().map(|token| token.score)));
    }
    metadata.set(keys::TYPES, Value::array(ValueType::I32, tokens.iter().map(|token| token.kind as i32)));
    metadata.set(keys::TOKENS, Value::array(ValueType::String, tokens.into_iter().map(|token| token.text)));
    set_stops(&mut metadata, stops);
    Ok(Imported { metadata, warnings })
}

/// The token that ends the template's turn is a stop token, and one of the three that llama.cpp has keys for.
fn set_stops(metadata: &mut Metadata, mut stops: Vec<u32>) {
    let closer = closing_token(metadata).ok().flatten();
    if let Some(closer) = closer.filter(|id| !stops.iter().take(keys::STOPS.len()).any(|stop| stop == id)) {
        stops.retain(|&id| id != closer);
        stops.insert(stops.len().min(1), closer);
    }
    keys::set_stops(metadata, &stops);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn only_a_mamba_ssm_checkpoint_is_pointed_to_gpt_neox() {
        for (config, is_named) in [(json!({ "ssm_cfg": { "layer": "Mamba2" } }), true), (json!({}), false)] {
            let needs = super::Needs {
                config: &config,
                rows: 1,
                splitter: None,
                chat_template: None,
                prefers_sentencepiece: false,
            };
            let error = super::import(&super::Folders::one("no-such-folder".as_ref()), &needs)
                .err()
                .unwrap()
                .to_string();
            assert!(error.contains("--tokenizer SRC"), "{error}");
            assert_eq!(error.contains("EleutherAI/gpt-neox-20b"), is_named, "{error}");
        }
    }
}
