//! The command: parses, runs, prints and exits.

use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use denforge_formats::ErrorKind;
use serde_json::json;

use crate::arguments::Arguments;
use crate::terminal::{self, Terminal};
use crate::text::{json_line, one_line};
use crate::{commands, exit};

/// The whole program. Public only so that the end-to-end tests can build a binary of their own.
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    exit::handle_signals(arguments.json);
    let terminal = Arc::new(Terminal::default());
    let outcome = commands::dispatch(&arguments, &terminal);
    terminal.finish();
    let print_json = |mut json: serde_json::Value| {
        if json.is_object() {
            json["warnings"] = json!(terminal.warnings());
        }
        terminal::print(&json_line(&json))
    };
    let outcome = outcome.and_then(|report| {
        if arguments.json { print_json(report.json) } else { terminal::print(&report.text) }?;
        Ok(report.passed)
    });
    ExitCode::from(match outcome {
        Ok(true) => 0,
        Ok(false) => exit::CHECK_FAILED,
        Err(error) => {
            terminal.note(&format!("error: {}", one_line(&error.to_string())));
            if arguments.json {
                let _ = print_json(json!({ "passed": false, "error": error.to_string() }));
            }
            if error.kind == ErrorKind::Input { exit::BAD_INPUT } else { exit::ENVIRONMENT }
        }
    })
}
