//! The draft block's own mixer of the four streams.
//!
//! llama.cpp has one place for such a mixer, which the model's takes, and fails on a tensor that it does
//! not know. So the draft block's goes into the metadata.

use denforge_formats::{Result, Source, Tensor, Value, ValueType, ensure, invalid};
use denforge_kernels::STREAMS;

use crate::params::Params;

pub const SOURCE_PREFIX: &str = "mtp.0.hc_head_";
const PARTS: [&str; 3] = ["fn", "base", "scale"];

/// A tensor for each of [`PARTS`].
pub struct DraftMixer(Vec<Tensor>);

fn key_of(part: &str) -> String {
    format!("denforge.draft_hc_{part}")
}

impl DraftMixer {
    /// Other writers' files have none.
    pub fn read(params: &mut Params) -> Result<Option<Self>> {
        if params.is_file() && PARTS.iter().all(|part| params.keys.value(&key_of(part)).is_none()) {
            return Ok(None);
        }
        let shapes = [vec![STREAMS, STREAMS * params.outline.width], vec![STREAMS], vec![1]];
        let tensors = PARTS.into_iter().zip(shapes).map(|(part, shape)| read_part(params, part, shape));
        Ok(Some(Self(tensors.collect::<Result<_>>()?)))
    }
}

fn read_part(params: &mut Params, part: &str, shape: Vec<usize>) -> Result<Tensor> {
    let key = key_of(part);
    let name = if params.is_file() { params.keys.full(&key) } else { format!("{SOURCE_PREFIX}{part}") };
    let values = match params.checkpoint() {
        Some(checkpoint) => {
            let tensor = checkpoint.load(&name)?;
            ensure!(tensor.encoding().is_float(), "{name} cannot be of the type {}", tensor.encoding());
            tensor.to_f32()
        }
        None => params.keys.get(&key)?.ok_or_else(|| params.keys.missing(&key))?,
    };
    let expected: usize = shape.iter().product();
    ensure!(values.len() == expected, "{name} has {} values, and must have {expected}", values.len());
    ensure!(values.iter().all(|value| value.is_finite()), "{name} is not finite; get an intact copy");
    params.write_for_drafts(&key, Value::array(ValueType::F32, values.iter().copied()));
    Tensor::from_f32(shape, &values)
}

/// Stands in for the model's own mixer.
impl Source for DraftMixer {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        let index = PARTS.iter().position(|part| name == format!("output_hc_{part}.weight"));
        index.map(|index| self.0[index].clone()).ok_or_else(|| invalid!("the tensor {name} is missing"))
    }
}
