//! How the runs that the model writes begin. Left to itself, a model seldom leaves plain prose, so each
//! opening sets a kind of text, and random words from the vocabulary set its subject.

use denforge_formats::Result;
use denforge_runtime::tokenizer::{Specials, Tokenizer};

/// One to a line. `{word}` and `{Word}` stand for a word in lower case and with a capital.
const PATTERNS: &str = include_str!("../../texts/openings.txt");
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
    let opening = |pattern: &str| {
        let text = filled(pattern, || words[random.u32(..words.len() as u32) as usize].clone());
        let tokens = tokenizer.encode(&format!("\n{text}"), Specials::AsText)?;
        Ok(if tokens.is_empty() { vec![0] } else { tokens })
    };
    PATTERNS.lines().cycle().take(count).map(opening).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_takes_a_word_and_leaves_no_mark() {
        assert_eq!(filled("{Word}: {word}\\n{word}", || "oAk".into()), "OAk: oak\noak");
        for pattern in PATTERNS.lines() {
            let text = filled(pattern, || "zyx".into());
            assert!(text.to_lowercase().contains("zyx") && !text.contains(['{', '}', '\\']), "{text}");
        }
    }
}
