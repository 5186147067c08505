//! Downloads checkpoints into the cache that Hugging Face's own clients use, under their settings.

mod cache;
mod client;
mod files;
mod hash;
mod layout;
mod name;
mod remote;
mod settings;

use std::fs;
use std::path::{Path, PathBuf};

use denforge_archs::{ADAPTER_CONFIG_FILE, AdapterConfig, ENCODER_FILE, PROCESSOR_FILES};
use denforge_formats::safetensors::{ADAPTER_FILES, WeightFiles};
use denforge_formats::{Context, Error, Result};
use denforge_runtime::Progress;
use denforge_runtime::tokenizer::{self, VOCABULARY_FILES};
use tempfile::TempDir;

use crate::disk::{check_space, scratch_folder, write_whole};
use cache::{Cache, make_folder_for};
pub use layout::{origin_of, snapshot_in};
pub use name::{Choice, HubName, after_host};
use remote::{CONFIG_FILE, Remote};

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

/// An adapter's config and its weights, if the folder has both.
fn adapter_files(folder: &Path) -> Option<[&'static str; 2]> {
    let weights = ADAPTER_FILES.into_iter().find(|name| folder.join(name).exists())?;
    AdapterConfig::is_in(folder).then_some([ADAPTER_CONFIG_FILE, weights])
}

fn has_every_shard(folder: &Path, weights: &WeightFiles) -> bool {
    weights.shards(folder).is_ok_and(|shards| shards.iter().all(|name| folder.join(name).exists()))
}

/// One commit's files on this disk.
pub struct Snapshot {
    /// Their folder, or the file that was chosen.
    pub path: PathBuf,
    pub commit: String,
    /// Owns `path` where it holds headers without their weights, which must never enter the cache.
    pub temporary: Option<TempDir>,
    /// Where those weights would go, and the bytes that are not there yet.
    pub download: Option<(PathBuf, u64)>,
}

pub struct Repository {
    pub id: String,
    revision: String,
    choice: Option<Choice>,
    /// Over whole weights, where it has both.
    prefers_adapter: bool,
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
    pub fn new(HubName { id, revision, choice }: HubName, prefers_adapter: bool) -> Self {
        Self { id, revision, choice, prefers_adapter }
    }

    fn folder(&self) -> PathBuf {
        settings::cache().join(format!("models--{}", self.id.replace('/', "--")))
    }

    fn snapshot(&self, commit: &str) -> Snapshot {
        Snapshot {
            path: self.folder().join("snapshots").join(commit),
            commit: commit.to_owned(),
            temporary: None,
            download: None,
        }
    }

    fn reference_file(&self) -> PathBuf {
        self.folder().join("refs").join(&self.revision)
    }

    /// That of the commit which the revision was last seen to name.
    fn last_snapshot(&self) -> Option<Snapshot> {
        if is_commit(&self.revision) {
            return Some(self.snapshot(&self.revision));
        }
        Some(self.snapshot(fs::read_to_string(self.reference_file()).ok()?.trim()))
    }

    fn cached(&self, need: Need) -> Option<Snapshot> {
        self.last_snapshot().filter(|snapshot| self.choice.is_none() && self.meets(need, &snapshot.path))
    }

    fn meets(&self, need: Need, folder: &Path) -> bool {
        match need {
            Need::Tokenizer => VOCABULARY_FILES.into_iter().any(|name| folder.join(name).exists()),
            _ if self.prefers_adapter && AdapterConfig::is_in(folder) => adapter_files(folder).is_some(),
            _ => WeightFiles::in_folder(folder).is_ok_and(|weights| has_every_shard(folder, &weights)),
        }
    }

    /// A cached snapshot, once every file that is needed has matched the name of its blob.
    fn checked(&self, snapshot: Snapshot, need: Need, progress: &dyn Progress) -> Result<Snapshot> {
        let mut names = tokenizer::file_names(&snapshot.path);
        names.extend([CONFIG_FILE, ENCODER_FILE].map(str::to_owned));
        names.extend(PROCESSOR_FILES.map(str::to_owned));
        if let Some(files) = adapter_files(&snapshot.path).filter(|_| self.prefers_adapter) {
            names.extend(files.map(str::to_owned));
        } else if matches!(need, Need::Everything | Need::Headers { weights_follow: true }) {
            let weights = WeightFiles::in_folder(&snapshot.path)?;
            names.extend(weights.index().map(str::to_owned));
            names.extend(weights.shards(&snapshot.path)?);
        }
        self.check_cached(&snapshot, &names, progress).map(|()| snapshot)
    }

    fn check_cached(&self, snapshot: &Snapshot, names: &[String], progress: &dyn Progress) -> Result<()> {
        let folder = self.folder();
        let cache = Cache { folder: &folder, commit: &snapshot.commit, progress };
        for name in names {
            if cache.is_intact(name)? == Some(false) {
                return Err(Error::environment(format!(
                    "{}: the cached {name} does not match its hash; run this once with the hub in reach",
                    self.id
                )));
            }
        }
        Ok(())
    }

