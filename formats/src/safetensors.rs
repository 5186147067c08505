//! The weights of a Hugging Face checkpoint: one file or shards under an index, safetensors or PyTorch.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use safetensors::{Dtype, tensor::Metadata as Header};

use crate::wire::Reader;
use crate::{Context, Encoding, Result, Tensor, bail, ensure, file, invalid, pytorch};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
const PYTORCH_FILE: &str = "pytorch_model.bin";
const PYTORCH_INDEX_FILE: &str = "pytorch_model.bin.index.json";
pub const MAX_HEADER_BYTES: usize = 100 << 20;

/// A checkpoint's weights, known by the one file that holds or lists them.
#[derive(Clone, Copy)]
pub struct WeightFiles(&'static str);

impl WeightFiles {
    /// As in transformers, safetensors wins over PyTorch, and a single file over an index.
    pub fn among(has: impl Fn(&str) -> bool) -> Option<Self> {
        [SINGLE_FILE, INDEX_FILE, PYTORCH_FILE, PYTORCH_INDEX_FILE]
            .into_iter()
            .find(|name| has(name))
            .map(Self)
    }

    pub fn is_pytorch(self) -> bool {
        self.0.starts_with(PYTORCH_FILE)
    }

    pub fn index(self) -> Option<&'static str> {
        self.0.ends_with(".json").then_some(self.0)
    }

    /// The names of the files that hold tensors. The index, if there is one, is read from `folder`.
    pub fn shards(self, folder: &Path) -> Result<BTreeSet<String>> {
        self.index().map_or_else(|| Ok([self.0.to_owned()].into()), |index| shard_names(&folder.join(index)))
    }
}

/// Every tensor of a checkpoint under its source name.
pub struct Shards {
    pub files: Vec<PathBuf>,
    weights: WeightFiles,
    /// A tensor that denforge cannot read is an error only for whoever asks for it.
    tensors: BTreeMap<String, (usize, Result<Tensor>)>,
}

impl Shards {
    /// Checks every header against its file.
    pub fn open(folder: &Path) -> Result<Self> {
        let Some(weights) = WeightFiles::among(|name| file::is_present(&folder.join(name))) else {
            bail!(
                "{}: has neither {SINGLE_FILE} nor {PYTORCH_FILE}, nor an index of shards; download the weights",
                folder.display()
            );
        };
        let files: Vec<_> = weights.shards(folder)?.iter().map(|name| folder.join(name)).collect();
        let mut tensors = BTreeMap::new();
        for (shard, path) in files.iter().enumerate() {
            let listed = if weights.is_pytorch() {
                pytorch::read_shard(&file::map(path)?).within(path.display())?
            } else {
                read_shard(&file::map(path)?).within(path.display()).remedy("download it again")?
            };
            for (name, tensor) in listed {
                if let Some((other, _)) = tensors.insert(name.clone(), (shard, tensor)) {
                    let (first, second) = (files[other].display(), path.display());
                    bail!("{name} is in both {first} and {second}; download the checkpoint again");
                }
            }
        }
        Ok(Self { files, weights, tensors })
    }

    /// `safetensors` or `pytorch`.
    pub fn format(&self) -> &'static str {
        if self.weights.is_pytorch() { "pytorch" } else { "safetensors" }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Result<Option<&Tensor>> {
        let Some((shard, tensor)) = self.tensors.get(name) else { return Ok(None) };
        tensor.as_ref().map(Some).map_err(Clone::clone).within(name).within(self.files[*shard].display())
    }
}

/// The shards that an index lists.
fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let json = file::read_json(index)?;
    let name = |value: &serde_json::Value| match value.as_str() {
        Some(name) if Path::new(name).file_name().is_some_and(|plain| plain == name) => Ok(name.to_owned()),
        _ => Err(invalid!("the shard {value} is not a file in the same folder")),
    };
    let map = json["weight_map"].as_object().filter(|map| !map.is_empty());
    map.ok_or_else(|| invalid!("has no weight_map"))
        .and_then(|map| map.values().map(name).collect())
        .within(index.display())
        .remedy("download it again")
}

fn read_shard(bytes: &bytes::Bytes) -> Result<Vec<(String, Result<Tensor>)>> {
    let mut reader = Reader::at(bytes, 0);
    let length = reader.size()?;
    ensure!(length <= MAX_HEADER_BYTES && bytes.get(8) == Some(&b'{'), "is not a safetensors file");
    let header: Header = serde_json::from_slice(reader.take(length)?)
        .map_err(|error| invalid!("its header is damaged ({error})"))?;
    let (start, actual) = (reader.position, bytes.len());
    let expected = start.saturating_add(header.data_len());
    let problem = if actual < expected { "cut short" } else { "too long" };
    ensure!(actual == expected, "the file is {problem}: expected {expected} bytes, found {actual}");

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
        // A scalar reads as a list of one.
        let shape = if info.shape.is_empty() { vec![1] } else { info.shape.clone() };
        (name, encoding.and_then(|encoding| Tensor::within_file(encoding, shape, bytes, offset)))
    });
    Ok(tensors.collect())
}
