//! The licence, tags, languages, base models and datasets in a model card's YAML front matter. A card never stops a conversion.

use std::collections::HashMap;
use std::path::Path;

use denforge_formats::{Metadata, Value, ValueType, file};
use denforge_runtime::Progress;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::{ScanError, TScalarStyle};

use super::Located;
use crate::public;

pub const CARD_FILE: &str = "README.md";
pub const HUB: &str = "https://huggingface.co/";
/// What a file was made from, and if that was an adapter, its base.
pub const SOURCE_KEY: &str = "denforge.source";
pub const REVISION_KEY: &str = "denforge.revision";
pub const BASE_KEY: &str = "denforge.base";
/// Set where the card says that the source is itself a quantization of its base model.
pub const RELATION_KEY: &str = "denforge.base_model_relation";
/// How the keys start that an export holds for its card.
pub const CREDIT_KEYS: [&str; 6] =
    ["general.name", "general.license", "general.base_model.", SOURCE_KEY, BASE_KEY, RELATION_KEY];
/// A field of the card, and the key that llama.cpp gives it.
const TEXTS: [(&str, &str); 3] = [
    ("license", "general.license"),
    ("license_name", "general.license.name"),
    ("license_link", "general.license.link"),
];
/// The fields that make up each list.
const LISTS: [([&str; 2], &str); 2] =
    [(["tags", "pipeline_tag"], "general.tags"), (["languages", "language"], "general.languages")];
/// The same, for lists of repositories.
const SOURCES: [([&str; 2], &str); 2] =
    [(["base_model", "base_models"], "general.base_model"), (["datasets", "dataset"], "general.dataset")];

