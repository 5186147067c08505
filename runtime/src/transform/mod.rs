//! Changes to a model's tensors that leave what it computes unchanged.
//!
//! A transform can only be built from the [symmetries](denforge_archs::Symmetries) that the layers declare, so
//! every transform is harmless, wherever its numbers came from. Calibration applies one before it rounds, and
//! the gate applies one before it compares.

mod edit;
mod record;
mod recovery;
mod rotation;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use denforge_archs::{Channels, Order, Side, Stream, bias_of};
use denforge_formats::{Result, Tensor};

use crate::Model;
use edit::Step;
pub(crate) use edit::{Edit, Kind};
pub use record::ChannelSteps;
pub(crate) use recovery::Recovered;
pub use rotation::{Fit, Rotation};
pub(crate) use rotation::{matrix, product};

/// Methods take a model with the tensors that are to result, which may have a head that the source ties.
#[derive(Clone, Default)]
pub struct Transform {
    /// By the tensor's name.
    edits: HashMap<String, Edit>,
}

/// The length of a tensor along one side.
fn length(model: &Model, name: &str, side: Side) -> Option<usize> {
    let spec = model.spec(name)?;
    let columns = spec.shape[spec.shape.len() - 1];
    Some(match side {
        Side::Parts => spec.parts(),
        Side::Rows => spec.shape.iter().product::<usize>() / columns / spec.parts(),
        Side::Columns => columns,
    })
}

/// A norm's weight is a row, even where it is stored as several.
fn side_of_producer(model: &Model, channels: &Channels) -> Side {
    let is_matrix = model.spec(&channels.producer).is_some_and(|spec| spec.input().is_some());
    if is_matrix { Side::Rows } else { Side::Columns }
}

/// How many channels there are, in each of the producer's parts.
pub fn channel_count(model: &Model, channels: &Channels) -> usize {
    match side_of_producer(model, channels) {
        Side::Rows => length(model, &channels.producer, Side::Rows).unwrap_or(0),
        _ => model.spec(&channels.producer).map_or(0, |spec| spec.shape.iter().product()),
    }
}

fn is_permutation(origins: &[usize]) -> bool {
    let distinct: BTreeSet<&usize> = origins.iter().filter(|&&origin| origin < origins.len()).collect();
    distinct.len() == origins.len()
}

impl Transform {
    fn push(&mut self, model: &Model, name: &str, side: Side, step: Step, kind: Kind) {
        if model.spec(name).is_none() {
            return;
        }
        if side == Side::Rows {
            self.push(model, &bias_of(name), Side::Columns, step.clone(), kind);
        }
        let edit = self.edits.entry(name.to_owned()).or_default();
        edit.steps.push((side, step));
        edit.kinds.insert(kind);
    }

    /// Divides the producer's channels by these scales, a list for each of its parts, and multiplies the
    /// readers'. A scale that has no inverse counts as one.
    pub fn scale(&mut self, model: &Model, channels: &Channels, mut scales: Vec<Vec<f32>>) {
        for scales in &mut scales {
            let is_invertible = |scale: f32| scale.is_normal() && scale.recip().is_normal();
            scales.iter_mut().filter(|scale| !is_invertible(**scale)).for_each(|scale| *scale = 1.0);
            for run in scales.chunks_mut(channels.run) {
                channels.pairs.iter().for_each(|&[first, second]| run[second] = run[first]);
            }
        }
        let inverses = scales.iter().map(|scales| scales.iter().map(|scale| scale.recip()).collect());
        let side = side_of_producer(model, channels);
        self.push(model, &channels.producer, side, Step::Scale(inverses.collect()), Kind::Scales);
        let spread = |scales: &Vec<f32>| {
            let places = 0..scales.len() * channels.repeats;
            places.map(|place| scales[channels.of_column(place)]).collect()
        };
        let step = Step::Scale(scales.iter().map(spread).collect());
        for (reader, side) in channels.sided_readers() {
            self.push(model, reader, side, step.clone(), Kind::Scales);
        }
    }

    /// Puts unit `origins[i]` in place `i`, by one list or one for each part. Does nothing unless every list
    /// has each unit once and keeps the groups together.
    pub fn reorder(&mut self, model: &Model, order: &Order, origins: &[Vec<usize>]) {
        let group = order.group;
        let stays_together = |units: &[usize]| units.iter().all(|unit| unit / group == units[0] / group);
        let is_legal = |origins: &Vec<usize>| {
            origins.len() == order.units
                && is_permutation(origins)
                && origins.chunks(group).all(stays_together)
        };
        if !origins.iter().all(is_legal) {
            return;
        }
        for member in &order.members {
            let Some(length) = length(model, &member.tensor, member.side) else { continue };
            let stride = if member.is_by_group { group } else { 1 };
            let run = length / (order.units / stride);
            let spread = |origins: &Vec<usize>| {
                (0..length).map(|place| origins[place / run * stride] / stride * run + place % run).collect()
            };
            let step = Step::Order(origins.iter().map(spread).collect());
            self.push(model, &member.tensor, member.side, step, Kind::Order);
        }
    }

