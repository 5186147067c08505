//! What an architecture provides, and the macro that gathers them into one type.

use denforge_formats::{Container, Metadata, Result, Source};
use denforge_kernels::Backend;

use crate::config::Config;
use crate::{Checkpoint, Stage, TensorSpec};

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

/// The half of an architecture that cannot be behind `dyn`.
pub(crate) trait Build: Arch + Sized {
    const GGUF_NAME: &str;
    /// Its `architectures` and `model_type` values in config.json.
    const CONFIG_NAMES: &[&str];

    /// Whether a config that has none of those names is this architecture's all the same.
    fn claims_unnamed(_config: Config) -> bool {
        false
    }
    /// The table's spelling of a checkpoint's tensor name.
    fn respell(name: &str) -> String {
        name.to_owned()
    }
    fn from_checkpoint(config: Config, checkpoint: &Checkpoint) -> Result<Self>;
    fn from_container(container: &Container) -> Result<Self>;
    fn stage<B: Backend>(&self, index: usize, backend: &B, source: &dyn Source) -> Result<Box<dyn Stage<B>>>;
}

macro_rules! architectures {
    ($($module:ident::$name:ident,)*) => {
        use denforge_formats::{Container, Result, Source, bail, safetensors::Shards};
        use denforge_kernels::Backend;
        use registry::Build;

        enum Variant {
            $($name($module::$name),)*
        }

        /// Any supported architecture, with its hyperparameters.
        pub struct Architecture(Variant);

        impl Architecture {
            /// The values of `general.architecture` that can be run.
            pub const GGUF_NAMES: &[&str] = &[$($module::$name::GGUF_NAME),*];

            /// Refuses an unknown architecture from the config alone, before any weights are fetched.
            pub fn recognise(config: &serde_json::Value) -> Result<&'static str> {
                let config = config::Config::new(config);
                let name = config.architecture_name()?;
                $(if name.is_some_and(|name| $module::$name::CONFIG_NAMES.contains(&name)) || $module::$name::claims_unnamed(config) {
                    return Ok($module::$name::GGUF_NAME);
                })*
                let known = [$($module::$name::CONFIG_NAMES[0]),*].join(", ");
                match name {
                    Some(name) => bail!("the architecture {name} is not supported; use one of {known}"),
                    None => bail!("it names no architecture; add `architectures`, with one of {known}"),
                }
            }

            pub fn from_checkpoint(config: &serde_json::Value, shards: Shards) -> Result<(Self, Checkpoint)> {
                let (name, config) = (Self::recognise(config)?, config::Config::new(config));
                checkpoint::check_storage(config)?;
                $(if name == $module::$name::GGUF_NAME {
                    let checkpoint = Checkpoint::new(shards, $module::$name::respell)?;
                    return Ok((Self(Variant::$name($module::$name::from_checkpoint(config, &checkpoint)?)), checkpoint));
                })*
                unreachable!("recognise returns a registered name")
            }

            pub fn from_container(container: &Container) -> Result<Self> {
                let name: &str = container.metadata.require("general.architecture")?;
                $(if name == $module::$name::GGUF_NAME {
                    return $module::$name::from_container(container).map(Variant::$name).map(Self);
                })*
                bail!("the architecture {name} is not supported; use one of {}", Self::GGUF_NAMES.join(", "))
            }

            /// Loads one stage's weights from `source`.
            pub fn stage<B: Backend>(&self, index: usize, backend: &B, source: &dyn Source) -> Result<Box<dyn Stage<B>>> {
                match &self.0 {
                    $(Variant::$name(arch) => arch.stage(index, backend, source),)*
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
