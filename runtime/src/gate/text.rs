//! Evaluation text, cut into windows as llama-perplexity cuts it.

use std::path::Path;

use denforge_formats::{Context, Result, ensure, file};

use super::logbook::Logbook;
use super::records::{self, TextEntry};
use super::{Passage, conversations};
use crate::Progress;
use crate::tokenizer::{Specials, Tokenizer};

pub struct Text {
    /// What messages call it.
    pub name: String,
    /// With any conversations in no template.
    pub content: String,
    /// Empty unless it has a conversation.
    records: Vec<TextEntry>,
}

const EMBEDDED: &str = "the embedded text";
const MOST_LONG_WINDOWS: usize = 64;
const BETWEEN_RECORDS: &str = "\n\n";

impl Text {
    pub fn embedded(content: &str) -> Self {
        Self { name: EMBEDDED.to_owned(), content: content.to_owned(), records: Vec::new() }
    }

    /// A file, or else the embedded text: prose, code, chat and several languages.
    pub fn evaluation(path: Option<&Path>) -> Result<Self> {
        path.map_or_else(|| Ok(Self::embedded(include_str!("../../texts/evaluation.txt"))), Self::read)
    }

    /// Plain text, JSON or JSON Lines.
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let mut content = file::read_text(path)?;
        let mut records = records::read(path, &content)?.unwrap_or_default();
        if !records.is_empty() {
            content = records.iter().map(TextEntry::plain).collect::<Vec<_>>().join(BETWEEN_RECORDS);
        }
        if records.iter().all(|record| matches!(record, TextEntry::Document(_))) {
            records.clear();
        }
        Ok(Self { name, content, records })
    }

    fn in_record<T>(&self, number: usize, result: Result<T>) -> Result<T> {
        let place = format!("{}: the model cannot take record {number}", self.name);
        result.within(place).remedy("correct or remove that record")
    }

    /// Conversations are put in the model's template.
    fn tokens_of_records(&self, tokenizer: &Tokenizer, wanted: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::from_iter(tokenizer.leading_token());
        for (record, number) in self.records.iter().zip(1_usize..) {
            if tokens.len() >= wanted {
                break;
            }
            let ids = match record {
                TextEntry::Document(text) => {
                    tokenizer.encode(&(text.clone() + BETWEEN_RECORDS), Specials::AsText)?
                }
                TextEntry::Chat(chat) => self.in_record(number, tokenizer.encode_messages(chat, false))?,
            };
            let repeats_leading = tokens.len() == 1 && ids.first() == tokens.first();
            tokens.extend(&ids[usize::from(repeats_leading)..]);
        }
        tokens.truncate(wanted);
        Ok(tokens)
    }

    /// The ids of the text, or at least its first `wanted`, behind the model's leading token.
    pub fn tokens(&self, tokenizer: &Tokenizer, wanted: usize) -> Result<Vec<u32>> {
        if !self.records.is_empty() && tokenizer.has_template() {
            return self.tokens_of_records(tokenizer, wanted);
        }
        // A cut changes only the tokens next to it, so a generous prefix saves tokenizing a whole corpus.
        let mut bytes = wanted.saturating_add(64).saturating_mul(8);
        loop {
            let end = (bytes..self.content.len()).find(|&end| self.content.is_char_boundary(end));
            let ids =
                tokenizer.encode(&self.content[..end.unwrap_or(self.content.len())], Specials::AsText)?;
            if end.is_none() || ids.len() >= wanted.saturating_add(64) {
                return Ok(tokenizer.leading_token().into_iter().chain(ids).take(wanted).collect());
            }
            bytes = bytes.saturating_mul(4);
        }
    }

    /// Exactly `length` tokens. A text that has fewer is repeated, with a warning.
    pub fn repeated(
        &self,
        tokenizer: &Tokenizer,
        length: usize,
        progress: &dyn Progress,
    ) -> Result<Vec<u32>> {
        let tokens = self.tokens(tokenizer, length)?;
        let (leading, text) = tokens.split_at(usize::from(tokenizer.leading_token().is_some()));
        ensure!(!text.is_empty(), "{}: has no tokens; give a longer --text", self.name);
        if tokens.len() < length {
            progress.warn(&format!(
                "{} has {} tokens, and is repeated to make {length}",
                self.name,
                text.len()
            ));
        }
        Ok(leading.iter().chain(text.iter().cycle()).copied().take(length).collect())
    }

    /// Up to `limit` whole windows of `length` tokens; at least one.
    pub fn windows(
        &self,
        tokenizer: &Tokenizer,
        length: usize,
        limit: Option<usize>,
    ) -> Result<Vec<Vec<u32>>> {
        let tokens =
            self.tokens(tokenizer, limit.map_or(usize::MAX, |limit| limit.saturating_mul(length)))?;
        ensure!(
            tokens.len() >= length,
            "{}: has {} tokens, too few for one window of {length}, so nothing could be scored; give a longer \
             --text or a smaller --ctx",
            self.name,
            tokens.len()
        );
        Ok(windows_of(&tokens[..tokens.len() / length * length], length, tokenizer))
    }
}

