//! Text to token ids and back, from GGUF-style metadata alone.

mod chat;
mod confined;
mod import;
mod jinja;
pub mod keys;
mod library;
mod sentencepiece;
pub(crate) mod splitters;
mod tojson;

use aho_corasick::{AhoCorasick, MatchKind};
use denforge_formats::{Context, Metadata, Result, bail, ensure, invalid};

pub use chat::{Chat, Json, Message, check_syntax, check_template};
pub(crate) use chat::{closing_token, render_sample};
pub use import::{
    Folders, Imported, MERGES_FILE, Needs, SETTINGS_FILES, TEMPLATES_FOLDER, VOCABULARY_FILES, file_names,
    import,
};
use keys::kind;
pub(crate) use library::LibraryTokenizer;
use sentencepiece::fallback_byte;

pub(crate) use sentencepiece::SPACE;
use sentencepiece::{Prefix, SentencePiece};

enum Engine {
    ByteLevel(Box<LibraryTokenizer>),
    CharacterLevel(Box<LibraryTokenizer>),
    SentencePiece(SentencePiece),
}

/// What to make of text that spells a control token, such as `<|im_end|>`.
#[derive(Clone, Copy, PartialEq)]
pub enum Specials {
    Parse,
    AsText,
}

/// Finds tokens that are cut out of the text before the rest is split.
struct Matcher {
    automaton: AhoCorasick,
    ids: Vec<u32>,
}

pub struct Tokenizer {
    engine: Engine,
    tokens: Vec<String>,
    kinds: Vec<u32>,
    user_defined: Matcher,
    all_special: Matcher,
    bos: Option<u32>,
    eos: Option<u32>,
    add_bos: bool,
    stop_ids: Vec<u32>,
    template: Option<String>,
    /// Some models have another for chats with tools.
    tool_template: Option<String>,
}

impl Tokenizer {
    /// `rows` is the size of the model's embedding, which no id may reach.
    pub fn new(metadata: &Metadata, rows: usize) -> Result<Self> {
        let tokens: Vec<&str> = metadata.require(keys::TOKENS)?;
        ensure!(
            tokens.len() <= rows,
            "{} has {} tokens, but the embedding has {rows} rows",
            keys::TOKENS,
            tokens.len()
        );
        let kinds: Vec<u32> = metadata.get(keys::TYPES)?.unwrap_or_else(|| vec![kind::NORMAL; tokens.len()]);
        ensure!(kinds.len() == tokens.len(), "{} does not have one entry for each token", keys::TYPES);
        let id = |key| {
            let id = keys::token_id(metadata, key);
            ensure!(id.is_none_or(|id| (id as usize) < tokens.len()), "{key} is outside the vocabulary");
            Ok(id)
        };
        let matcher = |wanted: &[u32]| {
            let found = |&id: &u32| wanted.contains(&kinds[id as usize]) && !tokens[id as usize].is_empty();
            let ids: Vec<u32> = (0..tokens.len() as u32).filter(found).collect();
            let automaton = AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostLongest)
                .build(ids.iter().map(|&id| tokens[id as usize]));
            automaton
                .map(|automaton| Matcher { automaton, ids })
                .map_err(|error| invalid!("the special tokens are unusable ({error})"))
        };

