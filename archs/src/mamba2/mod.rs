//! Mamba-2: a short convolution and a selective state-space scan in place of attention.

mod config;
mod forward;
mod tensors;

use denforge_formats::{Container, Metadata, Result, Source};
use denforge_kernels::Backend;

use crate::config::Config;
use crate::registry::{Build, stage_names};
use crate::{Arch, Checkpoint, Dimensions, Stage, TensorSpec};

/// The recurrence has no limit of its own; this is what llama.cpp's files say.
const CONTEXT: usize = 1 << 20;
const NO_STEP_LIMITS: [f32; 2] = [0.0, f32::INFINITY];

pub struct Mamba2 {
    layers: usize,
    width: usize,
    inner: usize,
    heads: usize,
    groups: usize,
    state_size: usize,
    taps: usize,
    vocabulary: usize,
    epsilon: f32,
    step_limits: [f32; 2],
    tied: bool,
    /// Whether the two projections have biases.
    biased: bool,
    /// A checkpoint without one gets zeros.
    convolution_bias: bool,
}

impl Mamba2 {
    /// What goes through the convolution: `v`, `B` and `C`.
    fn channels(&self) -> usize {
        self.inner + 2 * self.groups * self.state_size
    }
}

impl Arch for Mamba2 {
    fn dimensions(&self) -> Dimensions {
        Dimensions { vocabulary: self.vocabulary, context: CONTEXT, stream_width: self.width }
    }

    fn state_floats(&self, _: usize) -> usize {
        self.layers * (self.inner * self.state_size + self.taps * self.channels())
    }

    fn caches_heads(&self) -> bool {
        false
    }

    fn metadata(&self) -> Metadata {
        config::to_metadata(self)
    }

    fn gguf_obstacle(&self) -> Option<String> {
        let [low, high] = self.step_limits;
        if self.step_limits != NO_STEP_LIMITS {
            return Some(format!(
                "time_step_limit is [{low}, {high}], which llama.cpp would silently ignore"
            ));
        }
        self.biased.then(|| "use_bias is true, and llama.cpp has no place for those biases".to_owned())
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        tensors::table(self)
    }

    fn stage_names(&self) -> Vec<String> {
        stage_names(self.layers, &[""])
    }

    fn drop_rule(&self, name: &str) -> Option<&'static str> {
        (name == tensors::SOURCE_HEAD && self.tied).then_some("the head equals the embedding")
    }
}

impl Build for Mamba2 {
    const GGUF_NAME: &str = "mamba2";
    const CONFIG_NAMES: &[&str] = &["Mamba2ForCausalLM", "mamba2"];

    /// mamba_ssm's configs name no architecture.
    fn claims_unnamed(config: Config) -> bool {
        matches!(
            config.section("ssm_cfg").map(|mixer| mixer.map(|mixer| mixer.text("layer"))),
            Ok(Some(Ok(Some("Mamba2"))))
        )
    }

    fn respell(name: &str) -> String {
        name.strip_prefix("model.").unwrap_or(name).replace("backbone.embedding.", "backbone.embeddings.")
    }

    fn from_checkpoint(config: Config, checkpoint: &Checkpoint) -> Result<Self> {
        config::from_checkpoint(config, checkpoint)
    }

    fn from_container(container: &Container) -> Result<Self> {
        config::from_container(container)
    }

    fn stage<B: Backend>(&self, index: usize, backend: &B, source: &dyn Source) -> Result<Box<dyn Stage<B>>> {
        forward::stage(self, index, backend, source)
    }
}
