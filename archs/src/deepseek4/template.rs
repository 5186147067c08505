//! The releases have a Python encoder in place of a chat template, and it exists in two versions.

use std::path::{Path, absolute};

use denforge_formats::file;

pub const ENCODER_FILE: &str = "encoding/encoding_dsv4.py";

const PREVIEW: &str = concat!(include_str!("chat_start.jinja"), include_str!("chat_turns.jinja"));
/// V4-Flash-0731 has a further level of reasoning effort.
const LATER: &str = concat!(
    include_str!("chat_start.jinja"),
    include_str!("chat_efforts.jinja"),
    include_str!("chat_turns.jinja")
);

/// The configs do not differ, so the encoder decides, or else the name, as in llama.cpp's converter.
pub fn for_release(folder: &Path) -> &'static str {
    let is_later = match file::read_text(&folder.join(ENCODER_FILE)) {
        Ok(encoder) => encoder.contains("Beyond maximum"),
        Err(_) => release_name(folder).is_some_and(|name| name.contains("0731")),
    };
    if is_later { LATER } else { PREVIEW }
}

/// In Hugging Face's cache, a release lies in `NAME/snapshots/COMMIT`.
fn release_name(folder: &Path) -> Option<String> {
    let folder = absolute(folder).ok()?;
    let snapshots = folder.parent().filter(|parent| parent.ends_with("snapshots"));
    let named = snapshots.and_then(Path::parent).unwrap_or(&folder);
    Some(named.file_name()?.to_string_lossy().into_owned())
}
