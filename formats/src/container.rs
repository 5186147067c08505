//! A GGUF or `.den` file, opened and validated once.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use indexmap::IndexMap;

use crate::integrity::Checksum;
use crate::{
    Context, Encoding, Fault, Layout, Metadata, Result, Source, Tensor, bail, den, differential, ensure,
    file, gguf, invalid, shards,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContainerKind {
    Gguf,
    Den,
}

impl ContainerKind {
    /// The container that an output's extension asks for.
    pub fn for_output(path: &Path) -> Result<Self> {
        match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "gguf" => Ok(Self::Gguf),
            Some(extension) if extension == "den" => Ok(Self::Den),
            _ => {
                bail!("{}: the extension picks the container; end the name in .gguf or .den", path.display())
            }
        }
    }

    /// How this container lays out a number format.
    pub fn stores_as(self, encoding: Encoding) -> Encoding {
        match (self, encoding.canonical()) {
            (Self::Den, Encoding::NVFP4) => Encoding::Nvfp4(Layout::TilesS),
            (_, encoding) => encoding,
        }
    }
}

impl fmt::Display for ContainerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Gguf { "gguf" } else { "den" })
    }
}

pub struct Container {
    pub kind: ContainerKind,
    /// Whether it is a `.den` with no extension, as Den's own are.
    pub is_bare: bool,
    /// With those of its companion, its other shards or its parents.
    pub bytes: u64,
    /// Its shards in order, or itself and then its parents.
    pub files: Vec<PathBuf>,
    /// The first tensor of each shard after the first.
    pub shard_starts: Vec<String>,
    /// How many differential files lie between it and a whole one.
    pub depth: usize,
    pub metadata: Metadata,
    /// In file order. A `.scale` is part of its weight, not a tensor of its own.
    pub tensors: IndexMap<String, Tensor>,
    /// Parts of the header that no longer match their checksums.
    pub header_faults: Vec<Fault>,
    pub(crate) checksums: HashMap<String, Checksum>,
}

const REMEDY: &str = "download or convert the file again";

impl Container {
    /// Opens the whole model: with its other shards, its companion or its parent.
    pub fn open(path: &Path) -> Result<Self> {
        differential::open(path, 0)
    }

    /// As [`Self::open`], but a differential file is left as it is stored.
    pub fn open_unresolved(path: &Path) -> Result<Self> {
        let mut container = Self::listed(path)?;
        if container.kind == ContainerKind::Gguf {
            container = shards::join(path, container)?;
            gguf::complete(&mut container).within(path.display()).remedy(REMEDY)?;
        } else if container.is_bare {
            den::bare::merge_companion(path, &mut container)?;
        }
        Ok(container)
    }

    pub(crate) fn listed(path: &Path) -> Result<Self> {
        let bytes = file::map(path)?;
        let listed = Self::list(&bytes).within(path.display())?;
        crate::mapping::release(&bytes);
        Ok(Self { files: vec![path.to_owned()], ..listed })
    }

    /// One file's bytes, with no other file.
    pub fn parse(bytes: impl Into<Bytes>) -> Result<Self> {
        let mut container = Self::list(&bytes.into())?;
        if container.kind == ContainerKind::Gguf {
            gguf::complete(&mut container).remedy(REMEDY)?;
        }
        Ok(container)
    }

    /// Recognises the container by content.
    fn list(bytes: &Bytes) -> Result<Self> {
        let parsed = match bytes.get(..4) {
            Some(magic) if magic == gguf::MAGIC => gguf::read(bytes),
            Some(magic) if magic == den::MAGIC => den::read(bytes),
            _ => bail!("is neither GGUF nor .den; for a Hugging Face checkpoint, name its folder"),
        };
        parsed.and_then(Self::refuse_overlaps).remedy(REMEDY)
    }

    pub(crate) fn empty(kind: ContainerKind, file: &Bytes) -> Self {
        Self {
            kind,
            is_bare: false,
            bytes: file.len() as u64,
            files: Vec::new(),
            shard_starts: Vec::new(),
            depth: 0,
            metadata: Metadata::default(),
            tensors: IndexMap::new(),
            header_faults: Vec::new(),
            checksums: HashMap::new(),
        }
    }

    pub(crate) fn insert(&mut self, name: String, tensor: Result<Tensor>) -> Result<()> {
        let tensor = tensor.within(&name)?;
        ensure!(!self.tensors.contains_key(&name), "the tensor {name} appears twice");
        self.tensors.insert(name, tensor);
        Ok(())
    }

    fn refuse_overlaps(self) -> Result<Self> {
        let mut spans: Vec<_> =
            self.tensors.iter().map(|(name, tensor)| (tensor.data().as_ptr_range(), name)).collect();
        spans.sort_by_key(|(span, _)| span.start);
        if let Some(pair) = spans.windows(2).find(|pair| pair[0].0.end > pair[1].0.start) {
            bail!("the tensors {} and {} overlap", pair[0].1, pair[1].1);
        }
        Ok(self)
    }

    /// The tensors in slots that Den skips.
    pub fn unnamed(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str).filter(|name| self.is_bare && name.starts_with(den::UNNAMED))
    }

    /// Whether every tensor has a checksum, as in a file that denforge was the last to write.
    pub fn is_sealed(&self) -> bool {
        self.tensors.keys().all(|name| self.checksums.contains_key(name))
    }
}

impl Source for Container {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.tensors.get(name).cloned().ok_or_else(|| invalid!("the tensor {name} is missing"))
    }
}

/// The name under which GGUF stores a weight's tensor scale.
pub(crate) fn scale_name(weight: &str) -> String {
    format!("{}.scale", weight.strip_suffix(".weight").unwrap_or(weight))
}