        let (engine, adds_bos_by_default) = match metadata.require(keys::MODEL)? {
            keys::BYTE_LEVEL => byte_level(metadata, &tokens)?,
            keys::SENTENCEPIECE => (sentencepiece(metadata, &tokens, &kinds, id(keys::UNKNOWN)?)?, true),
            keys::GEMMA4 => {
                let engine = LibraryTokenizer::character_level(&tokens, merges(metadata)?)?;
                (Engine::CharacterLevel(Box::new(engine)), true)
            }
            other => {
                bail!(
                    "{} = {other} is not supported, only byte-level BPE, SentencePiece and Gemma 4's BPE",
                    keys::MODEL
                )
            }
        };
        let stop_ids = keys::stops(metadata);
        ensure!(
            stop_ids.iter().all(|&id| (id as usize) < tokens.len()),
            "a stop token is outside the vocabulary"
        );
        // As in llama.cpp, Gemma 4 always starts from BOS, whatever its files say.
        let needs_bos = matches!(engine, Engine::CharacterLevel(_));
        Ok(Self {
            engine,
            user_defined: matcher(&[kind::USER_DEFINED])?,
            all_special: matcher(&[kind::USER_DEFINED, kind::CONTROL, kind::UNKNOWN])?,
            bos: id(keys::BOS)?,
            eos: id(keys::EOS)?,
            add_bos: needs_bos || metadata.get(keys::ADD_BOS)?.unwrap_or(adds_bos_by_default),
            stop_ids,
            template: metadata.get::<&str>(keys::CHAT_TEMPLATE)?.map(str::to_owned),
            tool_template: metadata
                .get::<&str>(&format!("{}.tool_use", keys::CHAT_TEMPLATE))?
                .map(str::to_owned),
            tokens: tokens.into_iter().map(str::to_owned).collect(),
            kinds,
        })
    }

    /// Adds nothing; see [`Self::leading_token`].
    pub fn encode(&self, text: &str, specials: Specials) -> Result<Vec<u32>> {
        let matcher = if specials == Specials::Parse { &self.all_special } else { &self.user_defined };
        let found = matcher
            .automaton
            .find_iter(text)
            .map(|found| (found.range(), Some(matcher.ids[found.pattern().as_usize()])));
        let mut ids = Vec::new();
        let mut start = 0;
        for (range, special) in found.chain([(text.len()..text.len(), None)]) {
            match (&text[start..range.start], &self.engine) {
                ("", _) => {}
                (plain, Engine::ByteLevel(engine) | Engine::CharacterLevel(engine)) => {
                    ids.extend(engine.encode(plain)?)
                }
                (plain, Engine::SentencePiece(engine)) => engine.encode(plain, start == 0, &mut ids),
            }
            ids.extend(special);
            start = range.end;
        }
        Ok(ids)
    }

    /// The token that every sequence starts with, if the model wants one.
    pub fn leading_token(&self) -> Option<u32> {
        self.bos.filter(|_| self.add_bos)
    }

    /// The ids of a prompt, ready to be fed. An empty one starts from BOS.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        let ids = self.encode(prompt, Specials::Parse)?;
        let leading =
            if ids.is_empty() { self.bos } else { self.leading_token().filter(|&bos| bos != ids[0]) };
        Ok(leading.into_iter().chain(ids).collect())
    }

    /// The ids of a user's message in the model's chat format, up to where the answer starts.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        ensure!(self.has_template(), "it has no chat template; leave out --chat");
        self.encode_messages(&Chat::of(vec![Message::new("user", message)]), true)
            .remedy("leave out --chat and format the prompt yourself")
    }

    pub(crate) fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// As in transformers, the template alone decides whether there is a BOS.
    pub(crate) fn encode_messages(&self, chat: &Chat, prompts: bool) -> Result<Vec<u32>> {
        self.encode(&self.render(chat, prompts)?, Specials::Parse)
    }

    fn render(&self, chat: &Chat, prompts: bool) -> Result<String> {
        let for_tools = self.tool_template.as_deref().filter(|_| !chat.tools.is_empty());
        chat::render(for_tools.or(self.template.as_deref()).unwrap_or_default(), chat, self.ends(), prompts)
    }

    /// Whether the template tells the model of this chat's tools.
    pub(crate) fn shows_tools(&self, chat: &Chat) -> bool {
        self.render(chat, true).ok() != self.render(&Chat::of(chat.messages.clone()), true).ok()
    }

    /// Whether the template has a place for reasoning before an answer.
    pub(crate) fn reasons(&self) -> bool {
        let template = self.template.as_deref().unwrap_or_default().to_lowercase();
        ["<think>", "[think]", "thinking", "reasoning"].iter().any(|sign| template.contains(sign))
    }

    /// The text of these tokens, with the names of the control tokens among them.
    pub(crate) fn spell_out(&self, ids: &[u32]) -> String {
        let bytes = |&id: &u32| match self.entry(id) {
            Some((name, kind::CONTROL)) => name.as_bytes().to_vec(),
            _ => self.bytes_of(id),
        };
        String::from_utf8_lossy(&Vec::from_iter(ids.iter().flat_map(bytes))).into_owned()
    }

    /// The text before a user's first message and after it, if there is a template that works.
    pub fn chat_frame(&self) -> Option<[String; 2]> {
        chat::frame(self.template.as_deref()?, self.ends())
    }

    fn ends(&self) -> [&str; 2] {
        [self.bos, self.eos].map(|id| id.map_or("", |id| &self.tokens[id as usize]))
    }

    pub fn is_stop(&self, id: u32) -> bool {
        self.stop_ids.contains(&id)
    }

    /// As [`Self::is_stop`], with the added tokens that llama.cpp knows by name.
    pub fn ends_answer(&self, id: u32) -> bool {
        let is_known = |(text, kind)| kind != kind::NORMAL && keys::STOPS_BY_NAME.contains(&text);
        let is_within_answer = |(text, _)| text == "<|end|>" && self.has_channels();
        self.is_stop(id) || self.entry(id).is_some_and(|entry| is_known(entry) && !is_within_answer(entry))
    }

    /// Whether an answer has several messages, as in gpt-oss, where the reasoning comes as one of its own.
    fn has_channels(&self) -> bool {
        let has = |texts: &[&str]| self.tokens.iter().any(|token| texts.contains(&token.as_str()));
        has(&["<|call|>", "<|calls|>"]) && has(&["<|return|>", "<|flush|>"])
    }

    pub(crate) fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    pub(crate) fn bos(&self) -> Option<u32> {
        self.bos
    }

    pub(crate) fn entry(&self, id: u32) -> Option<(&str, u32)> {
        Some((self.tokens.get(id as usize)?, self.kinds[id as usize]))
    }

    pub(crate) fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// The vocabulary's own spelling of each token, with its kind.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, u32)> {
        self.tokens.iter().map(String::as_str).zip(self.kinds.iter().copied())
    }

    pub fn vocabulary_size(&self) -> usize {
        self.tokens.len()
    }

    /// The bytes that a token stands for; none for a control token or an id past the vocabulary.
    pub fn bytes_of(&self, id: u32) -> Vec<u8> {
        let Some(token) = self.tokens.get(id as usize) else { return Vec::new() };
        match (self.kinds[id as usize], &self.engine) {
            (kind::BYTE, _) => fallback_byte(token).into_iter().collect(),
            (kind::NORMAL, Engine::ByteLevel(_)) => token.chars().filter_map(byte_behind).collect(),
            (kind::NORMAL, _) | (kind::USER_DEFINED, Engine::CharacterLevel(_)) => {
                token.replace(SPACE, " ").into_bytes()
            }
            (kind::USER_DEFINED, _) => token.clone().into_bytes(),
            _ => Vec::new(),
        }
    }
}

