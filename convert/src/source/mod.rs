//! What a `SRC` argument means: a path if there is one, else a Hugging Face id.

mod adapter;
pub mod card;
mod hub;
mod origin;
mod purpose;

use std::path::{Path, PathBuf};

use denforge_archs::{PROCESSOR_FILES, overridden_settings};
use denforge_formats::{Context, Error, Result, companion_path, file};
use denforge_platform::files::disk_of;
use denforge_runtime::{Model, Progress, tokenizer};
use tempfile::TempDir;

use crate::disk::folder_of;
use hub::{HubName, Need, Repository, Snapshot};
pub use origin::{NamedSource, lineage, pack_beside};

/// A source on this disk, with the name that a file made from it records.
pub struct Located {
    pub path: PathBuf,
    /// A Hugging Face id, or the last part of a path.
    pub name: String,
    pub revision: Option<String>,
    /// Deletes `path` when dropped.
    temporary: Option<TempDir>,
    /// Where weights are still to be downloaded to, and their bytes.
    download: Option<(PathBuf, u64)>,
    is_id: bool,
    /// What the adapter at `path` is merged into.
    pub base: Option<Box<Located>>,
}

impl Located {
    /// Downloads the source if it is an id that the cache lacks, and likewise the base of an adapter.
    pub fn find(source: &Path, progress: &dyn Progress) -> Result<Self> {
        Self::find_on(source, None, progress)
    }

    /// As [`Self::find`], with a `base` in place of the one that an adapter names.
    pub fn find_on(source: &Path, base: Option<&Path>, progress: &dyn Progress) -> Result<Self> {
        Self::with(source, Need::Everything, true, progress)?.with_base(base, Need::Everything, progress)
    }

    /// As [`Self::find`], for a tokenizer alone: the model may be of any kind, and its weights are not fetched.
    pub fn find_tokenizer(source: &Path, progress: &dyn Progress) -> Result<Self> {
        Self::with(source, Need::Tokenizer, false, progress)
    }

    /// As [`Self::find_on`], for planning: weights that the cache lacks read as zeros, from a folder that lasts
    /// as long as the result. PyTorch weights and adapters are downloaded whole. If the `weights_follow`, the small
    /// files go into the cache, and its room is checked.
    pub fn find_headers(
        source: &Path,
        base: Option<&Path>,
        weights_follow: bool,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let need = Need::Headers { weights_follow };
        Self::with(source, need, true, progress)?.with_base(base, need, progress)
    }

    fn with(source: &Path, need: Need, prefers_adapter: bool, progress: &dyn Progress) -> Result<Self> {
        match hub_name(source) {
            Some(name) => Self::from_hub(Repository::new(name, prefers_adapter), need, progress),
            None => Self::on_disk(source),
        }
    }

    /// The files that one argument of `verify` names: several, if it has a list of types. A path stays as it is.
    pub(crate) fn find_files(file: &Path, progress: &dyn Progress) -> Result<Vec<Self>> {
        let fetch = |name| Self::from_hub(Repository::new(name, false), Need::Everything, progress);
        match hub_name(file) {
            Some(name) => name.each().into_iter().map(fetch).collect(),
            None => Ok(vec![Self { path: file.to_owned(), ..Self::on_disk(file)? }]),
        }
    }

    fn from_hub(repository: Repository, need: Need, progress: &dyn Progress) -> Result<Self> {
        let Snapshot { path, commit, temporary, download } = repository.fetch(need, progress)?;
        let name = repository.id;
        let revision = Some(commit);
        Ok(Self { path, name, revision, temporary, download, is_id: true, base: None })
    }

    fn on_disk(source: &Path) -> Result<Self> {
        let path = hub::snapshot_in(source)?.unwrap_or_else(|| source.to_owned());
        // The name of `..` is that of the folder it leads to.
        let absolute = std::path::absolute(&path).ok().filter(|path| path.file_name().is_some());
        let absolute = absolute.or_else(|| path.canonicalize().ok()).unwrap_or_default();
        let plain = || (absolute.file_name().unwrap_or_default().to_string_lossy().into_owned(), None);
        let (name, revision) =
            hub::origin_of(&absolute).map_or_else(plain, |(id, commit)| (id, Some(commit)));
        Ok(Self { path, name, revision, temporary: None, download: None, is_id: false, base: None })
    }

