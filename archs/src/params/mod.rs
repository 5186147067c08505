//! Hyperparameters. An architecture reads each one once, in code that serves checkpoints and files alike,
//! and what it reads becomes its GGUF keys, in that order.

mod keys;
mod long_rope;
mod outline;
mod overridden;
mod param;
mod rope;
mod sectioned_rope;
mod sliding;
mod table;
pub mod unread;
mod yarn;

use denforge_formats::{Metadata, Result, Value, ValueType, bail, ensure};

use crate::config::{self, Config};
use crate::family::Family;
use crate::tensors::{Checkpoint, Extras, Stored};
pub use keys::Keys;
pub use long_rope::LongRope;
pub use outline::*;
pub use overridden::overridden_settings;
pub use param::*;
pub use rope::*;
pub use sectioned_rope::SectionedRope;
pub use sliding::*;
pub use table::*;
pub use yarn::*;

pub struct Params<'a> {
    /// Empty for a file, so that refusals of options pass.
    pub config: Config<'a>,
    /// Likewise empty for a checkpoint.
    pub keys: Keys<'a>,
    pub stored: Stored<'a>,
    pub family: &'a Family,
    /// What the whole config says, of which `config` may become a part.
    pub is_tied_in_config: bool,
    pub outline: Outline,
    pub extras: Extras,
    pub export: GgufExport,
}

/// What a GGUF of the model says, and whether llama.cpp would compute it.
#[derive(Default)]
pub struct GgufExport {
    pub keys: Metadata,
    pub keys_with_drafts: Metadata,
    pub obstacle: Option<String>,
    pub ignored_window: Option<usize>,
}

impl<'a> Params<'a> {
    pub fn new(config: Config<'a>, keys: Keys<'a>, stored: Stored<'a>, family: &'a Family) -> Result<Self> {
        let mut export = GgufExport::default();
        export.keys.set("general.architecture", keys.architecture);
        export.keys_with_drafts = export.keys.clone();
        Ok(Self {
            config,
            keys,
            stored,
            family,
            is_tied_in_config: (family.ties_head)(config)?,
            outline: Outline::plain(),
            extras: Extras::default(),
            export,
        })
    }

    pub fn checkpoint(&self) -> Option<&'a Checkpoint> {
        match self.stored {
            Stored::Checkpoint(checkpoint) => Some(checkpoint),
            Stored::File(_) => None,
        }
    }

    pub fn is_file(&self) -> bool {
        self.checkpoint().is_none()
    }

    /// The value or its default. No key is written.
    pub fn find<T: Copy>(&self, param: Param<T>) -> Result<Option<T>> {
        if self.is_file() {
            Ok((param.from_keys)(self.keys, param.key)?.or(param.file_default))
        } else {
            Ok(self.config.first(param.spellings, param.from_config)?.or(param.config_default))
        }
    }

    /// As [`Self::find`], but it must be there.
    pub fn require<T: Copy>(&self, param: Param<T>) -> Result<T> {
        self.find(param)?.ok_or_else(|| match param.spellings {
            [spelling, ..] if !self.is_file() => config::missing(spelling),
            _ => self.keys.missing(param.key),
        })
    }

    /// Reads the value and writes its key.
    pub fn get<T: Copy + PartialEq>(&mut self, param: Param<T>) -> Result<T> {
        let value = self.require(param)?;
        Ok(self.set(param, value))
    }

    /// As [`Self::get`], where a checkpoint's value has to be worked out.
    pub fn derive<T: Copy + PartialEq>(
        &mut self,
        param: Param<T>,
        from_checkpoint: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let value = if self.is_file() { self.require(param) } else { from_checkpoint(self) }?;
        Ok(self.set(param, value))
    }

    /// As [`Self::get`], where only this value is implemented.
    pub fn fixed(&mut self, param: Param<usize>, implemented: usize) -> Result<usize> {
        let found = self.require(param.or(implemented))?;
        if found != implemented {
            let name = if self.is_file() { &self.keys.full(param.key) } else { param.spellings[0] };
            bail!("{name} = {found} is not implemented; use a model in which it is {implemented}");
        }
        Ok(self.set(param, implemented))
    }

    /// Writes the key, in its earlier place if it has one, and gives the value back.
    pub fn set<T: Copy + PartialEq>(&mut self, param: Param<T>, value: T) -> T {
        if !param.is_optional || param.file_default != Some(value) {
            self.write(param.key, (param.to_value)(value));
        }
        value
    }

    pub fn write(&mut self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        self.export.keys.set(self.keys.full(key), value.clone());
        self.write_for_drafts(key, value);
    }

    /// A key that only a file with the draft blocks has, or has with this value.
    pub fn write_for_drafts(&mut self, key: &str, value: impl Into<Value>) {
        self.export.keys_with_drafts.set(self.keys.full(key), value);
    }

    /// A list with an item for each layer, and then for each draft block.
    pub fn write_list<T: Into<Value> + Copy>(
        &mut self,
        key: &str,
        kind: ValueType,
        layers: &[T],
        drafts: &[T],
    ) {
        self.write(key, Value::array(kind, layers.iter().copied()));
        self.write_for_drafts(key, Value::array(kind, layers.iter().chain(drafts).copied()));
    }

    /// A size for each layer, or one number if it serves all.
    pub fn write_sizes(&mut self, key: &str, sizes: &[usize]) {
        let sizes: Vec<_> = sizes.iter().map(|&size| size as u32).collect();
        if sizes.iter().all(|&size| size == sizes[0]) {
            self.write(key, sizes[0]);
        } else {
            self.write_list(key, ValueType::U32, &sizes, &[]);
        }
    }

    /// A list of layers, which may be absent. `in_config` has the config's, which it calls `spelling`.
    pub fn layer_numbers(&mut self, key: &str, spelling: &str, in_config: Vec<usize>) -> Result<Vec<usize>> {
        let stored = self.keys.get::<Vec<u32>>(key)?;
        let layers =
            stored.map_or(in_config, |stored| stored.into_iter().map(|layer| layer as usize).collect());
        ensure!(
            layers.is_sorted_by(|a, b| a < b) && layers.last().is_none_or(|&last| last < self.outline.layers),
            "{} must list layers of the model in rising order; correct it",
            if self.is_file() { key } else { spelling }
        );
        if !layers.is_empty() {
            let numbers = Vec::from_iter(layers.iter().map(|&layer| layer as u32));
            self.write_list(key, ValueType::U32, &numbers, &[]);
        }
        Ok(layers)
    }

    /// Notes why llama.cpp would not compute this model. The first reason is the one reported.
    pub fn not_for_gguf(&mut self, applies: bool, reason: &str) {
        if applies && self.export.obstacle.is_none() {
            self.export.obstacle = Some(reason.to_owned());
        }
    }

    /// For an architecture in which llama.cpp does not fall back on the embedding.
    pub fn read_head_of_its_own(&mut self) {
        self.tie_head(self.is_tied_in_config);
        self.not_for_gguf(
            self.outline.tied,
            "its head is tied to the embedding, and llama.cpp would refuse to load it",
        );
    }
}
