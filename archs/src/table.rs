//! One row of an architecture's tensor table.

use denforge_formats::safetensors::Shards;
use denforge_formats::{Result, Tensor, ensure, invalid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Embedding,
    Head,
    /// Linear layers of one stage with the same `group` read the same input. Groups run in order.
    Linear {
        group: usize,
    },
    /// Norms, biases and the like: always F32.
    Float,
}

/// Where a checkpoint has the tensor.
#[derive(Clone, Debug)]
pub enum Origin {
    Copied(String),
    /// transformers rotates the two halves of each head; GGUF interleaves them as adjacent pairs.
    InterleavedHeads {
        source: String,
        head_dim: usize,
    },
    /// Derived from the config.
    Computed(Vec<f32>),
}

#[derive(Clone, Debug)]
pub struct TensorSpec {
    /// The GGUF name.
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
    pub origin: Origin,
    /// The first stage that uses it.
    pub stage: usize,
    /// Whether llama.cpp applies a tensor scale to it.
    pub takes_scale: bool,
}

impl TensorSpec {
    pub fn source_name(&self) -> Option<&str> {
        match &self.origin {
            Origin::Copied(source) | Origin::InterleavedHeads { source, .. } => Some(source),
            Origin::Computed(_) => None,
        }
    }

    pub fn check_shape(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let (found, expected) = (tensor.shape(), &self.shape);
        ensure!(
            found == expected,
            "{name} has the shape {found:?} where the hyperparameters give {expected:?}"
        );
        Ok(())
    }

    /// The tensor as the checkpoint stores it, which costs no copy.
    pub fn stored_in(&self, shards: &Shards) -> Result<Tensor> {
        match &self.origin {
            Origin::Computed(values) => Tensor::from_f32(self.shape.clone(), values),
            Origin::Copied(source) | Origin::InterleavedHeads { source, .. } => {
                let tensor = shards.get(source)?.ok_or_else(|| invalid!("the tensor {source} is missing"))?;
                self.check_shape(source, tensor)?;
                Ok(tensor.clone())
            }
        }
    }

    /// The tensor in GGUF's conventions.
    pub fn load_from(&self, shards: &Shards) -> Result<Tensor> {
        let stored = self.stored_in(shards)?;
        Ok(match self.origin {
            Origin::InterleavedHeads { head_dim, .. } => stored.reordered(|row| {
                let within = row % head_dim;
                row - within + within / 2 + within % 2 * (head_dim / 2)
            }),
            _ => stored,
        })
    }
}
