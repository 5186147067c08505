//! Downloads checkpoints into the cache that Hugging Face's own clients use, under their settings.

mod client;
mod remote;
mod settings;

use std::fs;
use std::path::{Path, PathBuf};

use denforge_formats::safetensors::WeightFiles;
use denforge_formats::{Context, Error, Result};
use denforge_runtime::Progress;
use denforge_runtime::tokenizer::VOCABULARY_FILES;
use tempfile::TempDir;

use remote::Remote;
pub use remote::TOKENIZER_SETTINGS;

/// The part of a repository that a command needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Everything,
    Tokenizer,
    /// Everything but the values of the weights.
    Headers,
}

impl Need {
    fn is_met_by(self, folder: &Path) -> bool {
        let has = |name: &str| folder.join(name).exists();
        if self == Self::Tokenizer {
            return VOCABULARY_FILES.into_iter().any(has);
        }
        WeightFiles::among(has).is_some_and(|weights| has_every_shard(folder, weights))
    }
}

fn has_every_shard(folder: &Path, weights: WeightFiles) -> bool {
    weights.shards(folder).is_ok_and(|shards| shards.iter().all(|name| folder.join(name).exists()))
}

/// One commit's files on this disk.
pub struct Snapshot {
    pub folder: PathBuf,
    pub commit: String,
    /// Owns `folder` where it holds headers without their weights, which must never enter the cache.
    pub temporary: Option<TempDir>,
}

pub struct Repository {
    pub id: String,
    revision: String,
}

/// Safe as one part of a URL and of a path.
fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Repository {
    /// Reads `org/name` or `org/name@revision`.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = id.split_once('/')?;
        let valid = [owner, name].into_iter().chain(revision.split('/')).all(is_plain_name);
        valid.then(|| Self { id: id.to_owned(), revision: revision.to_owned() })
    }

    fn folder(&self) -> PathBuf {
        settings::cache().join(format!("models--{}", self.id.replace('/', "--")))
    }

    fn snapshot(&self, commit: &str) -> Snapshot {
        Snapshot {
            folder: self.folder().join("snapshots").join(commit),
            commit: commit.to_owned(),
            temporary: None,
        }
    }

    fn reference_file(&self) -> PathBuf {
        self.folder().join("refs").join(&self.revision)
    }

    fn cached(&self, need: Need) -> Option<Snapshot> {
        let commit = if is_commit(&self.revision) {
            self.revision.clone()
        } else {
            fs::read_to_string(self.reference_file()).ok()?
        };
        Some(self.snapshot(commit.trim())).filter(|snapshot| need.is_met_by(&snapshot.folder))
    }

    pub fn fetch(&self, need: Need, progress: &dyn Progress) -> Result<Snapshot> {
        if settings::is_offline() {
            let absent = || {
                Error::environment(format!(
                    "{}: is not in the cache and HF_HUB_OFFLINE is set; unset it",
                    self.id
                ))
            };
            return self.cached(need).ok_or_else(absent);
        }
        match (Remote::open(self, progress).within(&self.id), self.cached(need)) {
            (Err(error), Some(cached)) => {
                progress.warn(&format!("{error}. Using the cached copy"));
                Ok(cached)
            }
            (remote, _) => self.download(&remote?, need, progress).within(&self.id),
        }
    }

    fn download(&self, remote: &Remote, need: Need, progress: &dyn Progress) -> Result<Snapshot> {
        let snapshot = self.snapshot(&remote.commit);
        let missing = remote.weights().filter(|&weights| !has_every_shard(&snapshot.folder, weights));
        match need {
            Need::Tokenizer => remote.download_tokenizer(&snapshot.folder)?,
            Need::Headers if missing.is_some_and(|weights| !weights.is_pytorch()) => {
                let temporary = tempfile::Builder::new().prefix("denforge-headers-").tempdir();
                let temporary = temporary.map_err(|error| Error::writing(&std::env::temp_dir(), &error))?;
                remote.download_headers(temporary.path())?;
                return Ok(Snapshot {
                    folder: temporary.path().to_owned(),
                    temporary: Some(temporary),
                    ..snapshot
                });
            }
            Need::Headers | Need::Everything => {
                let shards = remote.download_small_files(&snapshot.folder)?;
                if need == Need::Headers && missing.is_some() {
                    progress.warn(&format!(
                        "{}: its PyTorch weights have no single header, so they are downloaded whole",
                        self.id
                    ));
                }
                shards.iter().try_for_each(|name| remote.download(name, &snapshot.folder))?;
            }
        }
        // A newer tokenizer alone must not hide an older, whole checkpoint from offline use.
        let hides_weights = need == Need::Tokenizer && self.cached(Need::Everything).is_some();
        if self.revision != remote.commit && !hides_weights {
            client::store(&self.reference_file(), remote.commit.as_bytes(), 0, progress)?;
        }
        Ok(snapshot)
    }
}
