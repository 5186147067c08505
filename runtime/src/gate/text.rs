//! Evaluation text, cut into windows as llama-perplexity cuts it.

use std::path::Path;

use denforge_formats::{Context, Result, ensure, file};

use super::records::{self, TextEntry};
use crate::Progress;
use crate::tokenizer::{Specials, Tokenizer};

pub struct Text {
    /// What messages call it.
    pub name: String,
    /// With any conversations in no template.
    pub content: String,
    /// Empty unless it has a conversation.
    pub(super) records: Vec<TextEntry>,
}

pub(super) const EMBEDDED: &str = "the embedded text";
pub(super) const BETWEEN_RECORDS: &str = "\n\n";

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

    pub(super) fn in_record<T>(&self, number: usize, result: Result<T>) -> Result<T> {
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

/// Cuts tokens into windows. Where the model wants a leading token, it replaces each window's first.
pub fn windows_of(tokens: &[u32], length: usize, tokenizer: &Tokenizer) -> Vec<Vec<u32>> {
    let window = |tokens: &[u32]| [&[tokenizer.leading_token().unwrap_or(tokens[0])], &tokens[1..]].concat();
    tokens.chunks(length).map(window).collect()
}
