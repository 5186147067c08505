//! The draft block's own mixer of the four streams.
//!
//! llama.cpp has one place for such a mixer, which the model's takes, and fails on a tensor that it does
//! not know. So the draft block's goes into the metadata.

use denforge_formats::{Result, Source, Tensor, Value, ValueType, ensure, invalid};
use denforge_kernels::STREAMS;

use crate::Checkpoint;
use crate::keys::{KeyWriter, Keys};

pub const SOURCE_PREFIX: &str = "mtp.0.hc_head_";
const KEY_PREFIX: &str = "denforge.draft_hc_";
const PARTS: [&str; 3] = ["fn", "base", "scale"];

/// A tensor for each of [`PARTS`].
pub struct Mixer(Vec<Tensor>);

impl Mixer {
    fn new(width: usize, read: impl Fn(&str) -> Result<(String, Vec<f32>)>) -> Result<Self> {
        let tensor = |(part, shape): (&str, Vec<usize>)| {
            let ((name, values), expected) = (read(part)?, shape.iter().product::<usize>());
            ensure!(values.len() == expected, "{name} has {} values, and must have {expected}", values.len());
            ensure!(values.iter().all(|value| value.is_finite()), "{name} is not finite; get an intact copy");
            Tensor::from_f32(shape, &values)
        };
        let shapes = [vec![STREAMS, STREAMS * width], vec![STREAMS], vec![1]];
        PARTS.into_iter().zip(shapes).map(tensor).collect::<Result<_>>().map(Self)
    }

    pub fn from_checkpoint(checkpoint: &Checkpoint, width: usize) -> Result<Self> {
        Self::new(width, |part| {
            let name = format!("{SOURCE_PREFIX}{part}");
            let tensor = checkpoint.load(&name)?;
            ensure!(tensor.encoding().is_float(), "{name} cannot be of the type {}", tensor.encoding());
            Ok((name, tensor.to_f32()))
        })
    }

    pub fn from_keys(keys: Keys, width: usize) -> Result<Option<Self>> {
        let key = |part: &str| format!("{KEY_PREFIX}{part}");
        let read = |part: &str| {
            Ok((keys.full(&key(part)), keys.get(&key(part))?.ok_or_else(|| keys.missing(&key(part)))?))
        };
        let is_there = PARTS.iter().any(|part| keys.metadata.value(&keys.full(&key(part))).is_some());
        is_there.then(|| Self::new(width, read)).transpose()
    }

    pub fn write_keys(&self, keys: &mut KeyWriter) {
        for (part, tensor) in PARTS.iter().zip(&self.0) {
            keys.set(&format!("{KEY_PREFIX}{part}"), Value::array(ValueType::F32, tensor.to_f32()));
        }
    }
}

/// Stands in for the model's own mixer.
impl Source for Mixer {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        let index = PARTS.iter().position(|part| name == format!("output_hc_{part}.weight"));
        index.map(|index| self.0[index].clone()).ok_or_else(|| invalid!("the tensor {name} is missing"))
    }
}
