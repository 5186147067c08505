//! How the runs that the model writes begin. Left to itself, a model seldom leaves plain prose, so each
//! opening sets a kind of text, and random words from the vocabulary set its subject.

use denforge_formats::Result;
use denforge_runtime::tokenizer::{Specials, Tokenizer};

/// One to a line. `{word}` and `{Word}` stand for a word in lower case and with a capital.
const PATTERNS: &str = include_str!("../../texts/openings.txt");
/// The same for what a user asks in a chat.
const REQUESTS: &str = include_str!("../../texts/requests.txt");
/// Of so many runs, one is a chat, if the model has a template.
const CHAT_ONE_IN: usize = 5;
/// A long system prompt is cut, which leaves room for the answer.
const MAX_PROMPT_TOKENS: usize = 48;
/// BPE numbers tokens roughly by frequency, so the first so many words are the common ones.
const COMMON_WORDS: usize = 12_000;
/// For a vocabulary of bytes or of another script.
const SPARE_WORDS: [&str; 4] = ["river", "engine", "market", "signal"];

fn words(tokenizer: &Tokenizer) -> Vec<String> {
    let word = |id: u32| {
        let text = String::from_utf8(tokenizer.bytes_of(id)).ok()?;
        let word = text.strip_prefix(' ')?;
        (word.len() >= 4 && word.bytes().all(|byte| byte.is_ascii_alphabetic())).then(|| word.to_owned())
    };
    let found = (0..tokenizer.vocabulary_size() as u32).filter_map(word).take(COMMON_WORDS);
    found.chain(SPARE_WORDS.map(str::to_owned)).collect()
}

fn filled(pattern: &str, mut word: impl FnMut() -> String) -> String {
    let mut text = pattern.replace("\\n", "\n");
    while text.contains("{word}") || text.contains("{Word}") {
        let lower = word().to_ascii_lowercase();
        let mut capital = word();
        capital[..1].make_ascii_uppercase();
        text = text.replacen("{word}", &lower, 1).replacen("{Word}", &capital, 1);
    }
    text
}

/// Each starts with a line break, because a model overwrites its first token with a place to rest attention.
pub fn openings(tokenizer: &Tokenizer, count: usize, seed: u64) -> Result<Vec<Vec<u32>>> {
    let words = words(tokenizer);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut fill = |pattern: Option<&str>| {
        filled(pattern.unwrap_or_default(), || words[random.u32(..words.len() as u32) as usize].clone())
    };
    let frame = tokenizer.chat_frame();
    let mut patterns = PATTERNS.lines().cycle();
    let mut requests = REQUESTS.lines().cycle();
    let opening = |number: usize| {
        let tokens = match frame.as_ref().filter(|_| number.is_multiple_of(CHAT_ONE_IN)) {
            Some([before, after]) => {
                let prompt = tokenizer
                    .encode(&format!("{before}{}{after}", fill(requests.next())), Specials::Parse)?;
                let line_break = tokenizer.encode("\n", Specials::AsText)?;
                [&line_break, &prompt[prompt.len().saturating_sub(MAX_PROMPT_TOKENS)..]].concat()
            }
            None => tokenizer.encode(&format!("\n{}", fill(patterns.next())), Specials::AsText)?,
        };
        Ok(if tokens.is_empty() { vec![0] } else { tokens })
    };
    (1..=count).map(opening).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_takes_a_word_and_leaves_no_mark() {
        assert_eq!(filled("{Word}: {word}\\n{word}", || "oAk".into()), "OAk: oak\noak");
        for pattern in PATTERNS.lines().chain(REQUESTS.lines()) {
            let text = filled(pattern, || "zyx".into());
            assert!(text.to_lowercase().contains("zyx") && !text.contains(['{', '}', '\\']), "{text}");
        }
    }
}
