//! Local paths, of any system, and what may be shown of them.

use std::path::{Component, Path};
use std::sync::LazyLock;

use regex::Regex;

const SEPARATORS: [char; 2] = ['/', '\\'];
const ROOT: &str = r"(?:file:/*|~[A-Za-z0-9_-]*|\.\.?|[A-Za-z]:|\\)?[/\\]";
/// A folder's or a file's name, as far as it can be told from the words around it.
const NAME: &str = r#"[^\s/\\:"'`<>|()]+"#;
const FILE_ENDINGS: &str =
    "jsonl?|txt|raw|csv|tsv|parquet|arrow|dat|imatrix|bin|pt|pth|safetensors|gguf|den|ya?ml";
const LONGEST_PATH: usize = 4096;

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("it is valid")
}

/// Whether all of a value is a path. One slash alone makes an id on the hub.
pub fn is_path(text: &str) -> bool {
    static WHOLE: LazyLock<Regex> = LazyLock::new(|| {
        let nested = format!("{NAME}/{NAME}/[^:]*");
        let on_windows = format!(r"{NAME}\\[^:]*");
        let file = format!(r"[^:/]+/[^:]*\.(?:{FILE_ENDINGS})");
        compile(&format!("^(?:{ROOT}.*|{nested}|{on_windows}|{file})$"))
    });
    WHOLE.is_match(text)
}

pub fn is_home(path: &Path) -> bool {
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    home.is_some() && path.canonicalize().ok() == home
}

/// The last part of a path. That of a home folder would be a user's name.
pub fn name_of(path: &str) -> String {
    let mut names = path.rsplit(SEPARATORS).filter(|name| !name.is_empty());
    let name = names.next().unwrap_or(path);
    let is_own_home = std::env::home_dir().is_some_and(|home| home == Path::new(path));
    if is_own_home || matches!(names.next(), Some("home" | "Users")) { "~" } else { name }.to_owned()
}

/// Whether it starts at a root, or in a folder that exists.
pub fn starts_on_disk(path: &Path) -> bool {
    let mut components = path.components();
    match components.next() {
        Some(Component::Normal(first)) => components.next().is_some() && Path::new(first).is_dir(),
        first => first.is_some(),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Search {
    /// Finds paths that start at a root and have no spaces.
    ByShape,
    /// Also finds any that leads through this machine's folders.
    AlsoOnDisk,
}

/// The length of the folders at the start of `text` that exist, with their last separator.
fn folders_on_disk(text: &str) -> usize {
    // To look at such a path, Windows would contact the host that it names.
    if text.chars().take(2).all(|letter| SEPARATORS.contains(&letter)) {
        return 0;
    }
    let near = text.char_indices().take(LONGEST_PATH).skip(1);
    let ends = near.filter(|(_, letter)| SEPARATORS.contains(letter)).map(|(at, _)| at + 1);
    ends.take_while(|&end| Path::new(&text[..end]).is_dir()).last().unwrap_or(0)
}

/// The length of the path at the start of `text`, if there is one.
fn path_length(text: &str, search: Search) -> Option<usize> {
    static ROOTED: LazyLock<Regex> = LazyLock::new(|| compile(&format!(r"^{ROOT}(?:{NAME}[/\\]+)+")));
    static REST: LazyLock<Regex> = LazyLock::new(|| compile(&format!(r"^(?:{NAME}|[/\\])*")));
    let by_shape = ROOTED.find(text).map_or(0, |found| found.end());
    let folders = if search == Search::AlsoOnDisk { by_shape.max(folders_on_disk(text)) } else { by_shape };
    (folders > 0).then(|| folders + REST.find(&text[folders..]).map_or(0, |found| found.end()))
}

/// Whether it has a root and then a folder.
pub fn starts_at_root(text: &str) -> bool {
    path_length(text, Search::ByShape).is_some()
}

/// Cuts each path within a text to its name.
pub fn shorten_in(text: &str, search: Search) -> String {
    let ends_word = |letter: char| letter.is_whitespace() || "\"'`([=,…".contains(letter);
    let mut shown = String::new();
    let mut rest = text;
    while let Some(word) = rest.split_inclusive(ends_word).next() {
        let path = path_length(rest, search).map(|length| &rest[..length]);
        shown += &path.map_or_else(|| word.to_owned(), name_of);
        rest = &rest[path.unwrap_or(word).len()..];
    }
    shown
}
