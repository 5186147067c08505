//! Where a tokenizer's files are. Those of an adapter win over its base's, a group at a time.

use std::path::{Path, PathBuf};

use denforge_formats::file;

use super::{MERGES_FILE, SETTINGS_FILE, VOCABULARY_FILES, file_names, templates};
use crate::generation::GENERATION_FILE;

#[derive(Clone)]
pub struct Folders {
    /// A GGUF or a `.den` may stand in for it.
    pub own: PathBuf,
    pub base: Option<PathBuf>,
}

impl Folders {
    pub fn one(path: &Path) -> Self {
        Self { own: path.to_owned(), base: None }
    }

    fn base_unless(&self, is_own: bool) -> &Path {
        self.base.as_deref().filter(|_| !is_own).unwrap_or(&self.own)
    }

    /// The first that has one of these files.
    pub fn with_any(&self, names: &[&str]) -> &Path {
        self.base_unless(names.iter().any(|name| file::is_present(&self.own.join(name))))
    }

    pub fn vocabulary(&self) -> &Path {
        self.with_any(&VOCABULARY_FILES)
    }

    /// Of tokenizer_config.json, and of the lists of special and added tokens.
    pub fn settings(&self) -> &Path {
        self.with_any(&[SETTINGS_FILE])
    }

    pub fn generation(&self) -> &Path {
        self.with_any(&[GENERATION_FILE])
    }

    pub fn templates(&self) -> &Path {
        self.base_unless(self.base.is_none() || templates::are_in(&self.own))
    }

    /// Each file that counts, with its path in a checkpoint.
    pub fn files(&self) -> Vec<(String, PathBuf)> {
        let locate = |name: String| {
            let folder = match name.as_str() {
                GENERATION_FILE => self.generation(),
                name if name == MERGES_FILE || VOCABULARY_FILES.contains(&name) => self.vocabulary(),
                name if name.contains("chat_template") => self.templates(),
                _ => self.settings(),
            };
            let path = folder.join(&name);
            file::is_present(&path).then_some((name, path))
        };
        file_names(self.templates()).into_iter().filter_map(locate).collect()
    }
}
