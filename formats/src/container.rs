//! A GGUF or `.den` file, opened and validated once.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use indexmap::IndexMap;

use crate::integrity::{Checksum, check_tensor};
use crate::{Context, Encoding, Fault, Layout, Metadata, Result, Source, Tensor, bail, ensure, invalid};

/// Starts the name of a tensor in a slot that Den skips.
pub(crate) const UNNAMED: &str = "slot_";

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

impl Container {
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

    /// The tensors in slots that Den skips.
    pub fn unnamed(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str).filter(|name| self.is_bare && name.starts_with(UNNAMED))
    }

    /// Reads the whole file and checks its values and checksums.
    pub fn check(&self) -> Vec<Fault> {
        let faults = self.tensors.keys().filter_map(|name| self.check_one(name));
        self.header_faults.iter().cloned().chain(faults).collect()
    }

    pub fn check_one(&self, name: &str) -> Option<Fault> {
        check_tensor(name, self.tensors.get(name)?, self.checksums.get(name).copied())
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
