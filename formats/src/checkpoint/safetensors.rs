//! The weights of a Hugging Face checkpoint: one file or shards under an index, safetensors or PyTorch.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use safetensors::{Dtype, tensor::Metadata as Header};

use super::pytorch;
use crate::integrity::data_crc;
use crate::wire::Reader;
use crate::{Context, Encoding, Fault, Result, Tensor, bail, ensure, file, invalid};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
const PYTORCH_FILE: &str = "pytorch_model.bin";
const PYTORCH_INDEX_FILE: &str = "pytorch_model.bin.index.json";
/// PEFT prefers the first.
pub const ADAPTER_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
pub const MAX_HEADER_BYTES: usize = 100 << 20;

/// In `__metadata__`, before a tensor's name: the CRC-32 of its bytes.
pub const CHECKSUM_PREFIX: &str = "denforge.crc32.";

/// A checkpoint's weights.
#[derive(Clone)]
pub enum WeightFiles {
    /// One file that holds or lists them.
    Named(&'static str),
    /// `model.safetensors` and an index, which decides if it names that file.
    SingleOrIndex,
    /// `model-00001-of-00003.safetensors` and its kin, with no index.
    Numbered(BTreeSet<String>),
}

/// The stem, the digits of a number, and the count of `stem-00001-of-00003.safetensors`.
fn numbered(name: &str) -> Option<(&str, usize, &str)> {
    let (start, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, number) = start.rsplit_once('-')?;
    let is_small = |digits: &str| digits.parse::<u16>().is_ok();
    (is_small(number) && is_small(count) && !name.starts_with('.')).then_some((stem, number.len(), count))
}

impl WeightFiles {
    /// Chooses among a folder's files. As in transformers, safetensors wins over PyTorch, and a single file
    /// over an index that does not name it. The error says what was found instead.
    pub fn among(names: &[String]) -> Result<Self> {
        let has = |name: &&str| names.iter().any(|other| other == name);
        if has(&SINGLE_FILE) && has(&INDEX_FILE) {
            return Ok(Self::SingleOrIndex);
        }
        if let Some(name) = [SINGLE_FILE, INDEX_FILE, PYTORCH_FILE, PYTORCH_INDEX_FILE].into_iter().find(has)
        {
            return Ok(Self::Named(name));
        }
        let sets: BTreeSet<_> =
            names.iter().filter_map(|name| numbered(name)).filter(|set| set.0 == "model").collect();
        if let [(stem, width, count)] = Vec::from_iter(&sets)[..] {
            let first = usize::from(!has(&&*format!("{stem}-{:0width$}-of-{count}.safetensors", 0)));
            let numbers = (first..).take(count.parse().unwrap_or(0));
            let names = numbers.map(|number| format!("{stem}-{number:0width$}-of-{count}.safetensors"));
            return Ok(Self::Numbered(names.collect()));
        }
        ensure!(sets.is_empty(), "has several sets of shards and no {INDEX_FILE}; remove the older ones");
        let starting = |start: &str| names.iter().find(|name| name.starts_with(start));
        if let Some(name) = starting("consolidated.") {
            bail!(
                "has no tensors under transformers' names, only {name} in its maker's own layout; download \
                 {SINGLE_FILE} or its shards"
            );
        }
        if let Some(name) = starting("adapter_model.") {
            bail!(
                "has only {name}, a LoRA adapter; name a whole model here, or put adapter_config.json beside it"
            );
        }
        if let Some(name) = names.iter().find(|name| name.ends_with(".gguf")) {
            bail!("has no checkpoint's weights, but has {name}; name such a file on this disk instead");
        }
        bail!("has neither {SINGLE_FILE} nor {PYTORCH_FILE}, nor an index of shards; download the weights")
    }

    pub fn in_folder(folder: &Path) -> Result<Self> {
        Self::among(&file::names_in(folder)).within(folder.display())
    }

    pub fn is_pytorch(&self) -> bool {
        matches!(self, Self::Named(name) if name.contains(".bin"))
    }

