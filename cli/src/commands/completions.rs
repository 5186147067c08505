//! `completions`.

use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use super::Report;
use crate::arguments::Arguments;

pub fn completions(shell: Shell) -> Report {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "denforge", &mut script);
    let script = String::from_utf8_lossy(&script);
    Report::passing(script.to_string(), json!({ "script": script }))
}
