//! Cuts a text into the passages that the gate scores.

use denforge_formats::{Result, ensure};

use super::logbook::Logbook;
use super::records::TextEntry;
use super::text::{BETWEEN_RECORDS, EMBEDDED, Text, windows_of};
use super::{Passage, conversations};
use crate::tokenizer::{Specials, Tokenizer};

const MOST_LONG_WINDOWS: usize = 64;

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
