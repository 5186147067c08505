//! A checkpoint folder, a GGUF or a `.den`, behind one set of names.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use denforge_archs::{Architecture, Stage, TensorSpec};
use denforge_formats::safetensors::Shards;
use denforge_formats::{
    Container, Context, Encoding, Error, Metadata, Result, Source, Tensor, bail, check_values, ensure, file,
    invalid,
};
use denforge_kernels::Backend;
use rayon::prelude::*;

use crate::tokenizer::{self, Tokenizer};

enum Storage {
    Checkpoint { shards: Shards, config: serde_json::Value },
    File(Container),
}

pub struct Model {
    pub path: PathBuf,
    pub arch: Architecture,
    /// In the order of the stages.
    pub specs: Vec<TensorSpec>,
    /// Each source tensor that is left out, with the rule that allows it.
    pub dropped: Vec<(String, &'static str)>,
    by_name: HashMap<String, usize>,
    storage: Storage,
    /// A checkpoint's tokenizer in GGUF's form. Read on demand: raw logits need none.
    imported: OnceLock<Result<tokenizer::Imported>>,
}

impl Model {
    /// Checks that every tensor is there with its shape; the values are not read.
    pub fn open(path: &Path) -> Result<Self> {
        if path.metadata().map_err(|error| Error::reading(path, &error))?.is_dir() {
            return Self::from_checkpoint(path);
        }
        let container = Container::open(path)?;
        if let Some(fault) = container.header_faults.first() {
            bail!("{}: {fault}; download or convert the file again", path.display());
        }
        Self::from_container(path, container).within(path.display())
    }

    fn new(path: &Path, arch: Architecture, storage: Storage) -> Self {
        let specs = arch.tensors();
        let by_name = specs.iter().enumerate().map(|(index, spec)| (spec.name.clone(), index)).collect();
        Self {
            path: path.to_owned(),
            arch,
            specs,
            dropped: Vec::new(),
            by_name,
            storage,
            imported: OnceLock::new(),
        }
    }

    fn from_checkpoint(folder: &Path) -> Result<Self> {
        let config_path = folder.join("config.json");
        ensure!(
            file::is_present(&config_path),
            "{}: has no config.json; name the folder of a Hugging Face checkpoint",
            folder.display()
        );
        let config = file::read_json(&config_path)?;
        Architecture::recognise(&config).within(config_path.display())?;
        let shards = Shards::open(folder)?;
        let arch = Architecture::from_checkpoint(&config, &shards).within(config_path.display())?;
        let dropped = account_for_tensors(&arch, &shards)
            .within(folder.display())
            .remedy("check that config.json belongs to these weights and that no shard is missing")?;
        Ok(Self { dropped, ..Self::new(folder, arch, Storage::Checkpoint { shards, config }) })
    }

    /// Errors do not name the file.
    pub fn from_container(path: &Path, container: Container) -> Result<Self> {
        let model = Self::new(path, Architecture::from_container(&container)?, Storage::File(container));
        for spec in &model.specs {
            let (name, tensor) = (&spec.name, model.stored(spec)?);
            spec.check_shape(name, &tensor)?;
            let encoding = tensor.encoding();
            ensure!(
                !matches!(encoding, Encoding::Other(_)),
                "{name} is {encoding}, which denforge cannot decode; use an F32, F16, BF16, Q8_0 or NVFP4 file"
            );
            ensure!(
                spec.takes_scale || tensor.scales().is_empty(),
                "{name} has a tensor scale, which llama.cpp does not accept there"
            );
        }
        // llama.cpp loads activation scales and does not use them.
        if let Some(name) = model.extra_tensors().find(|name| !name.ends_with(".input_scale")) {
            bail!("the tensor {name} has no place in this architecture");
        }
        Ok(model)
    }

    pub fn container(&self) -> Option<&Container> {
        match &self.storage {
            Storage::File(container) => Some(container),
            Storage::Checkpoint { .. } => None,
        }
    }

    /// A file's tensors that the forward pass does not use.
    pub fn extra_tensors(&self) -> impl Iterator<Item = &str> {
        let names = self.container().into_iter().flat_map(|container| container.tensors.keys());
        names.map(String::as_str).filter(|name| self.spec(name).is_none())
    }

