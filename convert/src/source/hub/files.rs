//! Single files of a repository: GGUFs with their shards, and reference packs.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use denforge_formats::{Container, Context, Error, Result, bail, ensure, file};
use denforge_runtime::Progress;
use denforge_runtime::gate::Pack;
use regex::Regex;

use super::cache::Cache;
use super::name::{Choice, is_safe_path};
use super::remote::Remote;
use super::{Need, Repository, Snapshot, settings};
use crate::disk::scratch_folder;

static SHARD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*)-([0-9]{5})(-of-[0-9]{5}\.gguf)$").expect("it is valid"));
/// These go beside a model, and are none themselves.
const COMPANIONS: [&str; 5] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-"];
const FIRST_TRY_BYTES: u64 = 64 << 10;
/// Later shards have no keys but their own few.
const LATER_SHARD_BYTES: u64 = 256 << 10;
const MOST_HEADER_BYTES: u64 = 256 << 20;

/// The GGUFs that are models, each by its first shard.
pub fn models(names: &[String]) -> Vec<&str> {
    let is_model = |path: &&str| {
        let name = path.rsplit('/').next().unwrap_or_default();
        let is_first = SHARD.captures(name).is_none_or(|shard| &shard[2] == "00001");
        name.ends_with(".gguf") && is_first && !COMPANIONS.iter().any(|word| name.contains(word))
    };
    let mut models: Vec<&str> =
        names.iter().map(String::as_str).filter(is_model).filter(|path| is_safe_path(path)).collect();
    models.sort_unstable();
    models
}

/// The refusal of a name that does not say which file is meant.
pub fn which_of(id: &str, models: &[&str], problem: &str) -> Error {
    let list: String = models.iter().map(|name| format!("\n  {id}/{name}")).collect();
    denforge_formats::invalid!("{problem}; name one or more of these, or a type as in {id}:Q4_K_M:{list}")
}

/// As in llama.cpp, a tag is a whole word of the path. One that ends a name comes before one that only starts a type.
fn choose<'a>(id: &str, names: &'a [String], choice: &'a Choice) -> Result<&'a str> {
    let models = models(names);
    let tag = match choice {
        Choice::File(path) if names.contains(path) => return Ok(path),
        Choice::File(path) => return Err(which_of(id, &models, &format!("has no file {path}"))),
        Choice::Tag(tag) => tag,
    };
    let matching = |end: &str| -> Vec<&str> {
        let pattern = Regex::new(&format!("(?i)(^|[-./]){}{end}", regex::escape(tag)));
        models
            .iter()
            .copied()
            .filter(|name| pattern.as_ref().is_ok_and(|pattern| pattern.is_match(name)))
            .collect()
    };
    let at_end = matching(r"(-00001-of-[0-9]{5})?\.gguf$");
    let found = if at_end.is_empty() { matching("[.-]") } else { at_end };
    // `Q4_K_M` is not meant for `UD-Q4_K_M` where there are both.
    let plain: Vec<&str> = found.iter().copied().filter(|name| !name.contains("UD-")).collect();
    match (&found[..], &plain[..]) {
        ([only], _) | (_, [only]) => Ok(only),
        ([], _) => Err(which_of(id, &models, &format!("has no GGUF of the type {tag}"))),
        _ => Err(which_of(id, &found, &format!("has several GGUFs of the type {tag}"))),
    }
}

/// All the shards of a file, in order.
fn with_shards(names: &[String], chosen: &str) -> Vec<String> {
    let model_of = |name| SHARD.captures(name).map(|shard| [shard[1].to_owned(), shard[3].to_owned()]);
    let Some(model) = model_of(chosen) else { return vec![chosen.to_owned()] };
    let mut shards: Vec<String> =
        names.iter().filter(|name| model_of(name).as_ref() == Some(&model)).cloned().collect();
    shards.sort();
    shards
}

