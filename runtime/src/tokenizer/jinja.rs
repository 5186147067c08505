//! Runs a chat template with the settings and functions that transformers gives it.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use minijinja::{Environment, Error, ErrorKind, context};
use serde::{Deserialize, Serialize};

/// Instructions that a template may run; real ones need a few thousand.
const FUEL: u64 = 2_000_000;
/// What a template may add to the messages.
const MAX_ADDED_BYTES: usize = 1 << 20;
const FIXED_TIME: Timestamp = Timestamp::constant(1_750_000_000, 0);

/// JSON whose keys keep their order, as they do in Python.
pub type Json = minijinja::Value;

#[derive(Clone, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Such as `tool_calls` and `reasoning_content`.
    #[serde(flatten)]
    pub more: BTreeMap<String, Json>,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.to_owned(), content: content.to_owned(), more: BTreeMap::new() }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Json>,
}

impl Chat {
    pub fn of(messages: Vec<Message>) -> Self {
        Self { messages, tools: Vec::new() }
    }

    /// With only its first messages.
    pub fn first(&self, count: usize) -> Self {
        Self { messages: self.messages[..count].to_vec(), tools: self.tools.clone() }
    }

    /// The places of the assistant's messages, apart from a greeting that answers nothing.
    pub fn answers(&self) -> impl Iterator<Item = usize> {
        (1..self.messages.len()).filter(|&index| self.messages[index].role == "assistant")
    }
}

/// A template, and its variables under transformers' names.
#[derive(Default, Serialize, Deserialize)]
pub struct Request {
    pub template: String,
    pub chat: Chat,
    pub bos_token: String,
    pub eos_token: String,
    pub add_generation_prompt: bool,
    /// Whether the template is told one fixed date, so that its text is the same on any day.
    pub is_timeless: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
    pub is_syntax: bool,
}

impl Failure {
    pub fn new(cause: String) -> Self {
        Self { cause, is_syntax: false }
    }
}

impl Request {
    pub fn render(&self) -> Result<String, Failure> {
        let text = self.run().map_err(|error| Failure {
            cause: error.to_string().chars().take(400).collect(),
            is_syntax: error.kind() == ErrorKind::SyntaxError,
        })?;
        let limit = MAX_ADDED_BYTES + 4 * serde_json::to_vec(&self.chat).map_or(0, |json| json.len());
        if text.len() > limit {
            return Err(Failure::new(format!("it writes over the limit of {limit} bytes")));
        }
        Ok(text)
    }

    fn run(&self) -> Result<String, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", super::tojson::filter);
        environment.add_function("raise_exception", |message: String| -> Result<String, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        let now = if self.is_timeless { FIXED_TIME.to_zoned(TimeZone::UTC) } else { Zoned::now() };
        environment.add_function("strftime_now", move |format: String| -> Result<String, Error> {
            jiff::fmt::strtime::format(&format, &now)
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        // These tags only mark text for training.
        let mut template = self.template.clone();
        for (tag, neutral) in [(" generation ", " if true "), (" endgeneration ", " endif ")] {
            for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
                template =
                    template.replace(&format!("{open}{tag}{close}"), &format!("{open}{neutral}{close}"));
            }
        }
        let Self { chat: Chat { messages, tools }, bos_token, eos_token, add_generation_prompt, .. } = self;
        let variables = context! { messages, bos_token, eos_token, add_generation_prompt };
        let variables = if tools.is_empty() {
            variables
        } else {
            context! { tools, ..variables }
        };
        environment.render_str(&template, variables)
    }
}
