//! Channel scales that even out the activations of each group of 16, at the expense of the weights.

use std::collections::HashMap;

use denforge_archs::{Channels, TensorSpec};
use denforge_formats::{Encoding, Result};
use denforge_kernels::Backend;
use denforge_runtime::transform::{ChannelSteps, channel_count};
use denforge_runtime::{Model, Progress};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::survey::{self, Energies, Listener};
use crate::Choice;
use crate::tuning::Tuning;

#[derive(Serialize, Deserialize)]
pub struct Smoothing(pub ChannelSteps);

/// Some channels, with their tensors.
struct Fold<'a> {
    channels: &'a Channels,
    producer: &'a TensorSpec,
    /// The large matrices among the readers.
    matrices: Vec<&'a TensorSpec>,
}

impl<'a> Fold<'a> {
    fn all(model: &'a Model) -> impl Iterator<Item = Self> {
        let smoothed = model.arch.symmetries().channels.iter().filter(|channels| channels.is_smoothed);
        smoothed.filter_map(|channels| {
            let readers = channels.readers.iter().filter_map(|name| model.spec(name));
            let matrices = readers.filter(|spec| spec.input().is_some()).collect();
            let producer = model.spec(&channels.producer).filter(|spec| spec.stage != TensorSpec::DRAFT)?;
            Some(Self { channels, producer, matrices })
        })
    }

    /// It must help an NVFP4 matrix, and must not make a tensor be rounded that was to be copied.
    fn is_wanted(&self, choices: &HashMap<&str, &Choice>) -> bool {
        let readers = self.channels.readers.iter().filter_map(|name| choices.get(name.as_str()));
        let mut all = readers.clone().chain(choices.get(self.producer.name.as_str()));
        readers.clone().any(|choice| choice.target.encoding == Encoding::NVFP4)
            && all.all(|choice| {
                choice.target.encoding.is_float() || (choice.rounds() && !choice.repacks_mxfp4())
            })
    }

    /// Sums the columns of each channel.
    fn by_channel(&self, columns: &[f32]) -> Vec<f32> {
        let mut sums = vec![0.0; columns.len() / self.channels.repeats];
        for (column, value) in columns.iter().enumerate() {
            sums[self.channels.of_column(column)] += value;
        }
        sums
    }

    /// Of each column of the readers. Where experts have channels of their own, of one expert's.
    fn weight_energies(&self, model: &Model, part: usize) -> Result<Vec<f32>> {
        let mut row = vec![0.0; self.matrices[0].shape[self.matrices[0].shape.len() - 1]];
        let mut sums = row.clone();
        for spec in &self.matrices {
            let share = model.arch.share_of_tokens(spec) as f32;
            for part in if self.producer.is_routed() { part..part + 1 } else { 0..spec.parts() } {
                let matrix = model.part(spec, part)?;
                for index in 0..matrix.rows() {
                    matrix.decode_rows(index, &mut row);
                    sums.iter_mut().zip(&row).for_each(|(sum, weight)| *sum += share * weight * weight);
                }
                matrix.release();
            }
        }
        Ok(sums)
    }

    fn steps(&self, model: &Model, part: usize, inputs: &Energies) -> Result<Vec<f32>> {
        let floor = if self.producer.is_routed() {
            Tuning::EXPERT_CHANNEL_FLOOR + Tuning::PRIOR_TOKENS / (1 + inputs.tokens) as f32
        } else {
            Tuning::CHANNEL_FLOOR
        };
        let inputs = octaves(&self.by_channel(&inputs.sums), floor);
        let weights = octaves(&self.by_channel(&self.weight_energies(model, part)?), Tuning::CHANNEL_FLOOR);
        let octaves = inputs
            .iter()
            .zip(weights)
            .map(|(input, weight)| Tuning::INPUT_POWER * input - Tuning::WEIGHT_POWER * weight);
        Ok(octaves.map(|octaves| ChannelSteps::PER_OCTAVE * octaves).collect())
    }
}

/// Logarithms around their mean. Energies that say nothing give zeros.
fn octaves(energies: &[f32], floor: f32) -> Vec<f32> {
    let count = energies.len() as f32;
    let mean = energies.iter().sum::<f32>() / count;
    if !mean.is_normal() {
        return vec![0.0; energies.len()];
    }
    let logs: Vec<f32> = energies.iter().map(|energy| (energy / mean + floor).log2()).collect();
    let centre = logs.iter().sum::<f32>() / count;
    logs.iter().map(|log| log - centre).collect()
}

fn by_name(choices: &[Choice]) -> HashMap<&str, &Choice> {
    choices.iter().map(|choice| (choice.target.name.as_str(), choice)).collect()
}

impl Smoothing {
    /// Scales of one, wherever [`Self::measure`] would find some. Their record is as long.
    pub fn unmeasured(model: &Model, choices: &[Choice]) -> Self {
        let choices = by_name(choices);
        let mut all = ChannelSteps::default();
        for Fold { channels, producer, .. } in Fold::all(model).filter(|fold| fold.is_wanted(&choices)) {
            all.insert(
                &producer.name,
                std::iter::repeat_n(0.0, producer.parts() * channel_count(model, channels)),
            );
        }
        Self(all)
    }

    /// `choices` has one for each of the model's specs.
    pub fn measure<B: Backend>(
        backend: &B,
        model: &Model,
        choices: &[Choice],
        progress: &dyn Progress,
    ) -> Result<Self> {
        let choices = by_name(choices);
        let folds: Vec<Fold> = Fold::all(model).filter(|fold| fold.is_wanted(&choices)).collect();
        let mut listeners: Vec<Listener> =
            folds.iter().map(|fold| Listener::new(fold.matrices[0], fold.producer.parts())).collect();
        survey::run(backend, model, &mut listeners, progress)?;
        let steps = folds.par_iter().zip(&listeners).map(|(fold, listener)| {
            let parts =
                listener.energies.iter().enumerate().map(|(part, inputs)| fold.steps(model, part, inputs));
            parts.collect::<Result<Vec<_>>>()
        });
        let mut all = ChannelSteps::default();
        for (fold, parts) in folds.iter().zip(steps.collect::<Result<Vec<_>>>()?) {
            all.insert(&fold.producer.name, parts.concat());
        }
        Ok(Self(all))
    }

    /// The same model, with the scales folded into its tensors.
    pub fn apply(&self, model: Model, choices: &[Choice]) -> Result<Model> {
        let mut transform = self.0.transform(&model, &model)?;
        let searched = choices.iter().filter(|choice| choice.is_searched());
        searched.for_each(|choice| transform.hold_coarsely(&choice.target.name));
        Ok(transform.applied_to(model))
    }
}
