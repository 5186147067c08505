//! Downloads checkpoints into the cache that Hugging Face's own clients use, under their settings.

mod client;
mod layout;
mod remote;
mod settings;
mod transfer;

use std::fs;
use std::path::{Path, PathBuf};

use denforge_formats::safetensors::WeightFiles;
use denforge_formats::{Context, Error, Result, file};
use denforge_runtime::Progress;
use denforge_runtime::tokenizer::VOCABULARY_FILES;
use tempfile::TempDir;

pub use layout::{origin_of, snapshot_in};
use remote::Remote;
pub use remote::TOKENIZER_SETTINGS;

use crate::output::check_space;
use crate::{scratch_folder, write_whole};

/// The part of a repository that a command needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Everything,
    Tokenizer,
    /// Everything but the values of the weights.
    Headers {
        weights_follow: bool,
    },
}

impl Need {
    fn is_met_by(self, folder: &Path) -> bool {
        let has = |name: &str| folder.join(name).exists();
        if self == Self::Tokenizer {
            return VOCABULARY_FILES.into_iter().any(has);
        }
        WeightFiles::in_folder(folder).is_ok_and(|weights| has_every_shard(folder, &weights))
    }
}

fn has_every_shard(folder: &Path, weights: &WeightFiles) -> bool {
    weights.shards(folder).is_ok_and(|shards| shards.iter().all(|name| folder.join(name).exists()))
}

/// One commit's files on this disk.
pub struct Snapshot {
    pub folder: PathBuf,
    pub commit: String,
    /// Owns `folder` where it holds headers without their weights, which must never enter the cache.
    pub temporary: Option<TempDir>,
    /// Where those weights would go, and the bytes that are not there yet.
    pub download: Option<(PathBuf, u64)>,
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
            download: None,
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
        let missing = remote.weights().ok().filter(|weights| !has_every_shard(&snapshot.folder, weights));
        match need {
            Need::Tokenizer => remote.download_tokenizer(&snapshot.folder)?,
            Need::Headers { weights_follow }
                if missing.as_ref().is_some_and(|weights| !weights.is_pytorch()) =>
            {
                return outline(remote, snapshot, weights_follow);
            }
            Need::Headers { .. } | Need::Everything => {
                let shards = remote.download_small_files(&snapshot.folder)?;
                if need == (Need::Headers { weights_follow: false }) && missing.is_some() {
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
            transfer::make_folder_for(&self.reference_file())?;
            write_whole(&self.reference_file(), remote.commit.as_bytes())?;
        }
        Ok(snapshot)
    }
}

/// A temporary folder with the small files, and with headers in place of the weights.
fn outline(remote: &Remote, snapshot: Snapshot, weights_follow: bool) -> Result<Snapshot> {
    let (cache, temporary) = (snapshot.folder, scratch_folder(&settings::cache())?);
    let folder = temporary.path().to_owned();
    let shards = remote.download_small_files(if weights_follow { &cache } else { &folder })?;
    if weights_follow {
        for name in remote.small_files().into_iter().filter(|name| file::is_present(&cache.join(name))) {
            fs::copy(cache.join(name), folder.join(name)).map_err(|error| Error::writing(&folder, &error))?;
        }
    }
    remote.download_headers(&shards, &folder)?;
    let size = |path: PathBuf| path.metadata().map_or(0, |status| status.len());
    let left = |name: &String| {
        size(folder.join(name))
            .saturating_sub(size(cache.join(name)) + size(transfer::incomplete_path(&cache.join(name))))
    };
    let bytes = shards.iter().map(left).sum();
    if weights_follow {
        check_space(&cache, bytes).remedy("HF_HOME moves the cache")?;
    }
    Ok(Snapshot {
        folder,
        temporary: Some(temporary),
        download: Some((cache, bytes)),
        commit: snapshot.commit,
    })
}
