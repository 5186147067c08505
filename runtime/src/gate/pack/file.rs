//! A reference pack on disk: a GGUF with the source's keys, an index in JSON, and three tensors.

use std::path::Path;

use denforge_formats::{
    Container, Context, Encoding, Metadata, Result, Source, Tensor, bail, ensure, invalid,
};
use half::bf16;

use super::likeliest::Likeliest;
use super::sketch::SUMS;
use super::{Index, Pack};
use crate::gate::keys::SourceKeys;

const VERSION: u32 = 1;
const VERSION_KEY: &str = "denforge.reference.version";
const INDEX_KEY: &str = "denforge.reference.index";
const CHECKSUM_KEY: &str = "denforge.reference.index_crc32";
const SETTINGS: &str = "denforge.reference.settings.";
const UNREAD: &str = "denforge.reference.unread.";
const GENERATION: &str = "denforge.reference.generation.";
const TENSORS: [&str; 3] = ["ids", "log_probabilities", "sketches"];

fn under(metadata: &Metadata, prefix: &str) -> Metadata {
    let mut keys = Metadata::default();
    for (key, value) in metadata.iter() {
        key.strip_prefix(prefix).into_iter().for_each(|key| keys.set(key, value.clone()));
    }
    keys
}

fn rows(file: &Container, name: &str, encoding: Encoding, columns: usize) -> Result<Tensor> {
    let tensor = file.tensor(name)?;
    ensure!(
        tensor.encoding() == encoding && tensor.columns() == columns,
        "{name} has the wrong type or shape"
    );
    Ok(tensor)
}

impl Pack {
    /// The end of the name of the pack that a ladder saves. Runtimes would take a `.gguf` for a model.
    pub const ENDING: &str = "reference";

    pub fn has_name(name: &str) -> bool {
        Path::new(name).extension().is_some_and(|ending| ending == Self::ENDING)
    }

    /// `None` for anything but a pack.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        if !path.is_file() {
            return Ok(None);
        }
        let file = Container::open(path)?;
        let Some(version) = file.metadata.get::<u32>(VERSION_KEY).within(path.display())? else {
            return Ok(None);
        };
        ensure!(
            version == VERSION,
            "{}: is a reference pack of version {version}, and this denforge reads {VERSION}; upgrade it",
            path.display()
        );
        Self::read(&file).within(path.display()).remedy("download or save the pack again").map(Some)
    }

    fn read(file: &Container) -> Result<Self> {
        if let Some(fault) = file.check().first() {
            bail!("{fault}");
        }
        let json: &str = file.metadata.require(INDEX_KEY)?;
        ensure!(
            crc32fast::hash(json.as_bytes()) == file.metadata.require::<u32>(CHECKSUM_KEY)?,
            "its index is damaged"
        );
        let index: Index =
            serde_json::from_str(json).map_err(|error| invalid!("its index is damaged ({error})"))?;
        let width = file.tensor(TENSORS[0])?.columns().max(1).next_multiple_of(2);
        let ids = rows(file, TENSORS[0], Encoding::I32, width)?;
        let log_probabilities = rows(file, TENSORS[1], Encoding::F32, width + 2)?.to_f32();
        let ids: Vec<u32> = ids.data().as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect();
        let pairs = ids.chunks(width).zip(log_probabilities.chunks(width + 2));
        let token = |(ids, logarithms): (&[u32], &[f32])| Likeliest {
            ids: ids.to_vec(),
            log_probabilities: logarithms.to_vec(),
        };
        let mut vocabulary = file.metadata.clone();
        vocabulary.remove_prefixed("denforge.");
        let pack = Self {
            keys: SourceKeys {
                settings: under(&file.metadata, SETTINGS),
                unread: under(&file.metadata, UNREAD),
                generation: under(&file.metadata, GENERATION),
                ignored_window: index.ignored_window,
            },
            vocabulary,
            likeliest: pairs.map(token).collect(),
            sketches: rows(file, TENSORS[2], Encoding::Bf16, SUMS)?.to_f32().as_chunks().0.to_vec(),
            index,
        };
        ensure!(pack.is_consistent(), "its parts do not fit each other");
        Ok(pack)
    }

    fn is_consistent(&self) -> bool {
        let passages = self.index.all_passages();
        let is_token = |&id: &u32| (id as usize) < self.index.vocabulary;
        let is_sound = |passage: &crate::gate::Passage| {
            let is_followed = |position: usize| position < passage.tokens.len().saturating_sub(1);
            !passage.scored.is_empty()
                && passage.positions().all(is_followed)
                && passage.tokens.iter().all(is_token)
        };
        let parts = self.index.tensors.iter().try_fold(0_usize, |sum, tensor| sum.checked_add(tensor.parts));
        !self.index.passages.is_empty()
            && passages.iter().all(is_sound)
            && passages.iter().flat_map(|passage| passage.positions()).count() == self.likeliest.len()
            && self.likeliest.iter().flat_map(|token| &token.ids).all(is_token)
            && parts == Some(self.sketches.len())
            && self.index.answers.iter().all(|answers| (1..=1 << 24).contains(&answers.most_tokens))
    }

    fn metadata(&self) -> Result<Metadata> {
        let index = serde_json::to_string(&self.index).map_err(|error| invalid!("{error}"))?;
        let mut metadata = Metadata::default();
        metadata.set("general.type", "reference");
        metadata.set(VERSION_KEY, VERSION);
        metadata.set(CHECKSUM_KEY, crc32fast::hash(index.as_bytes()));
        metadata.set(INDEX_KEY, index);
        let SourceKeys { settings, unread, generation, .. } = &self.keys;
        for (prefix, keys) in
            [(SETTINGS, settings), (UNREAD, unread), (GENERATION, generation), ("", &self.vocabulary)]
        {
            keys.iter().for_each(|(key, value)| metadata.set(format!("{prefix}{key}"), value.clone()));
        }
        Ok(metadata)
    }

    /// The keys and the tensors of its file.
    pub fn contents(&self) -> Result<(Metadata, Vec<(&'static str, Tensor)>)> {
        let count = self.likeliest.len();
        let width = self.likeliest[0].ids.len();
        let ids: Vec<u8> =
            self.likeliest.iter().flat_map(|token| &token.ids).flat_map(|id| id.to_le_bytes()).collect();
        let log_probabilities: Vec<f32> =
            self.likeliest.iter().flat_map(|token| &token.log_probabilities).copied().collect();
        let sums: Vec<u8> =
            self.sketches.iter().flatten().flat_map(|&sum| bf16::from_f32(sum).to_le_bytes()).collect();
        let tensors = [
            Tensor::new(Encoding::I32, vec![count, width], ids)?,
            Tensor::from_f32(vec![count, width + 2], &log_probabilities)?,
            Tensor::new(Encoding::Bf16, vec![self.sketches.len(), SUMS], sums)?,
        ];
        Ok((self.metadata()?, TENSORS.into_iter().zip(tensors).collect()))
    }
}
