//! A command's result, for people and for programs.

use serde_json::{Value, json};

use crate::library::Outcome;

pub struct Report {
    pub passed: bool,
    pub text: String,
    pub json: Value,
}

impl Report {
    pub fn passing(text: String, json: Value) -> Self {
        Self { passed: true, text, json }
    }

    pub fn of(outcome: &Outcome) -> Self {
        Self { passed: outcome.passed(), text: outcome.to_string(), json: json!(outcome) }
    }
}
