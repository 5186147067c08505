//! What a `SRC` argument means: a path if there is one, else a Hugging Face id.

use std::path::{Path, PathBuf};

use denforge_formats::{Result, file};
use denforge_runtime::{Model, Progress};
use tempfile::TempDir;

use crate::hub::{Need, Repository, Snapshot};

/// A source on this disk, with the name that a file made from it records.
pub struct Located {
    pub path: PathBuf,
    /// A Hugging Face id, or the last part of a path.
    pub name: String,
    pub revision: Option<String>,
    /// Deletes `path` when dropped.
    _temporary: Option<TempDir>,
}

impl Located {
    /// Downloads the source if it is an id that the cache lacks.
    pub fn find(source: &Path, progress: &dyn Progress) -> Result<Self> {
        Self::with(source, Need::Everything, progress)
    }

    /// As [`Self::find`], for a tokenizer alone: the model may be of any kind, and its weights are not fetched.
    pub fn find_tokenizer(source: &Path, progress: &dyn Progress) -> Result<Self> {
        Self::with(source, Need::Tokenizer, progress)
    }

    /// As [`Self::find`], for planning: weights that the cache lacks read as zeros, from a folder that lasts
    /// as long as the result. PyTorch weights are downloaded whole.
    pub fn find_headers(source: &Path, progress: &dyn Progress) -> Result<Self> {
        Self::with(source, Need::Headers, progress)
    }

    fn with(source: &Path, need: Need, progress: &dyn Progress) -> Result<Self> {
        if let Some(repository) = source.to_str().filter(|_| !looks_local(source)).and_then(Repository::parse)
        {
            let Snapshot { folder, commit, temporary } = repository.fetch(need, progress)?;
            return Ok(Self {
                path: folder,
                name: repository.id,
                revision: Some(commit),
                _temporary: temporary,
            });
        }
        let absolute = std::path::absolute(source).unwrap_or_default();
        let name = absolute.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { path: source.to_owned(), name, revision: None, _temporary: None })
    }

    pub fn open(&self) -> Result<Model> {
        Model::open(&self.path)
    }
}

/// `models/typo` and `out/x.gguf` are missing files, not ids to send to the network.
fn looks_local(source: &Path) -> bool {
    let is_model_file = source.extension().is_some_and(|extension| {
        ["gguf", "den", "safetensors", "bin"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    });
    is_model_file || file::is_present(source) || source.parent().is_some_and(Path::is_dir)
}