    fn in_cache(&self, need: Need, progress: &dyn Progress) -> Result<Option<Snapshot>> {
        match self.cached(need) {
            Some(snapshot) => self.checked(snapshot, need, progress).map(Some),
            None => self.cached_file(self.choice.as_ref(), progress),
        }
    }

    pub fn fetch(&self, need: Need, progress: &dyn Progress) -> Result<Snapshot> {
        if settings::is_offline() {
            let absent = format!("{}: is not in the cache and HF_HUB_OFFLINE is set; unset it", self.id);
            return self.in_cache(need, progress)?.ok_or(Error::environment(absent));
        }
        match Remote::open(self, progress).within(&self.id) {
            Ok(remote) => self.download(&remote, need, progress).within(&self.id),
            Err(error) => {
                let cached = self.in_cache(need, progress)?.ok_or_else(|| error.clone())?;
                progress.warn(&format!("{error}. Using the cached copy"));
                Ok(cached)
            }
        }
    }

    /// The file that is meant. A repository of GGUFs needs a name for it, unless it has only one.
    fn chosen(&self, remote: &Remote, need: Need) -> Result<Option<Choice>> {
        let has_more = remote.weights().is_ok() || remote.has(ADAPTER_CONFIG_FILE) || need == Need::Tokenizer;
        if self.choice.is_some() || has_more {
            return Ok(self.choice.clone());
        }
        match files::models(&remote.files)[..] {
            [] => Ok(None),
            [only] => Ok(Some(Choice::File(only.to_owned()))),
            ref models => Err(files::which_of(&self.id, models, &format!("holds {} GGUFs", models.len()))),
        }
    }

    fn download(&self, remote: &Remote, need: Need, progress: &dyn Progress) -> Result<Snapshot> {
        if let Some(choice) = self.chosen(remote, need)? {
            return self.download_file(remote, &choice, need, progress);
        }
        let folder = self.folder();
        let cache = Cache { folder: &folder, commit: &remote.commit, progress };
        let snapshot = self.snapshot(&remote.commit);
        let missing = remote.weights().ok().filter(|weights| !has_every_shard(&snapshot.path, weights));
        match need {
            Need::Tokenizer => remote.download_tokenizer(cache)?,
            _ if self.prefers_adapter && remote.has(ADAPTER_CONFIG_FILE) => remote.download_adapter(cache)?,
            Need::Headers { weights_follow }
                if missing.as_ref().is_some_and(|weights| !weights.is_pytorch()) =>
            {
                return outline(remote, cache, weights_follow);
            }
            Need::Headers { .. } | Need::Everything => {
                let shards = remote.download_small_files(cache)?;
                if need == (Need::Headers { weights_follow: false }) && missing.is_some() {
                    progress.warn(&format!(
                        "{}: its PyTorch weights have no single header, so they are downloaded whole",
                        self.id
                    ));
                }
                shards.iter().try_for_each(|name| remote.download(name, cache))?;
            }
        }
        self.record(&remote.commit, need != Need::Tokenizer).map(|()| snapshot)
    }

    /// Notes the commit that the revision names. A newer tokenizer or file alone must not hide an older, whole
    /// checkpoint from offline use.
    fn record(&self, commit: &str, has_weights: bool) -> Result<()> {
        let name = HubName { id: self.id.clone(), revision: self.revision.clone(), choice: None };
        let hides_weights = !has_weights && Self::new(name, true).cached(Need::Everything).is_some();
        let is_recorded = fs::read_to_string(self.reference_file()).is_ok_and(|recorded| recorded == commit);
        if self.revision != commit && !hides_weights && !is_recorded {
            make_folder_for(&self.reference_file())?;
            write_whole(&self.reference_file(), commit.as_bytes())?;
        }
        Ok(())
    }
}

/// A temporary folder with the small files, and with headers in place of the weights.
fn outline(remote: &Remote, cache: Cache, weights_follow: bool) -> Result<Snapshot> {
    let temporary = scratch_folder(&settings::cache())?;
    // A release may be known by its name.
    let repository = temporary.path().join(cache.folder.file_name().unwrap_or_default());
    let scratch = Cache { folder: &repository, ..cache };
    let folder = scratch.snapshot();
    let shards = remote.download_small_files(if weights_follow { cache } else { scratch })?;
    if weights_follow {
        let index = remote.weights()?.index();
        let others = [CONFIG_FILE, ENCODER_FILE, super::card::CARD_FILE]
            .into_iter()
            .chain(PROCESSOR_FILES)
            .chain(index)
            .map(str::to_owned);
        let names = tokenizer::file_names(&cache.snapshot()).into_iter().chain(others);
        for name in names.filter(|name| cache.snapshot().join(name).exists()) {
            make_folder_for(&folder.join(&name))?;
            let copied = fs::copy(cache.snapshot().join(&name), folder.join(name));
            copied.map_err(|error| Error::writing(&folder, &error))?;
        }
    }
    let bytes = remote.download_headers(&shards, &folder, cache)?;
    if weights_follow {
        check_space(&cache.snapshot(), bytes).remedy("HF_HOME moves the cache")?;
    }
    let download = Some((cache.snapshot(), bytes));
    Ok(Snapshot { path: folder, temporary: Some(temporary), download, commit: cache.commit.to_owned() })
}