fn names_under(folder: &Path) -> Vec<String> {
    let within = |name: String| match folder.join(&name).is_dir() {
        true => names_under(&folder.join(&name)).into_iter().map(|inner| format!("{name}/{inner}")).collect(),
        false => vec![name],
    };
    file::names_in(folder).into_iter().flat_map(within).collect()
}

impl Repository {
    pub(super) fn download_file(
        &self,
        remote: &Remote,
        choice: &Choice,
        need: Need,
        progress: &dyn Progress,
    ) -> Result<Snapshot> {
        let folder = self.folder();
        let cache = Cache { folder: &folder, commit: &remote.commit, progress };
        let shards = with_shards(&remote.files, choose(&self.id, &remote.files, choice)?);
        let snapshot = self.snapshot(&remote.commit);
        let is_cached = shards.iter().all(|name| snapshot.path.join(name).exists());
        if need == (Need::Headers { weights_follow: false }) && !is_cached && shards[0].ends_with(".gguf") {
            let temporary = scratch_folder(&settings::cache())?;
            let path = fetch_headers(remote, &shards, temporary.path())?;
            return Ok(Snapshot { path, temporary: Some(temporary), ..snapshot });
        }
        shards.iter().try_for_each(|name| remote.download(name, cache))?;
        self.record(&remote.commit, false)?;
        Ok(Snapshot { path: snapshot.path.join(&shards[0]), ..snapshot })
    }

    /// With no hub. Each shard has matched its hash.
    pub(super) fn cached_file(
        &self,
        choice: Option<&Choice>,
        progress: &dyn Progress,
    ) -> Result<Option<Snapshot>> {
        let Some(snapshot) = self.last_snapshot() else { return Ok(None) };
        let names = names_under(&snapshot.path);
        let chosen = match (choice, &models(&names)[..]) {
            (Some(choice), _) => choose(&self.id, &names, choice).ok(),
            (None, [only]) => Some(*only),
            (None, _) => None,
        };
        let Some(shards) = chosen.map(|chosen| with_shards(&names, chosen)) else { return Ok(None) };
        self.check_cached(&snapshot, &shards, progress)?;
        Ok(Some(Snapshot { path: snapshot.path.join(&shards[0]), ..snapshot }))
    }

    /// Its reference packs.
    pub fn packs(&self, progress: &dyn Progress) -> Result<Vec<String>> {
        let cached = || self.last_snapshot().map(|snapshot| names_under(&snapshot.path)).unwrap_or_default();
        let listed = || Remote::open(self, progress).map(|remote| remote.files).within(&self.id);
        let names = if settings::is_offline() { cached() } else { listed()? };
        Ok(names.into_iter().filter(|name| Pack::has_name(name) && is_safe_path(name)).collect())
    }
}

/// Sparse files with no more than the headers. A GGUF does not say how long its header is, so more and more of
/// it is fetched until it reads, and is known to lie within what was fetched.
fn fetch_headers(remote: &Remote, shards: &[String], folder: &Path) -> Result<PathBuf> {
    let first = folder.join(&shards[0]);
    for name in &shards[1..] {
        remote.download_start(name, LATER_SHARD_BYTES, &folder.join(name)).within(name)?;
    }
    let mut count = FIRST_TRY_BYTES;
    loop {
        let start = remote.download_start(&shards[0], count, &first).within(&shards[0])?;
        ensure!(start.starts_with(b"GGUF"), "{}: is not a GGUF; name another file", shards[0]);
        let is_whole = (start.len() as u64) < count;
        match Container::open(&first) {
            Ok(file) if is_whole || header_bytes(&file) <= count => return Ok(first),
            Err(error) if is_whole || count >= MOST_HEADER_BYTES => {
                return Err(error.renaming(&first, &shards[0]));
            }
            _ if count >= MOST_HEADER_BYTES => {
                bail!("{}: its header is too long; download it whole", shards[0])
            }
            _ => count *= 4,
        }
    }
}

/// At least those of the first shard's.
fn header_bytes(file: &Container) -> u64 {
    file.bytes.saturating_sub(file.tensors.values().map(|tensor| tensor.data().len() as u64).sum())
}