/// How a text is cut for the gate.
#[derive(Clone, Copy)]
pub struct Cutting {
    /// The tokens in a window.
    pub window: usize,
    /// The most windows or conversations.
    pub limit: Option<usize>,
    /// The model's, past which a conversation is cut off.
    pub context: usize,
    /// Whether to probe the first halves of windows too.
    pub probes: bool,
}

impl Text {
    /// At least one. Where the assistant has turns, only they are scored, and documents fill windows of their own.
    pub fn passages(&self, tokenizer: &Tokenizer, cutting: Cutting) -> Result<Vec<Passage>> {
        let Cutting { window, limit, probes, .. } = cutting;
        let mut passages = self.conversations(tokenizer, cutting)?;
        let windows = if !passages.is_empty() {
            self.windows_of_documents(tokenizer, cutting)?
        } else if self.name == EMBEDDED && self.tokens(tokenizer, window)?.len() < window {
            let seeds = 0..limit.unwrap_or(1).min(MOST_LONG_WINDOWS);
            seeds.map(|seed| self.lengthened(tokenizer, window, seed)).collect::<Result<_>>()?
        } else {
            self.windows(tokenizer, window, limit)?
        };
        let windows = windows.into_iter().map(Passage::window);
        passages.extend(windows.map(|window| if probes { window.with_probes() } else { window }));
        passages.truncate(limit.unwrap_or(usize::MAX));
        Ok(passages)
    }

    fn conversations(&self, tokenizer: &Tokenizer, cutting: Cutting) -> Result<Vec<Passage>> {
        let mut passages = Vec::new();
        for (record, number) in self.records.iter().zip(1_usize..).filter(|_| tokenizer.has_template()) {
            if cutting.limit.is_some_and(|limit| passages.len() >= limit) {
                break;
            }
            if let TextEntry::Chat(chat) = record {
                passages.extend(
                    self.in_record(number, conversations::passages(chat, tokenizer, cutting.context))?,
                );
            }
        }
        Ok(passages)
    }

    /// None, if they do not fill one.
    fn windows_of_documents(&self, tokenizer: &Tokenizer, cutting: Cutting) -> Result<Vec<Vec<u32>>> {
        let Cutting { window, limit, .. } = cutting;
        let documents = self.records.iter().filter(|record| matches!(record, TextEntry::Document(_)));
        let text = Self::embedded(&Vec::from_iter(documents.map(TextEntry::plain)).join(BETWEEN_RECORDS));
        let tokens = text.tokens(tokenizer, limit.unwrap_or(usize::MAX).saturating_mul(window))?;
        Ok(windows_of(&tokens[..tokens.len() / window * window], window, tokenizer))
    }

    /// A window that is longer than the text. A logbook fills it, and the text's paragraphs are spread over its end.
    fn lengthened(&self, tokenizer: &Tokenizer, length: usize, seed: usize) -> Result<Vec<u32>> {
        let encode = |text: &str| tokenizer.encode(text, Specials::AsText);
        let paragraphs =
            self.content.split_inclusive(BETWEEN_RECORDS).map(encode).collect::<Result<Vec<_>>>()?;
        let mut left: usize = paragraphs.iter().map(Vec::len).sum();
        let spare_in_half = (length / 2).saturating_sub(left);
        let mut logbook = Logbook::new(seed as u64);
        let mut tokens = Vec::from_iter(tokenizer.leading_token());
        let mut fill = |tokens: &mut Vec<u32>, wanted: usize| -> Result<()> {
            while tokens.len() < wanted {
                let entry = encode(&logbook.next_entry())?;
                ensure!(!entry.is_empty(), "the tokenizer gives no tokens for plain English; give a --text");
                tokens.extend(entry);
            }
            Ok(())
        };
        for (index, paragraph) in paragraphs.iter().enumerate() {
            let later_entries = spare_in_half * (paragraphs.len() - index) / paragraphs.len();
            fill(&mut tokens, length.saturating_sub(left + later_entries))?;
            tokens.extend(paragraph);
            left -= paragraph.len();
        }
        fill(&mut tokens, length)?;
        tokens.truncate(length);
        Ok(tokens)
    }
}

/// Cuts tokens into windows. Where the model wants a leading token, it replaces each window's first.
pub fn windows_of(tokens: &[u32], length: usize, tokenizer: &Tokenizer) -> Vec<Vec<u32>> {
    let window = |tokens: &[u32]| [&[tokenizer.leading_token().unwrap_or(tokens[0])], &tokens[1..]].concat();
    tokens.chunks(length).map(window).collect()
}
