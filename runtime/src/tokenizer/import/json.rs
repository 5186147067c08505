//! tokenizer.json: byte-level BPE, SentencePiece BPE in its clothes, or Gemma 4's BPE.

use denforge_formats::{Result, Value as Stored, ValueType, bail, ensure, invalid};
use serde_json::{Map, Value, json};

use super::Draft;
use crate::tokenizer::keys::{self, kind};
use crate::tokenizer::sentencepiece::{SPACE, fallback_byte};
use crate::tokenizer::splitters;

const UNSUPPORTED: &str = "GGUF cannot describe this tokenizer, so use a model with another";

/// Gemma 4 marks these as special, but llama.cpp must print them to parse thoughts and tool calls.
const GEMMA4_VISIBLE: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

fn replaces_spaces(step: &Value) -> bool {
    *step == json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" })
}

/// Its splitter cuts at spaces, of which its normalizer has left none.
fn is_gemma4(json: &Value) -> bool {
    let cuts_at_spaces =
        |step: &Value| step["type"] == "Split" && step["pattern"]["String"] == " " && step["invert"] != true;
    json["model"]["byte_fallback"] == true
        && json["model"]["ignore_merges"] != true
        && matches!(steps(&json["normalizer"])[..], [step] if replaces_spaces(step))
        && matches!(steps(&json["pre_tokenizer"])[..], [step] if cuts_at_spaces(step))
}

/// The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened.
fn steps(node: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "processors"].iter().find_map(|&key| node[key].as_array()) {
        Some(children) => children.iter().flat_map(steps).collect(),
        None if node.is_null() => Vec::new(),
        None => vec![node],
    }
}

pub fn read(json: &Value, draft: &mut Draft) -> Result<()> {
    let model = &json["model"];
    ensure!(
        model["type"] == "BPE" || model["type"].is_null(),
        "its model is {}, not BPE; {UNSUPPORTED}",
        model["type"]
    );
    for option in ["dropout", "continuing_subword_prefix", "end_of_word_suffix"] {
        ensure!(
            model[option].is_null() || model[option] == "" || model[option] == 0.0,
            "it sets {option}; {UNSUPPORTED}"
        );
    }
    let (Some(vocabulary), Some(merges)) = (model["vocab"].as_object(), model["merges"].as_array()) else {
        bail!("it has no model.vocab or no model.merges; download it again");
    };
    let merges = merges.iter().map(merge_pair).collect::<Result<Vec<_>>>()?;
    for (text, id) in vocabulary {
        let id = id
            .as_u64()
            .ok_or_else(|| invalid!("the token {text:?} has the id {id}; download the file again"))?;
        let taken = draft.tokens.get(id as usize).is_some_and(Option::is_some);
        ensure!(!taken, "two tokens have the id {id}; download the file again");
        draft.put(id, text, kind::NORMAL, 0.0);
    }
    if let Some((left, right)) =
        merges.iter().find(|(left, right)| !vocabulary.contains_key(&[*left, right].concat()))
    {
        bail!("it merges {left:?} and {right:?} into a token that it does not have; download it again");
    }

    if steps(&json["pre_tokenizer"]).iter().any(|step| step["type"] == "ByteLevel") {
        read_byte_level(json, &merges, draft)?;
    } else if is_gemma4(json) {
        draft.metadata.set(keys::MODEL, keys::GEMMA4);
        draft.metadata.set(keys::ADD_SPACE_PREFIX, false);
        write_merges(&merges, draft);
        mark_fallbacks(json, draft);
    } else {
        read_sentencepiece(json, vocabulary, &merges, draft)?;
    }
    for entry in json["added_tokens"].as_array().into_iter().flatten() {
        draft.put_added(
            entry["id"].as_u64().ok_or_else(|| invalid!("the added token {entry} has no id"))?,
            entry,
        )?;
    }
    read_post_processor(&json["post_processor"], draft);
    if is_gemma4(json) {
        draft.metadata.set(keys::ADD_BOS, true);
    }
    Ok(())
}

pub fn show_gemma4_marks(draft: &mut Draft) {
    if draft.metadata.value(keys::MODEL) == Some(&keys::GEMMA4.into()) {
        let visible =
            draft.tokens.iter_mut().flatten().filter(|token| GEMMA4_VISIBLE.contains(&&*token.text));
        visible.filter(|token| token.kind == kind::CONTROL).for_each(|token| token.kind = kind::USER_DEFINED);
    }
}

fn merge_pair(merge: &Value) -> Result<(&str, &str)> {
    let pair =
        merge.as_str().map_or_else(|| merge[0].as_str().zip(merge[1].as_str()), |text| text.split_once(' '));
    pair.ok_or_else(|| invalid!("the merge {merge} is not a pair; download the file again"))
}

/// The splitter that has the same expressions.
fn recognise_splitter(json: &Value) -> Result<splitters::Splitter> {
    let unknown = || {
        invalid!(
            "its pre-tokenizer is not one that llama.cpp knows: {}; if one of {} is close enough, name it with --splitter",
            json["pre_tokenizer"],
            splitters::names()
        )
    };
    let mut patterns = Vec::new();
    let mut mapped = false;
    for step in steps(&json["pre_tokenizer"]) {
        match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
            // Past ByteLevel, a step would see the bytes' stand-ins and not the text.
            _ if mapped => return Err(unknown()),
            (Some("Split"), Some(pattern)) => {
                let pattern = pattern.replace('\r', r"\r").replace('\n', r"\n");
                // Keeping only the matches is the same as isolating them, if nothing lies between them.
                let keeps_matches = step["behavior"] == "Removed" && step["invert"] == true;
                if step["behavior"] != "Isolated" && !(keeps_matches && splitters::leaves_no_gaps(&pattern)) {
                    return Err(unknown());
                }
                patterns.push(pattern);
            }
            (Some("Digits"), _) if step["individual_digits"] == true => {
                patterns.push(splitters::EACH_DIGIT.to_owned())
            }
            (Some("ByteLevel"), _) if step["add_prefix_space"] == false => {
                patterns.extend((step["use_regex"] != false).then(|| splitters::GPT2.to_owned()));
                mapped = true;
            }
            _ => return Err(unknown()),
        }
    }
    let alike = splitters::all().into_iter().filter(|known| known.patterns == patterns);
    let whole_words = json["model"]["ignore_merges"] == true;
    alike.min_by_key(|known| known.whole_words != whole_words).ok_or_else(unknown)
}

