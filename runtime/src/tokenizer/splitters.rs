//! The regular expressions that cut text before byte-level BPE, under llama.cpp's names for them.
//!
//! A checkpoint's splitter is identified by these expressions, never by its vocabulary.

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const MARKS: &str = r" ?[^\s\p{L}\p{N}]+";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const JAPANESE: &str = "[一-龥぀-ゟ゠-ヿ]+";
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
    /// Apart by spaces. The first is the one that denforge writes.
    names: &'static str,
    pub patterns: Vec<String>,
    /// Whether a word that is a token skips the merges.
    pub whole_words: bool,
    /// For a file that does not say.
    pub adds_bos: bool,
}

impl Splitter {
    fn new(names: &'static str, patterns: &[&str]) -> Self {
        let patterns = patterns.iter().map(|&pattern| pattern.to_owned()).collect();
        Self { names, patterns, whole_words: false, adds_bos: false }
    }

    fn with_whole_words(self) -> Self {
        Self { whole_words: true, ..self }
    }

    fn with_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    pub fn name(&self) -> &'static str {
        self.names.split(' ').next().unwrap_or_default()
    }
}

/// Whether one of the patterns here matches every character: those with a branch for all other characters do.
pub fn leaves_no_gaps(pattern: &str) -> bool {
    pattern.contains(r"| ?[^\s\p{L}")
}

/// Llama 3's family: a run of letters is a word.
fn by_letters(digits: &str) -> String {
    format!(r"{CONTRACTIONS}|{LEAD}\p{{L}}+|{digits}|{MARKS}[\r\n]*|{SPACES}")
}

/// GPT-4o's family: a word ends where the case rises.
fn by_case(suffix: &str, digits: &str) -> String {
    format!(
        r"{LEAD}{UPPER}*{LOWER}+{suffix}|{LEAD}{UPPER}+{LOWER}*{suffix}|{digits}|{MARKS}[\r\n/]*|{SPACES}"
    )
}

/// DeepSeek V3's family. `rest` follows a run of punctuation.
fn by_punctuation(rest: &str) -> String {
    format!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{{|}}~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+{rest}"##
    )
}

pub fn all() -> Vec<Splitter> {
    let llama3 = &by_letters(THREE_DIGITS);
    let qwen2 = &by_letters(EACH_DIGIT);
    let qwen35 = &format!(
        r"{CONTRACTIONS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
    );
    let gpt4o = &by_case(&format!("{CONTRACTIONS}?"), THREE_DIGITS);
    let deepseek3 = &by_punctuation(&format!(r"[\r\n]*|{SPACES}"));
    let spark = &by_punctuation(r"|[\r\n]|\s+(?!\S)|\s+");
    let bloom = r" ?[^(\s|.,!?…。，、।۔،)]+";
    let chinese_and_korean = "[一-龥ࠀ-一가-퟿]+";
    let seed = &format!(r"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{SPACES}");
    let joined_letters = &llama3.replace(r"?\p{L}+", r"?(?:\p{L}|\p{M}|\x{200C}|\x{200D})+");
    let [upper, lower] = [UPPER, LOWER].map(|letters| letters.replace(']', r"&&[^\p{Han}]]"));
    let kimi = &format!(
        r"[\p{{Han}}]+|{LEAD}{upper}*{lower}+{CONTRACTIONS}?|{LEAD}{upper}+{lower}*{CONTRACTIONS}?|{THREE_DIGITS}|{MARKS}[\r\n]*|{SPACES}"
    );
    let new = Splitter::new;
    vec![
        new(
            "gpt-2 olmo mpt phi-2 jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert \
             jina-es jina-de jina-v2-es jina-v2-de jina-v1-en jina-v2-code roberta-bpe",
            &[GPT2],
        ),
        new("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", &[EACH_DIGIT, GPT2]),
        new("llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2", &[llama3])
            .with_whole_words()
            .with_bos(),
        new("smaug-bpe dbrx chatglm-bpe", &[llama3]),
        new("glm4 glm5", &[llama3]).with_whole_words(),
        new(
            "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2",
            &[qwen2],
        ),
        new("qwen35", &[qwen35]),
        new("tekken pixtral nemotron-3.5-embed", &[&by_case("", EACH_DIGIT)]).with_whole_words().with_bos(),
        new("tekken-num3", &[&by_case("", r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}")])
            .with_whole_words()
            .with_bos(),
        new("gpt-4o llama4 kanana2 talkie minimax-m2", &[gpt4o]),
        new("inkling2 granite-embed-multi-97m", &[gpt4o]).with_whole_words(),
        new("tiny_aya cohere2moe", &[THOUSANDS, gpt4o]),
        new("deepseek-v3 joyai-llm hunyuan-dense hy_v4", &[THREE_DIGITS, JAPANESE, deepseek3]),
        new("spark2_5", &[THREE_DIGITS, JAPANESE, spark, EACH_DIGIT]),
        new("deepseek-coder", &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", chinese_and_korean, EACH_DIGIT]),
        new(
            "deepseek-llm",
            &[
                r"[\r\n]",
                r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
                r"\s?[!-/:-\x7E！-／：-～‘-‟　-。]+",
                r"\s+$",
                chinese_and_korean,
                r"\p{N}+",
            ],
        ),
        new("falcon", &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"]),
        new("default", &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"]),
        new("bloom poro-chat gpt3-finnish", &[bloom]),
        new("viking", &[bloom, EACH_DIGIT]),
        new("minicpm5", &[THREE_DIGITS, &by_letters(r"\p{N}+")]).with_whole_words(),
        new("bailingmoe bailingmoe2 llada-moe", &[&qwen2.replace(r"\s*[\r\n]+", r"\s*[\r\n]")]),
        new("seed-coder", &[seed]),
        new("ufakzeka", &[&qwen2[CONTRACTIONS.len() + 1..]]),
        new("laguna", &[r"[^\n]+|[\n]+", qwen2]),
        new("kimi-k2", &[kimi]),
        new("k2-horizon", &[joined_letters]),
    ]
}

pub fn find(name: &str) -> Option<Splitter> {
    all().into_iter().find(|known| known.names.split(' ').any(|known| known == name))
}

pub fn named(name: &str) -> denforge_formats::Result<Splitter> {
    find(name).ok_or_else(|| {
        denforge_formats::invalid!("--splitter {name}: is not a pre-tokenizer; use one of {}", names())
    })
}

pub fn names() -> String {
    all().iter().map(Splitter::name).collect::<Vec<_>>().join(", ")
}
