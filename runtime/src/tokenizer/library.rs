//! Everything that touches the `tokenizers` crate.

use std::collections::HashMap;

use denforge_formats::{Context, Error, Result, file, invalid};
use tokenizers::models::bpe::{BPE, BpeBuilder};
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{self, Lowercase, NFC, NFD, NFKC, Replace, StripAccents};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, Decoder, NormalizedString, Normalizer, SplitDelimiterBehavior, Tokenizer};

use super::import::{Folders, added, read_tokenizer_json};
use super::sentencepiece::SPACE;
use super::splitters::{Splitter, THOUSANDS, THOUSANDS_AS_RUN};

pub struct LibraryTokenizer(Tokenizer);

fn failed(error: tokenizers::Error) -> Error {
    invalid!("the tokenizer is unusable ({error})")
}

fn merging(tokens: &[&str], merges: Vec<(String, String)>) -> Result<BpeBuilder> {
    let vocabulary: tokenizers::models::bpe::Vocab =
        tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();
    let made = |(left, right): &(String, String)| vocabulary.contains_key(&format!("{left}{right}"));
    if let Some((left, right)) = merges.iter().find(|merge| !made(merge)) {
        return Err(invalid!(
            "the tokenizer merges {left:?} and {right:?} into a token that it does not have"
        ));
    }
    Ok(BPE::builder().vocab_and_merges(vocabulary, merges))
}

impl LibraryTokenizer {
    /// A checkpoint's tokenizer.json, with the tokens that transformers adds from the files beside it.
    pub fn from_checkpoint(folders: &Folders) -> Result<Self> {
        let folder = folders.settings();
        let path = folders.vocabulary().join("tokenizer.json");
        let mut json = read_tokenizer_json(&path)?;
        // Neither bears on a text's ids, and the library panics on a decoder that it cannot read.
        json["decoder"].take();
        json["post_processor"].take();
        let [written, run] =
            [THOUSANDS, THOUSANDS_AS_RUN].map(|pattern| serde_json::json!(pattern).to_string());
        let text = json.to_string().replace(&written, &run);
        let mut tokenizer = Tokenizer::from_bytes(text).map_err(failed).within(path.display())?;
        tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;

        let settings = file::read_optional_json(&folder.join("tokenizer_config.json"))?;
        let known = tokenizer.get_added_vocabulary().get_vocab().clone();
        let others =
            added::read(folder, &settings)?.into_iter().filter(|token| !known.contains_key(&token.text));
        tokenizer
            .add_tokens(others.map(|token| AddedToken::from(token.text, token.is_special)))
            .map_err(failed)?;
        Ok(Self(tokenizer))
    }

    /// The tokens that are matched before the text is split, in order, up to an embedding of so many rows.
    pub fn added_tokens(&self, rows: usize) -> Vec<String> {
        let mut tokens = Vec::from_iter(self.0.get_added_tokens_decoder());
        tokens.sort_by_key(|(id, _)| *id);
        tokens.into_iter().filter(|(id, _)| (*id as usize) < rows).map(|(_, token)| token.content).collect()
    }

    /// A class for each token, numbered as they appear. Tokens have one class if their texts differ only in
    /// case, accents and spaces.
    pub fn classes(&self) -> Result<Vec<u32>> {
        let spaces = Replace::new(ReplacePattern::Regex(r"[ \t\r\n]+".into()), " ").map_err(failed)?;
        let steps = vec![NFKC.into(), NFD.into(), StripAccents.into(), Lowercase.into(), spaces.into()];
        let simplify = normalizers::Sequence::new(steps);
        let key = |token: String| -> tokenizers::Result<String> {
            let text = ByteLevel::default().decode(vec![token.clone()])?;
            // Part of a character has no text of its own.
            if text.contains(char::REPLACEMENT_CHARACTER) {
                return Ok(token);
            }
            let mut simple = NormalizedString::from(text.as_str());
            simplify.normalize(&mut simple)?;
            let key = if simple.get() == " " { " " } else { simple.get().trim() };
            Ok(if key.is_empty() { text } else { key.replace('\u{e000}', " ") })
        };
        let mut numbers = HashMap::new();
        let mut classes = Vec::new();
        for token in (0..).map_while(|id| self.0.id_to_token(id)) {
            let next = numbers.len() as u32;
            classes.push(*numbers.entry(key(token).map_err(failed)?).or_insert(next));
        }
        Ok(classes)
    }

    /// Byte-level BPE with no special tokens.
    pub fn byte_level(
        tokens: &[&str],
        merges: Vec<(String, String)>,
        splitter: &Splitter,
        nfc: bool,
    ) -> Result<Self> {
        let model = merging(tokens, merges)?.ignore_merges(splitter.whole_words);
        let mut steps = Vec::new();
        for pattern in &splitter.patterns {
            let pattern = pattern.replace(THOUSANDS, THOUSANDS_AS_RUN);
            let split = Split::new(SplitPattern::Regex(pattern), SplitDelimiterBehavior::Isolated, false);
            steps.push(split.map_err(failed)?.into());
        }
        steps.push(ByteLevel::new(false, false, false).into());
        let mut tokenizer = Tokenizer::new(model.build().map_err(failed)?);
        tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
        tokenizer.with_normalizer(nfc.then_some(NFC)).map_err(failed)?;
        Ok(Self(tokenizer))
    }

    /// BPE over the characters of the whole text, with no special tokens. A character with no token becomes bytes.
    pub fn character_level(tokens: &[&str], merges: Vec<(String, String)>) -> Result<Self> {
        let mut tokenizer =
            Tokenizer::new(merging(tokens, merges)?.byte_fallback(true).build().map_err(failed)?);
        tokenizer.with_normalizer(Some(Replace::new(" ", SPACE).map_err(failed)?)).map_err(failed)?;
        Ok(Self(tokenizer))
    }

    /// Whether the text of a special token becomes that token.
    pub fn parse_special(&mut self, parse: bool) {
        self.0.set_encode_special_tokens(!parse);
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, false).map_err(failed)?.get_ids().to_vec())
    }
}