    pub fn index(&self) -> Option<&'static str> {
        match self {
            Self::Named(name) if name.ends_with(".json") => Some(name),
            Self::SingleOrIndex => Some(INDEX_FILE),
            _ => None,
        }
    }

    /// The names of the files that hold tensors. The index, if there is one, is read from `folder`.
    pub fn shards(&self, folder: &Path) -> Result<BTreeSet<String>> {
        match self {
            Self::Numbered(names) => Ok(names.clone()),
            Self::SingleOrIndex => {
                let listed = shard_names(&folder.join(INDEX_FILE))?;
                Ok(if listed.contains(SINGLE_FILE) { listed } else { [SINGLE_FILE.to_owned()].into() })
            }
            Self::Named(index) if self.index().is_some() => shard_names(&folder.join(index)),
            Self::Named(name) => Ok([(*name).to_owned()].into()),
        }
    }
}

/// Every tensor of a checkpoint under its source name.
pub struct Shards {
    pub files: Vec<PathBuf>,
    weights: WeightFiles,
    /// A tensor that denforge cannot read is an error only for whoever asks for it.
    tensors: BTreeMap<String, (usize, Result<Tensor>)>,
    notes: HeaderNotes,
}

/// What the headers say beside the tensors themselves.
#[derive(Default)]
struct HeaderNotes {
    checksums: Vec<(String, String)>,
    /// The tensors that have no dimensions.
    scalars: BTreeSet<String>,
}

impl Shards {
    /// Checks every header against its file.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::of(folder, WeightFiles::in_folder(folder)?)
    }

    pub fn of_adapter(folder: &Path) -> Result<Self> {
        let Some(name) = ADAPTER_FILES.into_iter().find(|name| file::is_present(&folder.join(name))) else {
            bail!(
                "{}: has an adapter's config, but no {}; copy it there",
                folder.display(),
                ADAPTER_FILES[0]
            );
        };
        Self::of(folder, WeightFiles::Named(name))
    }

    fn of(folder: &Path, weights: WeightFiles) -> Result<Self> {
        let files: Vec<_> = weights.shards(folder)?.iter().map(|name| folder.join(name)).collect();
        let mut tensors = BTreeMap::new();
        let mut notes = HeaderNotes::default();
        for (shard, path) in files.iter().enumerate() {
            let bytes = file::map(path)?;
            let listed = if weights.is_pytorch() {
                pytorch::read_shard(&bytes).within(path.display())?
            } else {
                read_shard(&bytes, &mut notes).within(path.display()).remedy("download it again")?
            };
            // The pages around each header would add up over hundreds of shards.
            crate::mapping::release(&bytes);
            for (name, tensor) in listed {
                if let Some((other, _)) = tensors.insert(name.clone(), (shard, tensor)) {
                    let first = files[other].display();
                    let second = path.display();
                    bail!("{name} is in both {first} and {second}; download the checkpoint again");
                }
            }
        }
        Ok(Self { files, weights, tensors, notes })
    }

    /// The name of the file that lists the others, if one does.
    pub fn index(&self) -> Option<&'static str> {
        self.weights.index()
    }

    /// A warning, if the folder has other weights than those that were opened.
    pub fn passed_over(&self, folder: &Path) -> Option<String> {
        let is_other = |name: &String| {
            name.ends_with(".safetensors")
                && !name.starts_with('.')
                && name != ADAPTER_FILES[0]
                && !self.files.contains(&folder.join(name))
        };
        let other = file::names_in(folder).into_iter().find(is_other)?;
        let used = self.files.first()?.file_name()?;
        let rest = if self.files.len() > 1 { " and its other shards" } else { "" };
        Some(format!("{}: using {}{rest}, and not {other}", folder.display(), used.display()))
    }

    /// Whether every tensor has a checksum, as in denforge's exports.
    pub fn is_sealed(&self) -> bool {
        self.notes.checksums.len() == self.tensors.len()
    }

    /// The tensors that no longer match their checksums.
    pub fn check(&self) -> Vec<Fault> {
        let is_intact = |name: &str, crc: &str| {
            self.get(name).ok().flatten().is_some_and(|tensor| format!("{:08x}", data_crc(tensor)) == crc)
        };
        let changed = self.notes.checksums.iter().filter(|(name, crc)| !is_intact(name, crc));
        let problem = "its bytes changed after the file was written (checksum mismatch)";
        changed.map(|(name, _)| Fault::new(name, problem)).collect()
    }

    /// `safetensors` or `pytorch`.
    pub fn format(&self) -> &'static str {
        if self.weights.is_pytorch() { "pytorch" } else { "safetensors" }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// A scalar reads as a list of one.
    pub fn is_scalar(&self, name: &str) -> bool {
        self.notes.scalars.contains(name)
    }

    pub fn get(&self, name: &str) -> Result<Option<&Tensor>> {
        let Some((shard, tensor)) = self.tensors.get(name) else { return Ok(None) };
        tensor.as_ref().map(Some).map_err(Clone::clone).within(name).within(self.files[*shard].display())
    }
}

