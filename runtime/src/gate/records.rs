//! Texts in JSON or JSON Lines: documents and conversations, as data sets hold them.

use std::path::Path;

use denforge_formats::{Context, Result, ensure, invalid};
use minijinja::value::ValueKind;

use crate::tokenizer::{Chat, Json, Message};

const SHAPES: &str =
    "give each record a `text` or a list of `messages`, or end the name in .txt to use it as it is";

pub enum TextEntry {
    Document(String),
    Chat(Chat),
}

impl TextEntry {
    /// With no template.
    pub fn plain(&self) -> String {
        match self {
            Self::Document(text) => text.clone(),
            Self::Chat(chat) => {
                let lines =
                    chat.messages.iter().map(|Message { role, content, .. }| format!("{role}: {content}"));
                lines.collect::<Vec<_>>().join("\n")
            }
        }
    }
}

pub fn field(json: &Json, names: &[&str]) -> Option<Json> {
    let is_there = |value: &Json| !value.is_none() && !value.is_undefined();
    names.iter().find_map(|name| json.get_attr(name).ok().filter(is_there))
}

pub fn text_field(json: &Json, names: &[&str]) -> Option<String> {
    field(json, names)?.as_str().map(str::to_owned)
}

fn items(json: &Json) -> Option<Vec<Json>> {
    json.try_iter().ok().filter(|_| json.kind() == ValueKind::Seq).map(Iterator::collect)
}

/// Many data sets hold tools and arguments as JSON within a string.
fn unquoted(json: Json) -> Json {
    json.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(json)
}

/// In the form that transformers gives to templates.
fn function_of(json: &Json) -> Json {
    field(json, &["function"]).unwrap_or_else(|| json.clone())
}

fn tool_call(json: Json) -> Json {
    let function = function_of(&json);
    let name = field(&function, &["name"]);
    let arguments = field(&function, &["arguments"]).map(unquoted).unwrap_or_else(|| minijinja::context! {});
    let id = text_field(&json, &["id"]).unwrap_or_else(|| "call00000".to_owned());
    minijinja::context! { id, type => "function", function => minijinja::context! { name, arguments } }
}

fn message(json: &Json) -> Option<Message> {
    let role = text_field(json, &["role", "from"])?;
    let role = match role.as_str() {
        "human" => "user",
        "gpt" => "assistant",
        role => role,
    };
    let content = match field(json, &["content", "value"]) {
        // A turn that only calls a tool.
        None => String::new(),
        Some(content) => match items(&content) {
            Some(parts) => parts.iter().filter_map(|part| text_field(part, &["text"])).collect(),
            None => content.as_str()?.to_owned(),
        },
    };
    let mut message = Message::new(role, &content);
    for name in ["name", "tool_call_id", "reasoning_content", "thinking"] {
        message.more.extend(field(json, &[name]).map(|value| (name.to_owned(), value)));
    }
    let calls = field(json, &["tool_calls"]).and_then(|calls| items(&unquoted(calls)));
    if let Some(calls) = calls.filter(|calls| !calls.is_empty()) {
        message.more.insert("tool_calls".to_owned(), calls.into_iter().map(tool_call).collect());
    }
    Some(message)
}

fn messages(json: &Json) -> Option<Vec<Message>> {
    items(json).filter(|messages| !messages.is_empty())?.iter().map(message).collect()
}

pub fn tools(json: &Json) -> Vec<Json> {
    let listed = field(json, &["tools"]).and_then(|tools| items(&unquoted(tools))).unwrap_or_default();
    let tool = |tool: &Json| minijinja::context! { type => "function", function => function_of(tool) };
    listed.iter().map(tool).collect()
}

pub fn record(json: &Json) -> Option<TextEntry> {
    let chat = |messages| TextEntry::Chat(Chat { messages, tools: tools(json) });
    if let Some(listed) = field(json, &["messages", "conversations", "conversation"]) {
        return messages(&listed).map(chat);
    }
    let text = |names: &[&str]| text_field(json, names);
    let null = json.get_attr("text").ok().filter(Json::is_none).map(|_| String::new());
    if let Some(text) = json.as_str().map(str::to_owned).or(text(&["text", "content"])).or(null) {
        return Some(TextEntry::Document(text));
    }
    let exchange = || {
        let answer = text(&["completion", "response", "output", "answer"])?;
        Some(vec![question(json)?, Message::new("assistant", &answer)])
    };
    messages(json).or_else(exchange).map(chat)
}

pub fn question(json: &Json) -> Option<Message> {
    let instruction = text_field(json, &["prompt", "instruction", "question"])?;
    let input = text_field(json, &["input"]).unwrap_or_default();
    Some(Message::new("user", format!("{instruction}\n{input}").trim_end()))
}

/// One JSON document, or several in a row.
pub fn values(content: &str) -> Result<Vec<Json>> {
    let values = serde_json::Deserializer::from_str(content).into_iter().collect::<Result<Vec<Json>, _>>();
    let mut values = values.map_err(|error| invalid!("is not valid JSON ({error})"))?;
    if let [only] = &values[..] {
        values = items(only).unwrap_or(values);
    }
    ensure!(!values.is_empty(), "has no records");
    // Messages alone are one conversation.
    let is_one_chat = values.iter().all(|value| message(value).is_some());
    Ok(if is_one_chat { vec![Json::from(values)] } else { values })
}

fn parse(content: &str) -> Result<Vec<TextEntry>> {
    let read = |(json, number)| record(json).ok_or_else(|| invalid!("record {number} holds no text"));
    values(content)?.iter().zip(1_usize..).map(read).collect()
}

/// The extension decides; with an unknown one, or none, the content does.
pub fn is_json(path: &Path, content: &str) -> bool {
    match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
        "json" | "jsonl" | "ndjson" => true,
        "txt" => false,
        _ => content.trim_start().starts_with(['{', '[']) && parse(content).is_ok(),
    }
}

/// `None` for plain text.
pub fn read(path: &Path, content: &str) -> Result<Option<Vec<TextEntry>>> {
    is_json(path, content).then(|| parse(content).within(path.display()).remedy(SHAPES)).transpose()
}