fn merges(metadata: &Metadata) -> Result<Vec<(String, String)>> {
    let pair = |merge: &str| match merge.split_once(' ') {
        Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
        None => Err(invalid!("{} has the entry {merge:?}, which is not a pair", keys::MERGES)),
    };
    metadata.require::<Vec<&str>>(keys::MERGES)?.into_iter().map(pair).collect()
}

fn byte_level(metadata: &Metadata, tokens: &[&str]) -> Result<(Engine, bool)> {
    let name = metadata.get(keys::SPLITTER)?.unwrap_or("default");
    let splitter = splitters::find(name)
        .ok_or_else(|| invalid!("{} = {name} is not a pre-tokenizer that denforge knows", keys::SPLITTER))?;
    let engine = LibraryTokenizer::byte_level(
        tokens,
        merges(metadata)?,
        &splitter,
        metadata.get(keys::NFC)?.unwrap_or(false),
    )?;
    Ok((Engine::ByteLevel(Box::new(engine)), splitter.adds_bos))
}

fn sentencepiece(
    metadata: &Metadata,
    tokens: &[&str],
    kinds: &[u32],
    unknown: Option<u32>,
) -> Result<Engine> {
    let scores: Vec<f32> = metadata.require(keys::SCORES)?;
    ensure!(scores.len() == tokens.len(), "{} does not have one entry for each token", keys::SCORES);
    let prefix = match (metadata.get(keys::ADD_SPACE_PREFIX)?, metadata.get::<&str>(keys::PREPEND_SCHEME)?) {
        (Some(false), _) => Prefix::Never,
        (_, None) => Prefix::EveryPiece,
        (_, Some(scheme)) => Prefix::UnlessSpaced { first_only: scheme == "first" },
    };
    let mut engine = SentencePiece { pieces: Default::default(), bytes: vec![unknown; 256], prefix };
    for (id, &token) in tokens.iter().enumerate() {
        match (kinds[id], fallback_byte(token)) {
            (kind::BYTE, Some(byte)) => engine.bytes[usize::from(byte)] = Some(id as u32),
            (kind::NORMAL, _) => drop(engine.pieces.insert(token.to_owned(), (id as u32, scores[id]))),
            _ => {}
        }
    }
    Ok(Engine::SentencePiece(engine))
}

/// Byte-level vocabularies spell printable bytes as themselves, and the others in order from U+0100.
fn byte_behind(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ ..0x100 => Some(code as u8),
        code => (0..=0x20).chain(0x7F..=0xA0).chain([0xAD]).nth(code as usize - 0x100),
    }
}
