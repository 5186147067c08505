//! Seeded property tests of the two tokenizer kinds. The conformance suite checks ids against their sources.

use denforge_formats::{Metadata, Value, ValueType};
use denforge_runtime::tokenizer::keys::{self, kind};
use denforge_runtime::tokenizer::{Specials, Tokenizer};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Token 0 is the control token `<|s|>`, then come the bytes, then the words.
fn tokenizer(model: &str, bytes: Vec<String>, byte_kind: u32, words: &[&str]) -> Tokenizer {
    let words = words.iter().map(|&word| word.to_owned());
    let tokens: Vec<String> = ["<|s|>".to_owned()].into_iter().chain(bytes).chain(words).collect();
    let kinds = (0..tokens.len()).map(|id| [kind::CONTROL, byte_kind, kind::NORMAL][id.div_ceil(256)]);
    let mut metadata = Metadata::default();
    metadata.set(keys::MODEL, model);
    metadata.set(keys::SPLITTER, "gpt-2");
    metadata.set(keys::MERGES, Value::array(ValueType::String, ["a b", "Ġ ab"]));
    metadata.set(keys::TYPES, Value::array(ValueType::U32, kinds));
    metadata.set(keys::SCORES, Value::array(ValueType::F32, (0..tokens.len()).map(|id| -(id as f32))));
    metadata.set(keys::TOKENS, Value::array(ValueType::String, tokens));
    Tokenizer::new(&metadata, 512).unwrap()
}

fn byte_level() -> Tokenizer {
    let mut spare = '\u{100}'..;
    let is_printable = |byte: u8| byte.is_ascii_graphic() || (byte > 0xA0 && byte != 0xAD);
    let spell = |byte: u8| if is_printable(byte) { byte.into() } else { spare.next().unwrap() };
    let bytes = (0..=255).map(spell).map(String::from).collect();
    tokenizer(keys::BYTE_LEVEL, bytes, kind::NORMAL, &["ab", "Ġab"])
}

fn sentencepiece() -> Tokenizer {
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>")).collect();
    tokenizer(keys::SENTENCEPIECE, bytes, kind::BYTE, &["bc", "ab", "aa", "▁", "a", "b", "c"])
}

fn text_of(tokenizer: &Tokenizer, text: &str) -> String {
    let ids = tokenizer.encode(text, Specials::AsText).unwrap();
    String::from_utf8(ids.into_iter().flat_map(|id| tokenizer.bytes_of(id)).collect()).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_survives_encoding(text in r"([abc \n]|<\|s\|>|[^▁]){1,60}") {
        prop_assert_eq!(&text_of(&byte_level(), &text), &text);
        prop_assert_eq!(text_of(&sentencepiece(), &text), format!(" {text}"));
    }
}

#[test]
fn sentencepiece_merges_the_best_score_first_and_the_leftmost_on_a_tie() {
    assert_eq!(
        sentencepiece().encode("abc aaa<|s|>!", Specials::Parse).unwrap(),
        [260, 261, 257, 260, 259, 261, 0, 260, 1 + 0x21]
    );
}

#[test]
fn control_tokens_are_parsed_only_on_request() {
    assert_eq!(byte_level().encode("ab<|s|> ab", Specials::Parse).unwrap(), [257, 0, 258]);
    assert!(!byte_level().encode("<|s|>", Specials::AsText).unwrap().contains(&0));
}
