//! Texts in JSON or JSON Lines: documents and conversations, as data sets hold them.

use std::path::Path;

use denforge_formats::{Context, Result, ensure, invalid};
use serde_json::Value;

use crate::tokenizer::Message;

const SHAPES: &str =
    "give each record a `text` or a list of `messages`, or end the name in .txt to use it as it is";

pub enum TextEntry {
    Document(String),
    Chat(Vec<Message>),
}

impl TextEntry {
    /// With no template.
    pub fn plain(&self) -> String {
        match self {
            Self::Document(text) => text.clone(),
            Self::Chat(messages) => {
                let lines = messages.iter().map(|Message { role, content }| format!("{role}: {content}"));
                lines.collect::<Vec<_>>().join("\n")
            }
        }
    }
}

fn field<'a>(json: &'a Value, names: &[&str]) -> Option<&'a Value> {
    names.iter().find_map(|name| json.get(name).filter(|value| !value.is_null()))
}

fn message(json: &Value) -> Option<Message> {
    let role = match field(json, &["role", "from"])?.as_str()? {
        "human" => "user",
        "gpt" => "assistant",
        role => role,
    };
    let content = match field(json, &["content", "value"]) {
        Some(Value::Array(parts)) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        // A turn that only calls a tool.
        None => String::new(),
        Some(text) => text.as_str()?.to_owned(),
    };
    Some(Message::new(role, &content))
}

fn chat(json: &Value) -> Option<TextEntry> {
    let messages = json.as_array().filter(|messages| !messages.is_empty())?;
    messages.iter().map(message).collect::<Option<_>>().map(TextEntry::Chat)
}

fn record(json: &Value) -> Option<TextEntry> {
    if let Some(messages) = field(json, &["messages", "conversations", "conversation"]) {
        return chat(messages);
    }
    let text = |names: &[&str]| field(json, names)?.as_str();
    let null = json.get("text").filter(|text| text.is_null()).map(|_| "");
    if let Some(text) = json.as_str().or(text(&["text", "content"])).or(null) {
        return Some(TextEntry::Document(text.to_owned()));
    }
    let exchange = || {
        let question = [text(&["prompt", "instruction", "question"])?, text(&["input"]).unwrap_or_default()];
        let answer = text(&["completion", "response", "output", "answer"])?;
        Some(vec![Message::new("user", question.join("\n").trim_end()), Message::new("assistant", answer)])
    };
    chat(json).or_else(|| exchange().map(TextEntry::Chat))
}

/// One JSON document, or several in a row.
fn parse(content: &str) -> Result<Vec<TextEntry>> {
    let values =
        serde_json::Deserializer::from_str(content).into_iter::<Value>().collect::<Result<Vec<_>, _>>();
    let values = match values.map_err(|error| invalid!("is not valid JSON ({error})"))? {
        values if values.len() == 1 && values[0].is_array() => {
            values[0].as_array().cloned().unwrap_or_default()
        }
        values => values,
    };
    ensure!(!values.is_empty(), "has no records");
    if let Some(messages) = values.iter().map(message).collect() {
        return Ok(vec![TextEntry::Chat(messages)]);
    }
    let read = |(json, number)| record(json).ok_or_else(|| invalid!("record {number} holds no text"));
    values.iter().zip(1_usize..).map(read).collect()
}

/// `None` for plain text. The extension decides; with an unknown one, or none, the content does.
pub fn read(path: &Path, content: &str) -> Result<Option<Vec<TextEntry>>> {
    match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
        "json" | "jsonl" | "ndjson" => parse(content).within(path.display()).remedy(SHAPES).map(Some),
        "txt" => Ok(None),
        _ if content.trim_start().starts_with(['{', '[']) => Ok(parse(content).ok()),
        _ => Ok(None),
    }
}