    pub fn lacks_weights(&self) -> bool {
        self.whole().temporary.is_some()
    }

    /// The one of the two that has a whole model.
    fn whole(&self) -> &Self {
        self.base.as_deref().unwrap_or(self)
    }

    /// Puts the id in place of a temporary folder's name.
    pub fn explain(&self, error: Error) -> Error {
        if self.lacks_weights() { error.renaming(&self.whole().path, &self.whole().name) } else { error }
    }

    /// The bytes that are still to be downloaded to the disk that `output` is on.
    pub(crate) fn download_beside(&self, output: &Path) -> u64 {
        let same_disk =
            self.whole().download.as_ref().filter(|(cache, _)| disk_of(cache) == disk_of(folder_of(output)));
        same_disk.map_or(0, |(_, bytes)| *bytes)
    }

    /// An argument that finds it again, from any folder.
    pub(crate) fn argument(&self) -> String {
        match &self.revision {
            Some(commit) if self.is_id && self.path.is_dir() => format!("{}@{commit}", self.name),
            _ => std::path::absolute(&self.path).unwrap_or_default().to_string_lossy().into_owned(),
        }
    }

    pub fn open(&self) -> Result<Model> {
        for source in [self].into_iter().chain(self.base.as_deref()) {
            purpose::check(&source.path, &source.name).within(&source.name)?;
        }
        match &self.base {
            Some(base) => Model::open_adapted(&base.path, &self.path),
            None => Model::open(&self.path),
        }
    }

    /// With the tokenizer that `--tokenizer` names.
    pub fn open_with(&self, tokenizer: Option<&Path>, progress: &dyn Progress) -> Result<Model> {
        let model = self.open()?;
        if let Some(warning) = model.shards().and_then(|shards| shards.passed_over(&self.whole().path)) {
            progress.warn(&warning);
        }
        for warning in model.config().map(overridden_settings).unwrap_or_default() {
            progress.warn(&format!("{}: config.json: {warning}", self.whole().name));
        }
        match tokenizer {
            Some(source) => model.with_tokenizer(&Self::find_tokenizer(source, progress)?.path),
            None => Ok(model),
        }
    }

    /// For a second model, which takes `tokenizer` only if it has none.
    pub fn open_beside(&self, tokenizer: Option<&Path>, progress: &dyn Progress) -> Result<Model> {
        let model = self.open()?;
        if model.has_tokenizer() { Ok(model) } else { self.open_with(tokenizer, progress) }
    }
}

/// Every file that a model is read from, so that none is written over.
pub fn files_of(model: &Model) -> Vec<PathBuf> {
    let mut files = model.weight_files().to_vec();
    files.extend(model.container().filter(|file| file.is_bare).map(|_| companion_path(&model.path)));
    for folder in model.folders() {
        files.extend(model.shards().and_then(|shards| Some(folder.join(shards.index()?))));
        files.extend(
            ["config.json", card::CARD_FILE].iter().chain(&PROCESSOR_FILES).map(|name| folder.join(name)),
        );
    }
    for folder in model.folders().into_iter().chain([&*model.tokenizer_folders.own]) {
        files.extend(tokenizer::file_names(folder).into_iter().map(|name| folder.join(name)));
        files.push(folder.to_owned());
    }
    files
}

/// `models/typo`, `out/x.gguf` and `out/old/x.gguf` are missing files, not names to send to the network.
fn hub_name(source: &Path) -> Option<HubName> {
    let text = source.to_str().filter(|_| !file::is_present(source))?;
    let name = HubName::parse(text)?;
    let is_model_file = [".gguf", ".den", ".safetensors", ".bin", ".reference"]
        .iter()
        .any(|ending| name.id.to_lowercase().ends_with(ending));
    let has_folder = source.iter().next().is_some_and(|first| Path::new(first).is_dir());
    (hub::after_host(text).is_some() || !(is_model_file || has_folder)).then_some(name)
}