    pub fn spec(&self, name: &str) -> Option<&TensorSpec> {
        self.by_name.get(name).map(|&index| &self.specs[index])
    }

    /// The files that hold the weights.
    pub fn weight_files(&self) -> &[PathBuf] {
        match &self.storage {
            Storage::Checkpoint { shards, .. } => &shards.files,
            Storage::File(_) => std::slice::from_ref(&self.path),
        }
    }

    /// A tensor as it lies on disk: its type and shape are final, but its rows may be in another order.
    pub fn stored(&self, spec: &TensorSpec) -> Result<Tensor> {
        match &self.storage {
            Storage::Checkpoint { shards, .. } => spec.stored_in(shards),
            Storage::File(container) => container.tensor(&spec.name),
        }
    }

    pub fn parameters(&self) -> usize {
        self.specs.iter().map(|spec| spec.shape.iter().product::<usize>()).sum()
    }

    fn imported(&self, config: &serde_json::Value) -> Result<&tokenizer::Imported> {
        let import = || tokenizer::import(&self.path, config, self.arch.dimensions().vocabulary);
        self.imported.get_or_init(import).as_ref().map_err(Clone::clone)
    }

    /// Metadata that holds the tokenizer's keys, among others.
    pub fn vocabulary(&self) -> Result<&Metadata> {
        match &self.storage {
            Storage::Checkpoint { config, .. } => Ok(&self.imported(config)?.metadata),
            Storage::File(container) => Ok(&container.metadata),
        }
    }

    /// What GGUF cannot express of a checkpoint's tokenizer.
    pub fn tokenizer_warnings(&self) -> Result<&[String]> {
        match &self.storage {
            Storage::Checkpoint { config, .. } => Ok(&self.imported(config)?.warnings),
            Storage::File(_) => Ok(&[]),
        }
    }

    /// All that a file made from this model must carry.
    pub fn metadata(&self) -> Result<Metadata> {
        let mut metadata =
            if self.container().is_some() { Metadata::default() } else { self.arch.metadata() };
        metadata.extend(self.vocabulary()?.clone());
        Ok(metadata)
    }

    /// The tokenizer that a file's metadata describes, or would describe.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::new(self.vocabulary()?, self.arch.dimensions().vocabulary).within(self.path.display())
    }

    /// Reads every weight and refuses damage.
    pub fn check_values(&self) -> Result<()> {
        let fault = match &self.storage {
            Storage::File(container) => container.check().into_iter().next(),
            Storage::Checkpoint { shards, .. } => self.specs.par_iter().find_map_first(|spec| {
                check_values(spec.source_name().unwrap_or(&spec.name), &spec.stored_in(shards).ok()?)
            }),
        };
        fault.map_or(Ok(()), |fault| Err(invalid!("{}: {fault}; get an intact copy", self.path.display())))
    }

    pub fn stage<B: Backend>(&self, index: usize, backend: &B) -> Result<Box<dyn Stage<B>>> {
        self.arch.stage(index, backend, self).within(self.path.display())
    }
}

impl Source for Model {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        match &self.storage {
            Storage::File(container) => container.tensor(name),
            Storage::Checkpoint { shards, .. } => {
                self.spec(name).ok_or_else(|| invalid!("the tensor {name} is missing"))?.load_from(shards)
            }
        }
    }
}

/// Every tensor of a checkpoint is either in the table or dropped by a rule. Returns the dropped ones.
fn account_for_tensors(arch: &Architecture, shards: &Shards) -> Result<Vec<(String, &'static str)>> {
    let specs = arch.tensors();
    specs.iter().try_for_each(|spec| spec.stored_in(shards).map(drop))?;
    let used: HashSet<&str> = specs.iter().filter_map(TensorSpec::source_name).collect();
    let rule = |name: &str| match arch.drop_rule(name) {
        Some(rule) => Ok((name.to_owned(), rule)),
        None => Err(invalid!("the tensor {name} has no place in the model that the config describes")),
    };
    shards.names().filter(|name| !used.contains(name)).map(rule).collect()
}
