//! Evaluation text, cut into windows as llama-perplexity cuts it.

use std::path::Path;

use denforge_formats::{Result, ensure, file};

use crate::Progress;
use crate::tokenizer::{Specials, Tokenizer};

pub struct Text {
    /// What messages call it.
    pub name: String,
    pub content: String,
}

impl Text {
    /// A file, or else the embedded text: prose, code, chat and several languages.
    pub fn evaluation(path: Option<&Path>) -> Result<Self> {
        let embedded = || Self {
            name: "the embedded text".to_owned(),
            content: include_str!("../../texts/evaluation.txt").to_owned(),
        };
        path.map_or_else(|| Ok(embedded()), Self::read)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { name: path.display().to_string(), content: file::read_text(path)? })
    }

    /// The ids of the text, or at least its first `wanted`, behind the model's leading token.
    pub fn tokens(&self, tokenizer: &Tokenizer, wanted: usize) -> Result<Vec<u32>> {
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