    /// Takes one rotation for each head of values.
    pub fn rotate_heads(&mut self, model: &Model, heads: &Channels, rotations: &[Rotation]) {
        let own = Step::Rotate(rotations.to_vec());
        self.push(model, &heads.producer, Side::Rows, own, Kind::HeadRotation);
        let repeated = rotations.iter().flat_map(|rotation| vec![rotation.clone(); heads.repeats]);
        let step = Step::Rotate(repeated.collect());
        for reader in &heads.readers {
            self.push(model, reader, Side::Columns, step.clone(), Kind::HeadRotation);
        }
    }

    /// The transform of the residual stream by this rotation, after each norm's weight has moved into its
    /// readers. The inner error names a norm that cannot move, and whose weights are not all alike.
    pub fn of_stream(
        source: &Model,
        model: &Model,
        stream: &Stream,
        rotation: &Rotation,
    ) -> Result<Result<Self, String>> {
        let mut transform = Self::default();
        let kind = Kind::StreamRotation;
        if let Some((origins, signs)) = rotation.as_permutation() {
            // Norms simply follow, and signs pass through them.
            let sided = [
                (&stream.norms, Side::Columns),
                (&stream.readers, Side::Columns),
                (&stream.writers, Side::Rows),
            ];
            for (names, side) in sided {
                for name in names {
                    let places = 0..length(model, name, side).unwrap_or(0);
                    let width = origins.len();
                    let order = places.clone().map(|place| place / width * width + origins[place % width]);
                    transform.push(model, name, side, Step::Order(vec![order.collect()]), kind);
                    if !stream.norms.contains(name) {
                        let signs = places.map(|place| signs[place % width]).collect();
                        transform.push(model, name, side, Step::Scale(vec![signs]), kind);
                    }
                }
            }
            return Ok(Ok(transform));
        }
        let all_channels = &model.arch.symmetries().channels;
        for spec in
            stream.norms.iter().filter(|norm| model.spec(norm).is_some()).filter_map(|norm| source.spec(norm))
        {
            let weights: Arc<[f32]> = source.part(spec, 0)?.to_f32().into();
            match all_channels.iter().find(|channels| channels.producer == spec.name) {
                Some(channels) => {
                    transform.push(model, &spec.name, Side::Columns, Step::Ones, kind);
                    for reader in &channels.readers {
                        transform.push(
                            model,
                            reader,
                            Side::Columns,
                            Step::Scale(vec![weights.clone()]),
                            kind,
                        );
                    }
                }
                None if weights.iter().all(|&weight| weight == weights[0]) => {}
                None => return Ok(Err(spec.name.clone())),
            }
        }
        for (names, side) in [(&stream.readers, Side::Columns), (&stream.writers, Side::Rows)] {
            for name in names {
                transform.push(model, name, side, Step::Rotate(vec![rotation.clone()]), kind);
            }
        }
        Ok(Ok(transform))
    }

    /// This tensor then comes as BF16 and not as F32, which halves the memory of a stack of experts.
    pub fn hold_coarsely(&mut self, name: &str) {
        self.edits.entry(name.to_owned()).and_modify(|edit| edit.is_coarse = true);
    }

    pub fn changes(&self, name: &str) -> bool {
        self.edits.contains_key(name)
    }

    /// Whether a row of the result needs other rows of the source, so that runs of rows gain nothing.
    pub(crate) fn mixes_rows(&self, name: &str) -> bool {
        self.edits.get(name).is_some_and(Edit::mixes_rows)
    }

    /// The relative error that this tensor may have only because the transform is not known exactly.
    pub(crate) fn uncertainty(&self, name: &str) -> f32 {
        self.edits.get(name).map_or(0.0, |edit| edit.uncertainty)
    }

    pub(crate) fn kinds(&self) -> BTreeSet<Kind> {
        self.edits.values().flat_map(|edit| &edit.kinds).copied().collect()
    }

    /// Takes `other`'s changes to these stages in place of its own. Only a rotation of the stream spans stages.
    pub(crate) fn take_stages(&mut self, model: &Model, other: &Self, stages: &BTreeSet<usize>) {
        debug_assert!([&*self, other].iter().all(|side| !side.kinds().contains(&Kind::StreamRotation)));
        for spec in model.specs.iter().filter(|spec| stages.contains(&spec.stage)) {
            self.edits.remove(&spec.name);
            self.edits.extend(other.edits.get(&spec.name).map(|edit| (spec.name.clone(), edit.clone())));
        }
    }

    /// As [`Edit::read`], for the tensor of this name.
    pub(crate) fn apply(
        &self,
        name: &str,
        part: usize,
        run: Option<Range<usize>>,
        read: impl FnOnce(usize, Option<Range<usize>>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        Edit::read(self.edits.get(name), part, run, read)
    }

    /// The tensors that it changes then come as BF16 or F32, whatever [`Model::info`] says of the stored ones.
    pub fn applied_to(self, model: Model) -> Model {
        model.with_edits(self.edits)
    }
}
