//! What an architecture provides, and the macro that gathers them into one type.

use denforge_formats::safetensors::Shards;
use denforge_formats::{Container, Metadata, Result, Source};
use denforge_kernels::Backend;

use crate::config::Config;
use crate::{Stage, TensorSpec};

#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    pub vocabulary: usize,
    /// The longest sequence that the model was trained for.
    pub context: usize,
    /// Values for each token that pass from stage to stage.
    pub stream_width: usize,
    /// Values that each token adds to a sequence's state, over all stages.
    pub state_per_token: usize,
}

pub trait Arch: Sync {
    fn dimensions(&self) -> Dimensions;
    /// The hyperparameters under their GGUF keys. Models that compute the same give the same keys.
    fn metadata(&self) -> Metadata;
    /// Every tensor, in the order of the stages.
    fn tensors(&self) -> Vec<TensorSpec>;
    /// The first stage embeds tokens and the last gives logits.
    fn stage_names(&self) -> Vec<String>;
    /// Why a checkpoint's tensor that is not in the table may be left out.
    fn drop_rule(&self, source_name: &str) -> Option<&'static str>;
}

/// The half of an architecture that cannot be behind `dyn`.
pub(crate) trait Build: Arch + Sized {
    const GGUF_NAME: &str;
    /// Its `architectures` and `model_type` values in config.json.
    const CONFIG_NAMES: &[&str];

    fn from_checkpoint(config: Config, shards: &Shards) -> Result<Self>;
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
                let name = config::Config::new(config).architecture_name()?;
                $(if $module::$name::CONFIG_NAMES.contains(&name) {
                    return Ok($module::$name::GGUF_NAME);
                })*
                bail!("the architecture {name} is not supported; use one of {}", [$($module::$name::CONFIG_NAMES[0]),*].join(", "))
            }

            pub fn from_checkpoint(config: &serde_json::Value, shards: &Shards) -> Result<Self> {
                let (name, config) = (Self::recognise(config)?, config::Config::new(config));
                $(if name == $module::$name::GGUF_NAME {
                    return $module::$name::from_checkpoint(config, shards).map(Variant::$name).map(Self);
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
