//! The licence, tags and languages in a model card's YAML front matter. A card never stops a conversion.

use std::collections::HashMap;
use std::path::Path;

use denforge_formats::{Metadata, Value, ValueType, file};
use denforge_runtime::Progress;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::{ScanError, TScalarStyle};

pub const CARD_FILE: &str = "README.md";
/// The card's field, the key that llama.cpp gives it, and whether that is a list.
const FIELDS: [(&str, &str, bool); 5] = [
    ("license", "general.license", false),
    ("license_name", "general.license.name", false),
    ("license_link", "general.license.link", false),
    ("tags", "general.tags", true),
    ("language", "general.languages", true),
];

/// Each top-level field's text or list of texts; anything else leaves it empty. Reading events follows no
/// alias and never recurses, so no card can be large or deep.
fn fields(yaml: &str) -> Result<HashMap<String, Vec<String>>, ScanError> {
    let (mut parser, mut fields) = (Parser::new_from_str(yaml), HashMap::new());
    // For each open collection, whether it is a list.
    let (mut open, mut key, mut texts) = (Vec::new(), None, Vec::new());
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

pub fn record(metadata: &mut Metadata, folder: &Path, progress: &dyn Progress) {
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
    for (field, key, is_list) in FIELDS {
        match fields.get(field) {
            None => {}
            Some(texts) if texts.is_empty() => warn(&format!("its `{field}` is empty, so it is left out")),
            Some(texts) if is_list => metadata.set(key, Value::array(ValueType::String, texts.clone())),
            Some(texts) => metadata.set(key, texts.join(", ")),
        }
    }
}
