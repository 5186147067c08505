//! The prompts that a model is judged on: the built-in ones, or the user's.

use std::path::Path;

use denforge_formats::{Context, Result, ensure, file, invalid};
use serde::{Deserialize, Serialize};

use crate::gate::logbook::Logbook;
use crate::gate::records::{self, TextEntry};
use crate::tokenizer::{Chat, Json, Message, Tokenizer};

const SHAPES: &str =
    "give each record a `prompt` or a list of `messages`, or write one prompt on each line of a .txt";
/// The bytes of each long document.
const DOCUMENTS: [usize; 6] = [2500, 3000, 3500, 4500, 6000, 9000];

#[derive(Clone, Serialize, Deserialize)]
pub struct Prompt {
    pub kind: String,
    /// It ends before an answer.
    pub chat: Chat,
}

impl Prompt {
    fn asking(kind: &str, question: &str) -> Self {
        Self { kind: kind.to_owned(), chat: Chat::of(vec![Message::new("user", question)]) }
    }

    fn of_record(json: &Json) -> Option<Self> {
        let asking = |message| Chat { messages: vec![message], tools: records::tools(json) };
        let mut chat = match records::record(json) {
            Some(TextEntry::Chat(chat)) => chat,
            Some(TextEntry::Document(text)) => asking(Message::new("user", &text)),
            None => asking(records::question(json)?),
        };
        let last_question = chat.messages.iter().rposition(|message| message.role != "assistant")?;
        chat.messages.truncate(last_question + 1);
        let usual = if chat.tools.is_empty() { "prompts" } else { "tool calls" };
        let kind = records::text_field(json, &["kind"]).unwrap_or_else(|| usual.to_owned());
        chat.messages.iter().any(|message| !message.content.trim().is_empty()).then_some(Self { kind, chat })
    }

    /// Where the template has no place for tools, the first message describes them, as in Hermes' format.
    pub(super) fn fitted_to(mut self, tokenizer: &Tokenizer) -> Result<Self> {
        if self.chat.tools.is_empty() || tokenizer.shows_tools(&self.chat) {
            return Ok(self);
        }
        let tools = self.chat.tools.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>();
        let tools = tools.map_err(|error| invalid!("its tools are not JSON ({error})"))?.join("\n");
        let first = &mut self.chat.messages[0].content;
        *first = format!(
            "You can call these tools:\n{tools}\nTo call one, answer with <tool_call>{{\"name\": ..., \"arguments\": \
             {{...}}}}</tool_call> and nothing else.\n\n{first}"
        );
        Ok(self)
    }
}

fn parse(content: &str) -> Result<Vec<Prompt>> {
    let read =
        |(json, number)| Prompt::of_record(json).ok_or_else(|| invalid!("record {number} holds no prompt"));
    records::values(content)?.iter().zip(1_usize..).map(read).collect()
}

/// A question on a logbook, whose answer lies near its start.
fn on_document(seed: usize, bytes: usize) -> Prompt {
    let mut logbook = Logbook::new(seed as u64);
    let text = logbook.entries(bytes);
    let lot = &logbook.deliveries[logbook.deliveries.len() * (1 + seed % 3) / 8];
    let question = match seed % 3 {
        0 => format!("What is in lot {}, where did it come from, and where is it kept?", lot.number),
        1 => format!("Which lots hold {}? Give the amount and the shelf of each.", lot.goods),
        _ => format!("Write a short letter to a buyer who asks what the logbook says of lot {}.", lot.number),
    };
    Prompt::asking("long documents", &format!("Here is the logbook of a depot.\n\n{text}\n{question}"))
}

pub fn built_in() -> Result<Vec<Prompt>> {
    let mut prompts = parse(include_str!("../../../texts/prompts.jsonl"))?;
    prompts.extend(DOCUMENTS.into_iter().enumerate().map(|(seed, bytes)| on_document(seed, bytes)));
    Ok(prompts)
}

pub fn read(path: &Path) -> Result<Vec<Prompt>> {
    let content = file::read_text(path)?;
    if records::is_json(path, &content) {
        return parse(&content).within(path.display()).remedy(SHAPES);
    }
    let lines = content.lines().map(str::trim).filter(|line| !line.is_empty());
    let prompts: Vec<Prompt> = lines.map(|line| Prompt::asking("prompts", line)).collect();
    ensure!(!prompts.is_empty(), "{}: has no prompts; write one on each line", path.display());
    Ok(prompts)
}
