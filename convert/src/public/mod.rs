//! The one door for text that is published. Reports, a file's keys and an export's configs all pass through
//! here, which keeps out local paths, with the user names in them, and secrets.
//!
//! A tokenizer's vocabulary and its chat templates are part of the model, and are left as they are.

mod config;
mod keys;
mod paths;
mod secrets;

use std::path::Path;

pub(crate) use config::config;
pub use keys::keys;
pub use paths::is_home;

/// A sentence for a report. It may name this machine's files, by paths of any spelling.
pub fn sentence(text: &str) -> String {
    paths::shorten_in(&secrets::hide(text), paths::Search::AlsoOnDisk)
}

/// The value of a key. Only its text decides, so that a file has the same bytes wherever it is made.
fn value(text: &str) -> String {
    let text = secrets::hide(text);
    if paths::is_path(&text) {
        paths::name_of(&text)
    } else {
        paths::shorten_in(&text, paths::Search::ByShape)
    }
}

/// Whether a value could not be published as it is.
pub(crate) fn is_private(text: &str) -> bool {
    value(text) != text
}

/// A command's arguments, with each path cut to its name. One that lies in another keeps that one's name too.
pub fn arguments(words: &[String]) -> Vec<String> {
    let values: Vec<&Path> = words.iter().map(|word| Path::new(split_option(word).1)).collect();
    let argument = |word: &String| {
        let (option, value) = split_option(word);
        let path = Path::new(value);
        let shown = match path.parent().filter(|folder| values.contains(folder)) {
            Some(folder) => {
                format!("{}/{}", paths::name_of(&folder.to_string_lossy()), paths::name_of(value))
            }
            None if paths::starts_on_disk(path) => paths::name_of(value),
            None => value.to_owned(),
        };
        secrets::hide(&format!("{option}{shown}"))
    };
    words.iter().map(argument).collect()
}

/// Parts `--name=` or `-o` from a value in the same word.
fn split_option(word: &str) -> (&str, &str) {
    let end = match word.as_bytes() {
        [b'-', b'-', ..] => word.find('=').map_or(0, |at| at + 1),
        [b'-', letter, _, ..] if letter.is_ascii() => 2,
        _ => 0,
    };
    word.split_at(end)
}

#[cfg(test)]
mod tests {
    use super::{arguments, sentence, value};

    #[test]
    fn a_value_loses_its_folders_and_its_secrets() {
        for (given, shown) in [
            ("/home/Ann Lee/runs/base", "base"),
            ("/home/ann", "~"),
            (r"C:\Users\ann\base\\", "base"),
            (r"\\server\ann\base", "base"),
            ("~/ann/base", "base"),
            ("../ann/base", "base"),
            ("runs/ann/base", "base"),
            (r"ann\base", "base"),
            ("ann/train.jsonl", "train.jsonl"),
            ("file:///data/ann/train", "train"),
            ("Made from /data/ann/base (see \"/Users/ann\").", "Made from base (see \"~\")."),
            ("https://ann:pass/word@example.org/data", "[private]"),
            ("https://letters@example.org/data", "[private]"),
            ("From https://example.org/data?x=1&X-Amz-Signature=abc on", "From [private] on"),
            ("With hf_abcdefghijklmnopqrstuvwxyzABCDEFGH.", "With [private]."),
        ] {
            assert_eq!(value(given), shown);
        }
    }

    #[test]
    fn ids_addresses_and_prose_stay() {
        for text in [
            "meta-llama/Llama-3.1-8B",
            "org/name@main",
            "https://huggingface.co/org/name/blob/main/LICENSE?download=true",
            "For chat and/or code, in Q4/Q5/Q6, at 3 tokens/s: </s> / é",
            "",
        ] {
            assert_eq!(value(text), text);
            assert_eq!(sentence(text), text);
        }
    }

    #[test]
    fn arguments_keep_names_and_patterns() {
        let given =
            ["/ann/tiny/", "-o/ann/out", "--report=/ann/out/README.md", "org/name", r"blk\.0\.=q8_0", "1/2"];
        let shown = ["tiny", "-oout", "--report=out/README.md", "org/name", r"blk\.0\.=q8_0", "1/2"];
        assert_eq!(arguments(&given.map(String::from)), shown);
    }
}
