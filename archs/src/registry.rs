//! What an architecture provides, and the macro that gathers them into one type.

use denforge_formats::{Container, Metadata, Result, Source};
use denforge_kernels::Backend;

use crate::config::Config;
use crate::{Checkpoint, DraftHead, Stage, TensorSpec};

#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    pub vocabulary: usize,
    /// The longest sequence that the model was trained for.
    pub context: usize,
    /// Values for each token that pass from stage to stage.
    pub stream_width: usize,
}

pub trait Arch: Sync {
    fn dimensions(&self) -> Dimensions;
    /// Values that a sequence of so many tokens keeps, over all stages.
    fn state_floats(&self, tokens: usize) -> usize;
    /// Whether it caches keys and values for each head, which is what a `KvFormat` applies to.
    fn caches_heads(&self) -> bool {
        true
    }
    /// The hyperparameters under their GGUF keys. Models that compute the same give the same keys.
    fn metadata(&self) -> Metadata;
    /// The same keys, counting the draft blocks that the file carries.
    fn file_metadata(&self) -> Metadata {
        self.metadata()
    }
    /// Why llama.cpp would not compute this model from a GGUF.
    fn gguf_obstacle(&self) -> Option<String> {
        None
    }
    /// Every tensor, in the order of the stages.
    fn tensors(&self) -> Vec<TensorSpec>;
    /// The first stage embeds tokens and the last gives logits.
    fn stage_names(&self) -> Vec<String>;
    /// Why a checkpoint's tensor that is not in the table may be left out.
    fn drop_rule(&self, source_name: &str) -> Option<&'static str>;
    /// Whether a file may hold this tensor, which is not in the table.
    fn tolerates(&self, _name: &str) -> bool {
        false
    }
}

/// The embedding, a stage for each of every block's `parts`, and the head.
pub(crate) fn stage_names(layers: usize, parts: &[&str]) -> Vec<String> {
    let blocks = (0..layers).flat_map(|layer| parts.iter().map(move |part| format!("blk.{layer}{part}")));
    ["token_embd".to_owned()].into_iter().chain(blocks).chain(["output".to_owned()]).collect()
}

/// The block that a stage belongs to, where each has two, and whether it is the block's first.
pub(crate) fn half_block(stage: usize, layers: usize) -> Option<(usize, bool)> {
    let half = stage.checked_sub(1).filter(|&half| half < 2 * layers)?;
    Some((half / 2, half.is_multiple_of(2)))
}

/// The half of an architecture that cannot be behind `dyn`.
pub(crate) trait Build: Arch + Sized {
    const GGUF_NAME: &str;
    /// What llama.cpp calls its models with experts, where that differs.
    const SPARSE_GGUF_NAME: &str = Self::GGUF_NAME;
    /// Its `architectures` and `model_type` values in config.json.
    const CONFIG_NAMES: &[&str];

    /// Whether a config that has none of those names is this architecture's all the same.
    fn claims_unnamed(_config: Config) -> bool {
        false
    }
    fn claims(config: Config) -> bool {
        matches!(config.architecture_name(), Ok(Some(name)) if Self::CONFIG_NAMES.contains(&name))
            || Self::claims_unnamed(config)
    }
    /// The table's spelling of a checkpoint's tensor name.
    fn respell(name: &str) -> String {
        name.to_owned()
    }
    fn from_checkpoint(config: Config, checkpoint: &Checkpoint) -> Result<Self>;
    fn from_container(container: &Container) -> Result<Self>;
    fn stage<B: Backend>(&self, index: usize, backend: &B, source: &dyn Source) -> Result<Box<dyn Stage<B>>>;
    /// Called only if the table has [draft](TensorSpec::DRAFT) tensors.
    fn draft_head<B: Backend>(&self, _backend: &B, _source: &dyn Source) -> Result<DraftHead<B>> {
        denforge_formats::bail!("its draft head cannot be run; use --draft-model")
    }
}

macro_rules! architectures {
    ($($module:ident::$name:ident,)*) => {
        use denforge_formats::{Container, Result, Source, bail, safetensors::Shards};
        use denforge_kernels::Backend;
        use registry::Build;

        $(mod $module;)*

        enum Variant {
            $($name($module::$name),)*
        }

        /// Any supported architecture, with its hyperparameters.
        pub struct Architecture(Variant);

        impl Architecture {
            /// The values of `general.architecture` that can be run.
            pub fn gguf_names() -> std::collections::BTreeSet<&'static str> {
                [$($module::$name::GGUF_NAME, $module::$name::SPARSE_GGUF_NAME),*].into()
            }

            /// Refuses an unknown architecture from the config alone, before any weights are fetched.
            pub fn recognise(config: &serde_json::Value) -> Result<&'static str> {
                let config = config::Config::new(config);
                let name = config.architecture_name()?;
                $(if $module::$name::claims(config) {
                    return Ok($module::$name::GGUF_NAME);
                })*
                let known = [$($module::$name::CONFIG_NAMES[0]),*].join(", ");
                match name {
                    Some(name) => bail!("the architecture {name} is not supported; use one of {known}"),
                    None => bail!("it names no architecture; add `architectures`, with one of {known}"),
                }
            }

            pub fn from_checkpoint(config: &serde_json::Value, shards: Shards) -> Result<(Self, Checkpoint)> {
                Self::recognise(config)?;
                let config = config::Config::new(config);
                checkpoint::check_storage(config)?;
                $(if $module::$name::claims(config) {
                    let checkpoint = Checkpoint::new(shards, $module::$name::respell)?;
                    return Ok((Self(Variant::$name($module::$name::from_checkpoint(config, &checkpoint)?)), checkpoint));
                })*
                unreachable!("recognise refuses a config that nothing claims")
            }

            pub fn from_container(container: &Container) -> Result<Self> {
                let name: &str = container.metadata.require("general.architecture")?;
                $(if [$module::$name::GGUF_NAME, $module::$name::SPARSE_GGUF_NAME].contains(&name) {
                    return $module::$name::from_container(container).map(Variant::$name).map(Self);
                })*
                bail!("the architecture {name} is not supported; use one of {}", Vec::from_iter(Self::gguf_names()).join(", "))
            }

            /// Loads one stage's weights from `source`.
            pub fn stage<B: Backend>(&self, index: usize, backend: &B, source: &dyn Source) -> Result<Box<dyn Stage<B>>> {
                match &self.0 {
                    $(Variant::$name(arch) => arch.stage(index, backend, source),)*
                }
            }

            pub fn draft_head<B: Backend>(&self, backend: &B, source: &dyn Source) -> Result<DraftHead<B>> {
                match &self.0 {
                    $(Variant::$name(arch) => arch.draft_head(backend, source),)*
                }
            }
        }

        impl std::ops::Deref for Architecture {
            type Target = dyn Arch;

            fn deref(&self) -> &Self::Target {
                match &self.0 {
                    $(Variant::$name(arch) => arch,)*
                }
            }
        }
    };
}
pub(crate) use architectures;