/// Each top-level field's text or list of texts; anything else leaves it empty. Reading events follows no
/// alias and never recurses, so no card can be large or deep.
fn fields(yaml: &str) -> Result<HashMap<String, Vec<String>>, ScanError> {
    let mut parser = Parser::new_from_str(yaml);
    let mut fields = HashMap::new();
    // For each open collection, whether it is a list.
    let mut open = Vec::new();
    let mut key = None;
    let mut texts = Vec::new();
    loop {
        match parser.next_token()?.0 {
            Event::StreamEnd => return Ok(fields),
            event @ (Event::SequenceStart(..) | Event::MappingStart(..)) => {
                open.push(matches!(event, Event::SequenceStart(..)));
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => drop(open.pop()),
            Event::Scalar(text, ..) if open == [false] && key.is_none() => {
                key = Some(text);
                continue;
            }
            Event::Scalar(text, style, ..) if matches!(open[..], [false] | [false, true]) => {
                let is_null = style == TScalarStyle::Plain && ["~", "null", "Null", "NULL"].contains(&&*text);
                texts.extend(Some(text).filter(|text| !is_null && !text.trim().is_empty()));
            }
            _ => {}
        }
        if open.len() == 1 {
            fields.extend(key.take().zip(Some(std::mem::take(&mut texts))));
        }
    }
}

/// An adapter takes its base's licence and languages, unless its own card has others.
pub fn record(metadata: &mut Metadata, source: &Located, progress: &dyn Progress) {
    if let Some(base) = &source.base {
        record_folder(metadata, &base.path, progress);
        SOURCES.iter().for_each(|(_, prefix)| metadata.remove_prefixed(prefix));
        metadata.remove(RELATION_KEY);
        if base.revision.is_some() {
            metadata.set("general.base_model.count", 1_u32);
            record_source(metadata, "general.base_model.0", &base.name);
        }
    }
    record_folder(metadata, &source.path, progress);
}

/// Trainers name a local base or data set by the path that was typed, and PEFT repeats it in a tag. A short
/// path looks like an id, so it is looked for wherever the trainer may have been run.
fn is_local(text: &str, folder: &Path) -> bool {
    let folder = std::path::absolute(folder).unwrap_or_default();
    let is_on_disk = || folder.ancestors().chain([Path::new("")]).any(|start| start.join(text).exists());
    text.starts_with("base_model:") || public::is_private(text) || (text.contains('/') && is_on_disk())
}

fn record_folder(metadata: &mut Metadata, folder: &Path, progress: &dyn Progress) {
    let path = folder.join(CARD_FILE);
    if !path.is_file() {
        return;
    }
    let warn = |problem: &str| progress.warn(&format!("{}: {problem}", path.display()));
    let Ok(text) = file::read_text(&path) else { return warn("is not text, so the card is left out") };
    let mut lines = text.trim_start().lines();
    if lines.next().map(str::trim_end) != Some("---") {
        return;
    }
    let yaml: Vec<&str> = lines.take_while(|line| line.trim_end() != "---").collect();
    let fields = match fields(&yaml.join("\n")) {
        Ok(fields) => fields,
        Err(error) => return warn(&format!("its YAML is broken ({error}), so the card is left out")),
    };
    let texts_of = |names: &[&str]| {
        let mut all = Vec::new();
        for (name, texts) in names.iter().filter_map(|&name| fields.get_key_value(name)) {
            if texts.is_empty() {
                warn(&format!("its `{name}` is empty, so it is left out"));
            }
            all.extend(texts.iter().map(String::as_str).filter(|text| !is_local(text, folder)));
        }
        Some(all).filter(|all| !all.is_empty())
    };
    for (field, key) in TEXTS {
        texts_of(&[field]).inspect(|texts| metadata.set(key, texts.join(", ")));
    }
    for (names, prefix) in SOURCES {
        let Some(ids) = texts_of(&names) else { continue };
        metadata.remove_prefixed(prefix);
        metadata.set(format!("{prefix}.count"), ids.len() as u32);
        for (index, id) in ids.into_iter().enumerate() {
            record_source(metadata, &format!("{prefix}.{index}"), id);
        }
    }
    if fields.get("base_model_relation").is_some_and(|relation| relation == &["quantized"]) {
        metadata.set(RELATION_KEY, "quantized");
    }
    for (names, key) in LISTS {
        texts_of(&names).inspect(|texts| metadata.set(key, Value::array(ValueType::String, texts.clone())));
    }
}

pub fn is_hub_id(text: &str) -> bool {
    text.split('/').count() == 2 && !public::is_private(text)
}

/// `id` is `org/name`, a name alone, or an address.
fn record_source(metadata: &mut Metadata, prefix: &str, id: &str) {
    let mut set = |key: &str, text: &str| metadata.set(format!("{prefix}.{key}"), text);
    let id = id.strip_prefix(HUB).filter(|id| is_hub_id(id)).unwrap_or(id);
    if id.contains("://") {
        return set("repo_url", id);
    }
    let (organization, name) = id.split_once('/').unwrap_or(("", id));
    set("name", &title(name));
    // A number among the opening words belongs to the family's name, as in Llama-3.1-8B, unless it is last.
    let is_version = |word: &&str| {
        let number = word.trim_start_matches(['v', 'V']).trim_start_matches("iter");
        number.split('.').all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
    };
    let is_in_family = |word: &&str| word.starts_with(char::is_alphabetic) || is_version(word);
    let words: Vec<&str> = name.split('-').collect();
    let family_end = match words.iter().position(|word| !is_in_family(word)) {
        Some(end) => end,
        None => words.iter().rposition(|word| !is_version(word)).map_or(0, |last| last + 1),
    };
    let versions: Vec<&str> = words[family_end..].iter().copied().filter(is_version).collect();
    if !versions.is_empty() {
        set("version", &versions.join("-"));
    }
    if !organization.is_empty() {
        set("organization", &title(organization));
        set("repo_url", &format!("{HUB}{id}"));
    }
}

/// `meta-llama` becomes `Meta Llama`. Words with a capital, numbers and versions stay as they are.
fn title(name: &str) -> String {
    let capitalise = |word: &str| -> String {
        let is_number = word.trim_start_matches('v').starts_with(|letter: char| letter.is_ascii_digit());
        if is_number || word.contains(char::is_uppercase) {
            return word.to_owned();
        }
        let before = [' '].into_iter().chain(word.chars());
        let cased = |(before, letter): (char, char)| {
            if before.is_alphabetic() { letter } else { letter.to_ascii_uppercase() }
        };
        before.zip(word.chars()).map(cased).collect()
    };
    name.split(['-', ' ']).filter(|word| !word.is_empty()).map(capitalise).collect::<Vec<_>>().join(" ")
}
