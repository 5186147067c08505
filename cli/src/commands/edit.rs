//! `edit`.

use denforge_convert::Edited;
use denforge_formats::Result;
use serde_json::json;

use super::Report;
use crate::arguments::Edit;
use crate::terminal::Terminal;
use crate::text::{line, one_line};

pub fn edit(options: &Edit, terminal: &Terminal) -> Result<Report> {
    let edit = denforge_convert::Edit {
        file: options.file.clone(),
        output: options.output.clone(),
        chat_template: options.chat_template.clone(),
        stop_tokens: options.stop_token.clone(),
        set: options.set.clone(),
        remove: options.remove.clone(),
        force: options.force,
    };
    let Edited { path, changed_keys: changed } = edit.run(terminal)?;
    let file = path.to_string_lossy();
    let mut text = format!("{}: {} key(s) changed\n", one_line(&file), changed.len());
    text.extend(changed.iter().map(|key| line("changed", key)));
    Ok(Report::passing(text, json!({ "passed": true, "file": file, "changed": changed })))
}
