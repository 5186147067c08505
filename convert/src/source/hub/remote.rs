//! One commit of a repository on the hub, and which of its files each job takes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use denforge_archs::{ADAPTER_CONFIG_FILE, AdapterConfig, Architecture, ENCODER_FILE, PROCESSOR_FILES};
use denforge_formats::safetensors::{ADAPTER_FILES, MAX_HEADER_BYTES, WeightFiles};
use denforge_formats::{Context, Error, Result, ensure, file, invalid};
use denforge_platform::files::{link, make_sparse};
use denforge_runtime::Progress;
use denforge_runtime::tokenizer::{MERGES_FILE, SETTINGS_FILES, TEMPLATES_FOLDER, VOCABULARY_FILES};

use super::cache::{Cache, length_of, make_folder_for};
use super::client::{Client, retrying};
use super::{Repository, is_plain_name};
use crate::source::card::CARD_FILE;
use crate::source::purpose;

pub const CONFIG_FILE: &str = "config.json";
/// Most headers fit in this, and so take one request.
const USUAL_HEADER_BYTES: u64 = 64 << 10;
/// Fetching headers is bound by latency, and large models have hundreds of shards.
const CONNECTIONS: usize = 8;

pub struct Remote<'a> {
    pub commit: String,
    id: &'a str,
    pub files: Vec<String>,
    client: Client,
    progress: &'a dyn Progress,
}

impl<'a> Remote<'a> {
    pub fn open(repository: &'a Repository, progress: &'a dyn Progress) -> Result<Self> {
        let client = Client::new();
        let (commit, files) = client.list(repository, progress)?;
        Ok(Self { commit, id: &repository.id, files, client, progress })
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.iter().any(|file| file == name)
    }

    pub fn weights(&self) -> Result<WeightFiles> {
        WeightFiles::among(&self.files)
    }

