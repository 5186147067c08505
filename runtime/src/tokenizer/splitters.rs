//! The regular expressions that cut text before byte-level BPE, under llama.cpp's names for them.
//!
//! A checkpoint's splitter is identified by these expressions, never by its vocabulary.

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
/// What a `ByteLevel` step with `use_regex` applies.
pub const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// What a `Digits` step with `individual_digits` applies.
pub const EACH_DIGIT: &str = r"\p{N}";

/// Digits in threes from the right, in a number that ends a word.
pub const THOUSANDS: &str = r"\d{1,3}(?=(?:\d{3})*\b)";
/// The same, with `\b` spelled out as Python's `tokenizers` reads it: its engine, Oniguruma, counts six
/// Latin-1 numerals as parts of a word and the zero-width joiners not, the opposite of Rust's.
pub const THOUSANDS_AS_RUN: &str = r"\d{1,3}(?=(?:\d{3})*(?![\p{Alphabetic}\p{M}\d\p{Pc}²³¹¼½¾]))";

pub struct Splitter {
    /// The first is the one that denforge writes.
    pub names: &'static [&'static str],
    pub patterns: Vec<String>,
    /// Whether a word that is a token skips the merges. Such splitters also add BOS by default.
    pub whole_words: bool,
}

/// Whether one of the patterns here matches every character: those with a branch for all other characters do.
pub fn leaves_no_gaps(pattern: &str) -> bool {
    pattern.contains(r"| ?[^\s\p{L}")
}

pub fn all() -> Vec<Splitter> {
    let splitter = |names, patterns: &[&str], whole_words| Splitter {
        names,
        patterns: patterns.iter().map(|&pattern| pattern.to_owned()).collect(),
        whole_words,
    };
    let letters = |digits: &str| {
        format!(r"{CONTRACTIONS}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}")
    };
    let cased = |suffix: &str, digits: &str| {
        format!(
            r"{LEAD}{UPPER}*{LOWER}+{suffix}|{LEAD}{UPPER}+{LOWER}*{suffix}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
        )
    };
    let marks = format!(
        r"{CONTRACTIONS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
    );
    let deepseek = format!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{{|}}~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"##
    );
    vec![
        splitter(&["gpt-2", "olmo", "mpt"], &[GPT2], false),
        splitter(&["smollm", "starcoder", "refact", "command-r"], &[EACH_DIGIT, GPT2], false),
        splitter(&["llama-bpe", "llama3", "llama-v3"], &[&letters(r"\p{N}{1,3}")], true),
        splitter(&["qwen2"], &[&letters(EACH_DIGIT)], false),
        splitter(&["qwen35"], &[&marks], false),
        splitter(&["tekken"], &[&cased("", EACH_DIGIT)], true),
        splitter(
            &["tiny_aya", "cohere2moe"],
            &[THOUSANDS, &cased(&format!("{CONTRACTIONS}?"), r"\p{N}{1,3}")],
            false,
        ),
        splitter(&["deepseek-v3", "joyai-llm"], &[r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", &deepseek], false),
    ]
}

pub fn named(name: &str) -> denforge_formats::Result<Splitter> {
    all().into_iter().find(|known| known.names.contains(&name)).ok_or_else(|| {
        denforge_formats::invalid!("--splitter {name}: is not a splitter; use one of {}", names())
    })
}

pub fn names() -> String {
    all().iter().map(|known| known.names[0]).collect::<Vec<_>>().join(", ")
}