fn read_byte_level(json: &Value, merges: &[(&str, &str)], draft: &mut Draft) -> Result<()> {
    let normalizers = steps(&json["normalizer"]);
    ensure!(
        normalizers.iter().all(|step| step["type"] == "NFC"),
        "its normalizer is {}; {UNSUPPORTED}",
        json["normalizer"]
    );
    let splitter = draft.splitter.as_deref().map_or_else(|| recognise_splitter(json), splitters::named)?;
    match (json["model"]["ignore_merges"] == true, splitter.whole_words) {
        (true, false) => bail!("it sets ignore_merges, which llama.cpp does not do with this pre-tokenizer; {UNSUPPORTED}"),
        (false, true) => draft.warnings.push(format!(
            "the {} pre-tokenizer takes any word that is a token whole, while this tokenizer always merges; rare words may differ",
            splitter.name()
        )),
        _ => {}
    }

    draft.metadata.set(keys::MODEL, keys::BYTE_LEVEL);
    draft.metadata.set(keys::SPLITTER, draft.splitter.as_deref().unwrap_or(splitter.name()));
    if !normalizers.is_empty() {
        draft.metadata.set(keys::NFC, true);
    }
    write_merges(merges, draft);
    Ok(())
}

fn write_merges(merges: &[(&str, &str)], draft: &mut Draft) {
    let joined =
        merges.iter().map(|(left, right)| format!("{} {}", left.replace(' ', "Ġ"), right.replace(' ', "Ġ")));
    draft.metadata.set(keys::MERGES, Stored::array(ValueType::String, joined));
}

/// Marks the tokens that stand in for characters with none of their own.
fn mark_fallbacks(json: &Value, draft: &mut Draft) {
    for token in draft.tokens.iter_mut().flatten() {
        if json["model"]["unk_token"] == *token.text {
            token.kind = kind::UNKNOWN;
        } else if fallback_byte(&token.text).is_some() {
            token.kind = kind::BYTE;
        }
    }
}

fn read_sentencepiece(
    json: &Value,
    vocabulary: &Map<String, Value>,
    merges: &[(&str, &str)],
    draft: &mut Draft,
) -> Result<()> {
    ensure!(
        json["model"]["byte_fallback"] == true,
        "it is neither byte-level nor has byte fallback; {UNSUPPORTED}"
    );
    let prepend = &json!({ "type": "Prepend", "prepend": "▁" });
    let spans_words = || vocabulary.keys().any(|token| token.chars().skip(1).any(|letter| letter == SPACE));
    let (prefixed, scheme) =
        match (steps(&json["normalizer"]).as_slice(), steps(&json["pre_tokenizer"]).as_slice()) {
            ([first, second], []) if *first == prepend && replaces_spaces(second) => (true, None),
            ([only], []) if replaces_spaces(only) => (false, None),
            ([], [step])
                if step["type"] == "Metaspace"
                    && step["replacement"] == "▁"
                    && (step["split"] == false || !spans_words()) =>
            {
                let scheme = step["prepend_scheme"].as_str().unwrap_or("always");
                (scheme != "never" && step["add_prefix_space"] != false, Some(scheme))
            }
            _ => bail!(
                "its normalizer is {} and its pre-tokenizer {}; {UNSUPPORTED}",
                json["normalizer"],
                json["pre_tokenizer"]
            ),
        };
    draft.metadata.set(keys::MODEL, keys::SENTENCEPIECE);
    draft.metadata.set(keys::SPLITTER, "default");
    draft.metadata.set(keys::ADD_SPACE_PREFIX, prefixed);
    if let Some(scheme) = scheme.filter(|_| prefixed) {
        draft.metadata.set(keys::PREPEND_SCHEME, scheme);
    }

    mark_fallbacks(json, draft);
    draft.tokens.iter_mut().flatten().for_each(|token| token.score = -(merges.len() as f32));
    // A token scores by the first merge that makes it, so that scores order tokens as the merges do.
    for (rank, (left, right)) in merges.iter().enumerate().rev() {
        let id = vocabulary[&[*left, right].concat()].as_u64().unwrap_or(u64::MAX);
        if let Some(Some(token)) = draft.tokens.get_mut(id as usize) {
            token.score = -(rank as f32);
        }
    }
    Ok(())
}

/// Only the post-processor adds tokens when tokenizer.json is run, so it decides the two flags.
fn read_post_processor(processor: &Value, draft: &mut Draft) {
    let steps = steps(processor);
    let template = steps.iter().find_map(|step| step["single"].as_array()).map_or(&[][..], Vec::as_slice);
    for (piece, flag, key) in
        [(template.first(), keys::ADD_BOS, keys::BOS), (template.last(), keys::ADD_EOS, keys::EOS)]
    {
        let id = piece.and_then(|piece| draft.id_of(piece["SpecialToken"]["id"].as_str()?));
        if !steps.is_empty() {
            draft.metadata.set(flag, id.is_some());
        }
        if let Some(id) = id {
            draft.metadata.set(key, id);
        }
    }
}
