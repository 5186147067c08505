//! The ways in which people name a repository on the hub, or one of its files.

use super::{is_plain_name, settings};

const HOSTS: [&str; 7] = [
    "hf://models/",
    "hf://",
    "https://huggingface.co/",
    "https://www.huggingface.co/",
    "https://hf.co/",
    "huggingface.co/",
    "hf.co/",
];
const USUAL_REVISION: &str = "main";

#[derive(Clone, Debug, PartialEq)]
pub enum Choice {
    /// A type at the end of a file's name, as llama.cpp and Ollama take it.
    Tag(String),
    /// A path within the repository.
    File(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct HubName {
    pub id: String,
    pub revision: String,
    pub choice: Option<Choice>,
}

/// Safe as a path within a snapshot.
pub fn is_safe_path(path: &str) -> bool {
    path.split('/')
        .all(|part| !part.is_empty() && !part.starts_with('.') && !part.contains(['\\', ':', '\0']))
}

/// What follows the hub's address, if the text starts with one.
pub fn after_host(text: &str) -> Option<&str> {
    let own = settings::endpoint() + "/";
    HOSTS.into_iter().chain([&*own]).find_map(|host| text.strip_prefix(host))
}

fn unescaped(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn is_file_name(path: &str) -> bool {
    [".gguf", ".den", ".reference"].iter().any(|ending| path.to_lowercase().ends_with(ending))
}

impl HubName {
    /// Reads `org/repo[@revision][:TAG]`, `org/repo[@revision]/FILE`, and either after the hub's address.
    pub fn parse(text: &str) -> Option<Self> {
        let address = after_host(text);
        let (text, query) =
            address.map_or((text, ""), |rest| rest.split_once(['?', '#']).unwrap_or((rest, "")));
        let (text, tag) = text.split_once(':').map_or((text, None), |(text, tag)| (text, Some(tag)));
        let (owner, rest) = text.trim_end_matches(|last| last == '/' && address.is_some()).split_once('/')?;
        let (repository, mut path) = rest.split_once('/').unwrap_or((rest, ""));
        let (name, revision) = repository.split_once('@').unwrap_or((repository, USUAL_REVISION));
        let mut revision = unescaped(revision);
        match path.split_once('/') {
            Some(("blob" | "resolve" | "tree" | "raw", rest)) if address.is_some() => {
                let (branch, within) = rest.split_once('/').unwrap_or((rest, ""));
                revision = unescaped(branch);
                path = if is_file_name(within) { within } else { "" };
            }
            // A branch's name may have slashes.
            _ if repository.contains('@') && !path.is_empty() && !is_file_name(path) => {
                revision = format!("{revision}/{}", std::mem::take(&mut path));
            }
            _ => {}
        }
        let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
        let path = shown.unwrap_or(path);
        let path = if address.is_some() { unescaped(path) } else { path.to_owned() };
        let choice = match tag {
            None if path.is_empty() => None,
            None if is_file_name(&path) && is_safe_path(&path) => Some(Choice::File(path)),
            Some(tag) if path.is_empty() && tag.split(',').all(is_plain_name) => {
                Some(Choice::Tag(tag.to_owned()))
            }
            _ => return None,
        };
        let is_valid = [owner, name].into_iter().chain(revision.split('/')).all(is_plain_name);
        is_valid.then(|| Self { id: format!("{owner}/{name}"), revision, choice })
    }

    /// One name for each tag of a list.
    pub fn each(self) -> Vec<Self> {
        let Some(Choice::Tag(tags)) = &self.choice else { return vec![self] };
        tags.split(',')
            .map(|tag| Self { choice: Some(Choice::Tag(tag.to_owned())), ..self.clone() })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_is_read() {
        let tag = |tag: &str| Some(Choice::Tag(tag.to_owned()));
        let file = |path: &str| Some(Choice::File(path.to_owned()));
        for (text, revision, choice) in [
            ("o/r", "main", None),
            ("o/r@refs/pr/1", "refs/pr/1", None),
            ("o/r@refs/pr/1:Q4_K_M", "refs/pr/1", tag("Q4_K_M")),
            ("hf.co/o/r:q8_0", "main", tag("q8_0")),
            ("o/r/Q8/a.gguf", "main", file("Q8/a.gguf")),
            ("hf://o/r@refs%2Fpr%2F1/a.gguf", "refs/pr/1", file("a.gguf")),
            ("https://huggingface.co/o/r/", "main", None),
            ("https://huggingface.co/o/r/tree/v2/Q8", "v2", None),
            ("https://huggingface.co/o/r/resolve/v2/a%20b.gguf?download=true", "v2", file("a b.gguf")),
            ("https://huggingface.co/o/r?show_file_info=Q8%2Fa.gguf", "main", file("Q8/a.gguf")),
        ] {
            let expected = HubName { id: "o/r".to_owned(), revision: revision.to_owned(), choice };
            assert_eq!(HubName::parse(text), Some(expected), "{text}");
        }
        for text in [
            "o",
            "o/r/x",
            "o/r/../a.gguf",
            "hf://o/r/%2E%2E/a.gguf",
            "o/r:",
            "/o/r",
            "https://example.org/o/r",
        ] {
            assert_eq!(HubName::parse(text), None, "{text}");
        }
    }
}
