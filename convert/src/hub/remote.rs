//! One commit of a repository on the hub, and which of its files each job takes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use denforge_archs::Architecture;
use denforge_formats::safetensors::{MAX_HEADER_BYTES, WeightFiles};
use denforge_formats::{Context, Error, Result, ensure, file, invalid};
use denforge_runtime::Progress;
use denforge_runtime::tokenizer::{MERGES_FILE, VOCABULARY_FILES};

use super::client::{Client, retrying};
use super::{Repository, transfer};
use crate::card::CARD_FILE;

const CONFIG_FILE: &str = "config.json";
pub const TOKENIZER_SETTINGS: [&str; 6] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// Most headers fit in this, and so take one request.
const USUAL_HEADER_BYTES: u64 = 64 << 10;
/// Fetching headers is bound by latency, and large models have hundreds of shards.
const CONNECTIONS: usize = 8;

pub struct Remote<'a> {
    pub commit: String,
    id: &'a str,
    files: Vec<String>,
    client: Client,
    progress: &'a dyn Progress,
}

impl<'a> Remote<'a> {
    pub fn open(repository: &'a Repository, progress: &'a dyn Progress) -> Result<Self> {
        let client = Client::new();
        let (commit, files) = client.list(repository, progress)?;
        Ok(Self { commit, id: &repository.id, files, client, progress })
    }

    fn has(&self, name: &str) -> bool {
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

    pub fn download(&self, name: &str, folder: &Path) -> Result<()> {
        transfer::download(&self.client, &self.address(name), &folder.join(name), self.progress).within(name)
    }

    /// The vocabulary comes last, and the preferred one first, since it marks a cached tokenizer as whole.
    fn tokenizer_files(&self) -> impl Iterator<Item = &'static str> {
        let [usual @ .., legacy] = VOCABULARY_FILES;
        let legacy = (!usual.iter().any(|name| self.has(name))).then_some([MERGES_FILE, legacy]);
        let names = [CONFIG_FILE].into_iter().chain(TOKENIZER_SETTINGS).chain(usual);
        names.chain(legacy.into_iter().flatten()).filter(|name| self.has(name))
    }

    fn download_tokenizer_files(&self, folder: &Path) -> Result<()> {
        self.tokenizer_files().try_for_each(|name| self.download(name, folder))
    }

    pub fn small_files(&self) -> Vec<&'static str> {
        let index = self.weights().ok().and_then(|weights| weights.index());
        self.tokenizer_files().chain(index).chain([CARD_FILE]).collect()
    }

    pub fn download_tokenizer(&self, folder: &Path) -> Result<()> {
        ensure!(
            VOCABULARY_FILES.iter().any(|name| self.has(name)),
            "has none of {}; name a repository with a tokenizer",
            VOCABULARY_FILES.join(", ")
        );
        self.download_tokenizer_files(folder)
    }

    /// All but the weights, whose file names it returns. An unusable model is refused first.
    pub fn download_small_files(&self, folder: &Path) -> Result<BTreeSet<String>> {
        ensure!(self.has(CONFIG_FILE), "has no {CONFIG_FILE}; name a transformers checkpoint");
        self.download(CONFIG_FILE, folder)?;
        Architecture::recognise(&file::read_json(&folder.join(CONFIG_FILE))?)?;
        let weights = self.weights()?;
        self.download_tokenizer_files(folder)?;
        if let Some(Err(error)) = self.has(CARD_FILE).then(|| self.download(CARD_FILE, folder)) {
            self.progress.warn(&format!("{error}. The model card is left out"));
        }
        if let Some(index) = weights.index() {
            self.download(index, folder)?;
        }
        weights.shards(folder)
    }

    /// For each safetensors file, a sparse one with the same header and size.
    pub fn download_headers(&self, shards: &BTreeSet<String>, folder: &Path) -> Result<()> {
        let shards = Vec::from_iter(shards.iter().cloned());
        self.progress.begin("fetching headers", shards.len() as u64);
        let fetch = |names: &[String]| {
            names.iter().try_for_each(|name| self.download_header(name, folder).within(name))
        };
        thread::scope(|scope| {
            let shares = shards.chunks(shards.len().div_ceil(CONNECTIONS).max(1));
            let workers: Vec<_> = shares.map(|names| scope.spawn(|| fetch(names))).collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }

    fn download_header(&self, name: &str, folder: &Path) -> Result<()> {
        let (address, target) = (self.address(name), folder.join(name));
        let start_of = |count| retrying(self.progress, || 0, || self.client.start_of(&address, count));
        let (mut start, size) = start_of(USUAL_HEADER_BYTES)?;
        transfer::make_folder_for(&target)?;
        let header_end = (start.first_chunk().map(|&length| u64::from_le_bytes(length)))
            .filter(|&length| length <= MAX_HEADER_BYTES as u64)
            .ok_or_else(|| invalid!("is not a safetensors file; name another repository or revision"))?
            + 8;
        if header_end > USUAL_HEADER_BYTES {
            start = start_of(header_end)?.0;
        }
        start.truncate(header_end as usize);
        File::create(&target)
            .and_then(|mut file| file.write_all(&start).and_then(|()| file.set_len(size)))
            .map_err(|error| Error::writing(&target, &error))?;
        self.progress.advance(1);
        Ok(())
    }
}
