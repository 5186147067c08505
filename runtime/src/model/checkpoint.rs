//! What only a checkpoint has: a config, perhaps an adapter, and perhaps towers.

use std::collections::HashSet;
use std::path::Path;

use denforge_archs::{ADAPTER_CONFIG_FILE, Adapter, Architecture, Checkpoint, Projector, TensorSpec};
use denforge_formats::safetensors::Shards;
use denforge_formats::{Context, Encoding, Result, bail, file, invalid};

use super::{Model, Storage};
use crate::precision::Precision;
use crate::tokenizer::{Folders, LibraryTokenizer};

impl Model {
    /// As [`Self::open`], for a checkpoint with an adapter merged into it.
    pub fn open_adapted(base: &Path, adapter: &Path) -> Result<Self> {
        let model = Self::from_checkpoint(base, Some(adapter))?;
        let folders = Folders { own: adapter.to_owned(), base: Some(base.to_owned()) };
        Ok(Self {
            path: adapter.to_owned(),
            base: Some(base.to_owned()),
            tokenizer_folders: folders,
            ..model
        })
    }

    pub(super) fn from_checkpoint(folder: &Path, adapter_folder: Option<&Path>) -> Result<Self> {
        let config_path = folder.join("config.json");
        if !file::is_present(&config_path) {
            let has = |name| file::is_present(&folder.join(name));
            // These say more about what the folder is.
            if has(ADAPTER_CONFIG_FILE) || has("params.json") {
                Shards::open(folder)?;
            }
            bail!("{}: has no config.json; name the folder of a Hugging Face checkpoint", folder.display());
        }
        let mut config = file::read_json(&config_path)?;
        Architecture::recognise(&config).within(config_path.display())?;
        let shards = Shards::open(folder)?;
        let mut files = shards.files.clone();
        let adapter = adapter_folder.map(Adapter::open).transpose()?;
        files.extend(adapter.iter().flat_map(|adapter| adapter.shards.files.clone()));
        files.extend(adapter_folder.map(|folder| folder.join(ADAPTER_CONFIG_FILE)));

        let mut checkpoint = Architecture::checkpoint(&config, shards).within(config_path.display())?;
        checkpoint.complete_tie(&config).within(config_path.display())?;
        adapter.map(|adapter| adapter.apply(&mut checkpoint, &mut config)).transpose()?;
        if Architecture::needs_token_map(&config) {
            checkpoint.token_map = Some(LibraryTokenizer::from_checkpoint(&Folders::one(folder))?.classes()?);
        }
        let arch = Architecture::from_checkpoint(&config, &checkpoint).within(config_path.display())?;
        let dropped = account_for_tensors(&arch, &checkpoint)
            .within(folder.display())
            .remedy("check that config.json belongs to these weights and that no shard is missing")?;
        let storage = Storage::Checkpoint { checkpoint, config, files };
        Ok(Self { dropped, ..Self::new(folder, arch, storage) })
    }

    /// With its config.
    pub fn checkpoint(&self) -> Option<(&Checkpoint, &serde_json::Value)> {
        match &self.storage {
            Storage::Checkpoint { checkpoint, config, .. } => Some((checkpoint, config)),
            Storage::File(_) => None,
        }
    }

    /// config.json, with an adapter's changes.
    pub fn config(&self) -> Option<&serde_json::Value> {
        Some(self.checkpoint()?.1)
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.checkpoint()?.0.adapter.as_deref()
    }

    /// The base's type, if an adapter is merged into this tensor.
    pub fn type_before_merging(&self, spec: &TensorSpec) -> Option<Encoding> {
        spec.type_before_merging(self.checkpoint()?.0)
    }

    /// What a tensor of this type holds, which for a checkpoint's integers is less than the type would.
    pub(crate) fn precision(
        &self,
        spec: &TensorSpec,
        encoding: Encoding,
        has_tensor_scale: bool,
    ) -> Precision {
        let integers = self.checkpoint().and_then(|(checkpoint, _)| spec.integer_width_in(checkpoint));
        integers.map_or_else(|| Precision::of(encoding, has_tensor_scale), Precision::of_integers)
    }

    /// The folders of a checkpoint: an adapter's first, and then its base's.
    pub fn folders(&self) -> Vec<&Path> {
        [&self.path].into_iter().chain(&self.base).map(|path| path.as_path()).collect()
    }

    /// What an `mmproj` file for this model holds, if it has towers.
    pub fn projector(&self) -> Result<Option<Projector<'_>>> {
        let Some((checkpoint, config)) = self.checkpoint() else { return Ok(None) };
        let token_id = |text: &str| {
            let tokens: Vec<&str> = self.vocabulary()?.require("tokenizer.ggml.tokens")?;
            Ok(tokens.iter().position(|&token| token == text))
        };
        Projector::of(config, checkpoint, &self.folders(), &token_id).within(self.path.display())
    }
}

/// Every tensor of a checkpoint is either in the table or dropped by a rule. Returns the dropped ones.
fn account_for_tensors(arch: &Architecture, checkpoint: &Checkpoint) -> Result<Vec<(String, &'static str)>> {
    let specs = arch.tensors();
    specs.iter().try_for_each(|spec| spec.info_in(checkpoint).map(drop))?;
    let used: HashSet<String> = specs.iter().flat_map(|spec| spec.source_names(checkpoint)).collect();
    let rule = |name: &str, stored: &str| match arch.drop_rule(name).or(Checkpoint::drop_rule(name)) {
        Some(rule) => Ok((stored.to_owned(), rule)),
        None if checkpoint.is_empty_bias(name) => Ok((stored.to_owned(), "it is all zeros")),
        None => Err(invalid!("the tensor {stored} has no place in the model that the config describes")),
    };
    let unused = checkpoint.names().filter(|(name, _)| !used.contains(*name));
    unused.map(|(name, stored)| rule(name, stored)).collect()
}
