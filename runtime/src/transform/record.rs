//! The channel scales that denforge folds in, in the form in which its files record them.

use std::collections::BTreeMap;

use denforge_archs::{Side, TensorSpec};
use denforge_formats::{Metadata, Result, Value, ValueType, file};
use half::bf16;
use serde::{Deserialize, Serialize};

use super::{Transform, channel_count, side_of_producer};
use crate::Model;

const TENSORS_KEY: &str = "denforge.transform.tensors";
const STEPS_KEY: &str = "denforge.transform.steps";
/// Stands for a step of zero. The steps then span the characters from `(` to `x`.
const ZERO: u8 = b'P';

/// By the name of the producer: the logarithms of its channels' scales, part after part, a character each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChannelSteps(BTreeMap<String, String>);

/// Moves each scale so that the norm's weight is exact in BF16, in which vLLM holds it.
fn fit_to_norm(source: &Model, norm: &TensorSpec, scales: &mut [f32]) -> Result<()> {
    let offset = norm.saved_offset();
    for (scale, weight) in scales.iter_mut().zip(source.part(norm, 0)?.to_f32()) {
        let fitted = weight / (bf16::from_f32(weight / *scale - offset).to_f32() + offset);
        *scale = if fitted.is_normal() { fitted } else { 1.0 };
    }
    Ok(())
}

impl ChannelSteps {
    pub const PER_OCTAVE: f32 = 8.0;
    const MOST: f32 = 5.0 * Self::PER_OCTAVE;
    /// Where an export has them.
    pub const FILE: &str = "denforge_transform.json";

    pub fn insert(&mut self, producer: &str, steps: impl IntoIterator<Item = f32>) {
        let letter =
            |steps: f32| ZERO.wrapping_add_signed(steps.round().clamp(-Self::MOST, Self::MOST) as i8);
        self.0.insert(producer.to_owned(), steps.into_iter().map(letter).map(char::from).collect());
    }

    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.0.retain(|producer, _| keeps(producer));
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn write(&self, metadata: &mut Metadata) {
        if !self.is_empty() {
            metadata.set(TENSORS_KEY, Value::array(ValueType::String, self.0.keys().cloned()));
            metadata.set(STEPS_KEY, Value::array(ValueType::String, self.0.values().cloned()));
        }
    }

    /// Nothing, if there is no record that can be read. The scales can then still be recovered.
    pub fn read(metadata: &Metadata) -> Self {
        let [tensors, steps] =
            [TENSORS_KEY, STEPS_KEY].map(|key| metadata.require::<Vec<&str>>(key).unwrap_or_default());
        Self(
            tensors
                .into_iter()
                .zip(steps)
                .map(|(tensor, steps)| (tensor.to_owned(), steps.to_owned()))
                .collect(),
        )
    }

    pub(crate) fn of(model: &Model) -> Self {
        let of_export = || serde_json::from_value(file::read_json(&model.path.join(Self::FILE)).ok()?).ok();
        model.container().map(|file| Self::read(&file.metadata)).or_else(of_export).unwrap_or_default()
    }

    /// `model` has the tensors that are to result. A list that does not fit its tensor is left out.
    pub fn transform(&self, source: &Model, model: &Model) -> Result<Transform> {
        let mut transform = Transform::default();
        for channels in &model.arch.symmetries().channels {
            let Some((steps, producer)) = self.0.get(&channels.producer).zip(source.spec(&channels.producer))
            else {
                continue;
            };
            let count = channel_count(model, channels);
            if steps.len() != count * producer.parts() {
                continue;
            }
            let scale = |&letter: &u8| ((f32::from(letter) - f32::from(ZERO)) / Self::PER_OCTAVE).exp2();
            let parts = steps.as_bytes().chunks(count);
            let mut scales: Vec<Vec<f32>> = parts.map(|steps| steps.iter().map(scale).collect()).collect();
            if side_of_producer(model, channels) == Side::Columns {
                fit_to_norm(source, producer, &mut scales[0])?;
            }
            transform.scale(model, channels, scales);
        }
        Ok(transform)
    }
}

impl Transform {
    /// What a file says that it did to its source. Nothing, if it has no record or the source has the same.
    pub fn recorded_in(file: &Model, source: &Model) -> Result<Self> {
        let steps = ChannelSteps::of(file);
        if steps == ChannelSteps::of(source) { Ok(Self::default()) } else { steps.transform(source, file) }
    }
}