fn is_inside(path: &Path) -> bool {
    path.file_name().is_some()
        && path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// The shards that an index lists.
fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let json = file::read_json(index)?;
    let name = |value: &serde_json::Value| match value.as_str() {
        Some(name) if is_inside(Path::new(name)) => Ok(name.trim_start_matches("./").to_owned()),
        _ => Err(invalid!("the shard {value} is not a file in the same folder")),
    };
    let map = json["weight_map"].as_object().filter(|map| !map.is_empty());
    map.ok_or_else(|| invalid!("has no weight_map"))
        .and_then(|map| map.values().map(name).collect())
        .within(index.display())
        .remedy("download it again")
}

fn read_shard(
    bytes: &bytes::Bytes,
    HeaderNotes { checksums, scalars }: &mut HeaderNotes,
) -> Result<Vec<(String, Result<Tensor>)>> {
    let mut reader = Reader::at(bytes, 0);
    let length = reader.size()?;
    ensure!(length <= MAX_HEADER_BYTES && bytes.get(8) == Some(&b'{'), "is not a safetensors file");
    let header: Header = serde_json::from_slice(reader.take(length)?)
        .map_err(|error| invalid!("its header is damaged ({error})"))?;
    let start = reader.position;
    let actual = bytes.len();
    let expected = start.saturating_add(header.data_len());
    let problem = if actual < expected { "cut short" } else { "too long" };
    ensure!(actual == expected, "the file is {problem}: expected {expected} bytes, found {actual}");

    let recorded = header.metadata().iter().flatten();
    checksums.extend(
        recorded.filter_map(|(key, crc)| Some((key.strip_prefix(CHECKSUM_PREFIX)?.to_owned(), crc.clone()))),
    );
    checksums.sort();

    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let encoding = match info.dtype {
            Dtype::F32 => Ok(Encoding::F32),
            Dtype::F16 => Ok(Encoding::F16),
            Dtype::BF16 => Ok(Encoding::Bf16),
            Dtype::F8_E4M3 => Ok(Encoding::E4M3),
            Dtype::F8_E8M0 => Ok(Encoding::E8M0),
            Dtype::U8 => Ok(Encoding::U8),
            Dtype::I8 => Ok(Encoding::I8),
            Dtype::I32 => Ok(Encoding::I32),
            Dtype::I64 => Ok(Encoding::I64),
            other => Err(invalid!("its type {other} is not supported; use the F32, F16 or BF16 release")),
        };
        let offset = (start + info.data_offsets.0) as u64;
        scalars.extend(info.shape.is_empty().then(|| name.clone()));
        let shape = if info.shape.is_empty() { vec![1] } else { info.shape.clone() };
        (name, encoding.and_then(|encoding| Tensor::within_file(encoding, shape, bytes, offset)))
    });
    Ok(tensors.collect())
}
