//! The keys that llama.cpp reads and an architecture's own code does not look at.
//!
//! `tests/conformance/test_read_keys.py` takes the keys from llama.cpp's source, and finds any that is missing.

use denforge_formats::{Metadata, Value};

use super::{FEED_FORWARD, Keys};

/// The value with which a key changes nothing.
enum Neutral {
    Number(f64),
    /// Zero, or one.
    AtMostOne,
    OneOf(&'static [&'static str]),
    /// Whatever this other key has.
    Like(&'static str),
    /// There is none.
    Absent,
}

struct Unread {
    key: &'static str,
    neutral: Neutral,
    /// Those for which llama.cpp reads it. If none is named, it does for all.
    architectures: &'static [&'static str],
}

const fn for_all(key: &'static str, neutral: Neutral) -> Unread {
    Unread { key, neutral, architectures: &[] }
}

const fn for_some(architectures: &'static [&'static str], key: &'static str, neutral: Neutral) -> Unread {
    Unread { key, neutral, architectures }
}

const UNREAD: &[Unread] = &[
    for_all("attention.causal", Neutral::Number(1.0)),
    for_all("pooling_type", Neutral::Number(0.0)),
    for_all("classifier_free_guidance", Neutral::Number(0.0)),
    for_all("classifier.pooling_type", Neutral::Absent),
    for_all("classifier.activation", Neutral::Absent),
    for_all("classifier.output_labels", Neutral::Absent),
    for_all("decision.labels", Neutral::Absent),
    for_all("embedding_length_out", Neutral::Like("embedding_length")),
    for_all("nextn_predict_layers", Neutral::Number(0.0)),
    for_all("expert_count", Neutral::Number(0.0)),
    for_all("expert_used_count", Neutral::Number(0.0)),
    for_all("expert_group_count", Neutral::AtMostOne),
    for_all("attention.value_length", Neutral::Like("attention.key_length")),
    for_all("attention.key_length_swa", Neutral::Like("attention.key_length")),
    for_all("attention.value_length_swa", Neutral::Like("attention.key_length")),
    for_all("rope.dimension_count_swa", Neutral::Like("rope.dimension_count")),
    for_all("rope.section_order", Neutral::OneOf(&["tyxz"])),
    for_all("rope.scaling.type", Neutral::OneOf(&["none", "linear", "yarn", "longrope"])),
    for_all("rope.scale_linear", Neutral::AtMostOne),
    for_all("rope.scaling.factor", Neutral::AtMostOne),
    for_all("rope.scaling.attn_factor", Neutral::Number(1.0)),
    for_some(
        &["cohere2moe", "gpt-oss", "muse-glimmer"],
        "rope.freq_base_swa",
        Neutral::Like("rope.freq_base"),
    ),
    for_some(&["deepseek32", "glm-dsa", "glm4moe"], "rope.dimension_sections", Neutral::Number(0.0)),
    for_some(&["mistral3"], "realtime_delay_tokens", Neutral::Number(0.0)),
    for_some(&["granite"], "deepstack_mapping", Neutral::Number(-1.0)),
    for_some(&["deepseek2"], "attention.temperature_scale", Neutral::Number(0.0)),
];

/// llama.cpp rotates the inputs of the matrices that these keys name.
const HADAMARD_PREFIX: &str = "prism.hadamard.";

/// With any tokenizer but SentencePiece, llama.cpp then puts a space before a text.
const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
const TOKENIZER: &str = "tokenizer.ggml.model";

/// A list counts as its items.
fn numbers(value: &Value) -> Vec<f64> {
    match value {
        Value::Integer(_, number) => vec![*number as f64],
        Value::F32(number) => vec![f64::from(*number)],
        Value::F64(number) => vec![*number],
        Value::Bool(flag) => vec![f64::from(u8::from(*flag))],
        Value::String(_) => vec![f64::NAN],
        Value::Array(_, items) => items.iter().flat_map(numbers).collect(),
    }
}

/// One number equals a list that repeats it for each layer.
fn is_same(found: &Value, expected: &Value) -> bool {
    let pairs = || numbers(found).into_iter().zip(numbers(expected).into_iter().cycle());
    found == expected || pairs().all(|(found, expected)| found == expected)
}

/// `implemented` has the keys that say what denforge computes from this file.
pub fn changing_llama_cpp(keys: Keys, implemented: &Metadata) -> Metadata {
    let is_neutral = |value: &Value, neutral: &Neutral| match *neutral {
        Neutral::Number(expected) => is_same(value, &Value::F64(expected)),
        Neutral::AtMostOne => numbers(value).iter().all(|number| [0.0, 1.0].contains(number)),
        Neutral::OneOf(texts) => texts.iter().any(|&text| *value == Value::from(text)),
        Neutral::Like(other) => {
            implemented.value(&keys.full(other)).is_none_or(|other| is_same(value, other))
        }
        Neutral::Absent => false,
    };
    let changes = |key: &str, value: &Value| {
        if key == PREPEND_SCHEME {
            return *value != Value::from("never")
                && keys.metadata.value(TOKENIZER) != Some(&Value::from("llama"));
        }
        let Some(own) = key.strip_prefix(&keys.full("")) else { return key.starts_with(HADAMARD_PREFIX) };
        // A model that does not ask for a dense layer's width has no such layer.
        if keys.asked.borrow().contains(own) || own == FEED_FORWARD.key {
            return false;
        }
        if let Some(expected) = implemented.value(key) {
            return !is_same(value, expected);
        }
        let applies = |unread: &&Unread| {
            unread.key == own
                && (unread.architectures.is_empty() || unread.architectures.contains(&keys.architecture))
        };
        UNREAD.iter().find(applies).is_some_and(|unread| !is_neutral(value, &unread.neutral))
    };
    let mut found = Metadata::default();
    for (key, value) in keys.metadata.iter().filter(|(key, value)| changes(key, value)) {
        found.set(key, value.clone());
    }
    found
}