    fn address(&self, name: &str) -> String {
        let escape = |byte: u8| match byte {
            _ if byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        format!("{}/resolve/{}/{}", self.id, self.commit, name.bytes().map(escape).collect::<String>())
    }

    pub fn download(&self, name: &str, cache: Cache) -> Result<()> {
        cache.fetch(&self.client, &self.address(name), name).within(name)
    }

    /// The vocabulary comes last, and the preferred one first, since it marks a cached tokenizer as whole.
    fn download_tokenizer_files(&self, cache: Cache) -> Result<()> {
        let is_template = |name: &&str| {
            let inside = name.strip_prefix(TEMPLATES_FOLDER).and_then(|rest| rest.strip_prefix('/'));
            inside.is_some_and(|name| is_plain_name(name) && name.ends_with(".jinja"))
        };
        let templates = self.files.iter().map(String::as_str).filter(is_template);
        let [usual @ .., legacy] = VOCABULARY_FILES;
        let legacy = (!usual.iter().any(|name| self.has(name))).then_some([MERGES_FILE, legacy]);
        let names = [CONFIG_FILE].into_iter().chain(SETTINGS_FILES).chain(templates).chain(usual);
        let mut names = names.chain(legacy.into_iter().flatten()).filter(|name| self.has(name));
        names.try_for_each(|name| self.download(name, cache))
    }

    pub fn download_tokenizer(&self, cache: Cache) -> Result<()> {
        ensure!(
            VOCABULARY_FILES.iter().any(|name| self.has(name)),
            "has none of {}; name a repository with a tokenizer",
            VOCABULARY_FILES.join(", ")
        );
        self.download_tokenizer_files(cache)
    }

    /// The tokenizer, the settings for images and chats, and the model card. They show what the model is for.
    fn download_descriptions(&self, cache: Cache) -> Result<()> {
        purpose::check_files(|name| self.has(name))?;
        self.download_tokenizer_files(cache)?;
        PROCESSOR_FILES
            .iter()
            .chain([&ENCODER_FILE])
            .filter(|name| self.has(name))
            .try_for_each(|name| self.download(name, cache))?;
        if let Some(Err(error)) = self.has(CARD_FILE).then(|| self.download(CARD_FILE, cache)) {
            self.progress.warn(&format!("{error}. The model card is left out"));
        }
        purpose::check(&cache.snapshot(), self.id)
    }

    /// The weights come last, since they mark it as whole.
    pub fn download_adapter(&self, cache: Cache) -> Result<()> {
        let weights = ADAPTER_FILES.into_iter().find(|name| self.has(name));
        let weights = weights.ok_or_else(|| {
            invalid!("has an adapter's config, but no {}; name another repository", ADAPTER_FILES[0])
        })?;
        self.download(ADAPTER_CONFIG_FILE, cache)?;
        AdapterConfig::read(&cache.snapshot())?;
        self.download_descriptions(cache)?;
        self.download(weights, cache)
    }

    /// All but the weights, whose file names it returns. An unusable model is refused first.
    pub fn download_small_files(&self, cache: Cache) -> Result<BTreeSet<String>> {
        ensure!(self.has(CONFIG_FILE), "has no {CONFIG_FILE}; name a transformers checkpoint");
        self.download(CONFIG_FILE, cache)?;
        Architecture::recognise(&file::read_json(&cache.snapshot().join(CONFIG_FILE))?)?;
        let weights = self.weights()?;
        self.download_descriptions(cache)?;
        if let Some(index) = weights.index() {
            self.download(index, cache)?;
        }
        weights.shards(&cache.snapshot())
    }

    /// Puts a sparse file with the header and size of each shard into `folder`. Gives the bytes of weights
    /// that `cache` lacks.
    pub fn download_headers(&self, shards: &BTreeSet<String>, folder: &Path, cache: Cache) -> Result<u64> {
        let shards = Vec::from_iter(shards.iter().cloned());
        self.progress.begin("fetching headers", shards.len() as u64);
        let fetch = |names: &[String]| -> Result<u64> {
            names.iter().map(|name| self.stand_in(name, folder, cache).within(name)).sum()
        };
        thread::scope(|scope| {
            let shares = shards.chunks(shards.len().div_ceil(CONNECTIONS).max(1));
            let workers: Vec<_> = shares.map(|names| scope.spawn(|| fetch(names))).collect();
            workers.into_iter().map(|worker| worker.join().unwrap_or_else(|panic| resume_unwind(panic))).sum()
        })
    }

    fn stand_in(&self, name: &str, folder: &Path, cache: Cache) -> Result<u64> {
        let target = folder.join(name);
        make_folder_for(&target)?;
        let description = retrying(self.progress, || 0, || self.client.describe(&self.address(name)))?;
        let blob = description.hash.as_ref().and_then(|hash| cache.blob(hash.hex()).canonicalize().ok());
        let is_cached = blob
            .is_some_and(|blob| Some(length_of(&blob)) == description.size && link(&blob, &target).is_ok());
        if !is_cached {
            self.download_header(name, &target)?;
        }
        self.progress.step(1)?;
        let had = length_of(&cache.snapshot().join(name)) + length_of(&cache.incomplete(name, &description));
        Ok(if is_cached { 0 } else { length_of(&target).saturating_sub(had) })
    }

    fn download_header(&self, name: &str, target: &Path) -> Result<()> {
        let address = self.address(name);
        let start_of = |count| retrying(self.progress, || 0, || self.client.start_of(&address, count));
        let (mut start, size) = start_of(USUAL_HEADER_BYTES)?;
        let header_end = (start.first_chunk().map(|&length| u64::from_le_bytes(length)))
            .filter(|&length| length <= MAX_HEADER_BYTES as u64)
            .ok_or_else(|| invalid!("is not a safetensors file; name another repository or revision"))?
            + 8;
        if header_end > USUAL_HEADER_BYTES {
            start = start_of(header_end)?.0;
        }
        start.truncate(header_end as usize);
        write_sparse(target, &start, size)
    }

    /// Makes `target` a sparse file of the right size with up to `count` bytes of its start, which it returns.
    pub fn download_start(&self, name: &str, count: u64, target: &Path) -> Result<Vec<u8>> {
        let (start, size) =
            retrying(self.progress, || 0, || self.client.start_of(&self.address(name), count))?;
        make_folder_for(target)?;
        write_sparse(target, &start, size).map(|()| start)
    }
}

fn write_sparse(target: &Path, start: &[u8], size: u64) -> Result<()> {
    let file = File::create(target).inspect(make_sparse);
    let written = file.and_then(|mut file| file.write_all(start).and_then(|()| file.set_len(size)));
    written.map_err(|error| Error::writing(target, &error))
}
