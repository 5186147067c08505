//! The way back: from a model's tensors to those of a checkpoint that is laid out as its source is.

use std::ops::Range;

use denforge_formats::{Encoding, Result, Tensor, bail, ensure};

use super::checkpoint::{Checkpoint, plain_name, with_prefix};
use super::origin::{HeadRows, Origin};
use super::spec::TensorSpec;
use super::stacks::matrix_names;
use super::transposition::transposed;
use super::weight_of;
use crate::multimodal::is_in_tower;

/// Where one part's rows go.
pub struct SavedPlace {
    pub name: String,
    /// Of the whole tensor of that name, which may hold other parts too.
    pub shape: Vec<usize>,
    /// The rows that it fills there, in its own order.
    pub rows: Vec<Range<usize>>,
}

/// A tensor that is saved as the source has it.
pub struct SavedTensor {
    pub name: String,
    /// Unlike the tensor's own, it is empty for a scalar.
    pub shape: Vec<usize>,
    pub tensor: Tensor,
}

impl Checkpoint {
    /// The source's own spelling, with the prefix that transformers would save it under.
    fn saved_name(&self, name: &str) -> String {
        let stored = self.stored_name(name);
        let is_in_base = matches!(self.shards.get(stored), Ok(Some(_)));
        // A tied table may be stored under the other's name.
        let is_borrowed = self.tables().iter().any(|table| table == name) && self.usual_name(stored) != name;
        let name = if is_in_base && !is_borrowed {
            with_prefix(plain_name(stored.to_owned()), self.family.base_prefix)
        } else {
            self.with_saved_prefix(name)
        };
        (self.family.vllm.spelling)(name)
    }

    /// Moves a usual name to where the source has its text model, which it shows by its final norm.
    fn with_saved_prefix(&self, name: &str) -> String {
        const NESTED: &str = "model.language_model.";
        let norm = weight_of(self.family.names.final_norm);
        let stored = self.stored_name(&norm);
        let is_nested = stored.contains(NESTED) || stored.starts_with("language_model.model.");
        match name.strip_prefix("model.") {
            Some(rest) if is_nested && !is_in_tower(name) => {
                format!("{NESTED}{rest}")
            }
            _ => name.to_owned(),
        }
    }

    fn saved_as_it_is(&self, name: &str) -> Result<SavedTensor> {
        let tensor = self.load(name)?;
        let stored = self.stored_name(name);
        let encoding = tensor.encoding();
        ensure!(
            encoding.is_float() || encoding.is_integer(),
            "{stored} is already {encoding}; export from the unquantized checkpoint"
        );
        let shape = if self.shards.is_scalar(stored) { Vec::new() } else { tensor.shape().to_vec() };
        Ok(SavedTensor { name: self.saved_name(name), shape, tensor })
    }

    /// The towers, and the tensors of `specs` that have no [place](TensorSpec::saved_place) but a source.
    pub fn saved_as_they_are(&self, specs: &[TensorSpec]) -> Result<Vec<SavedTensor>> {
        let towers = self.names().map(|(name, _)| name).filter(|name| is_in_tower(name));
        let constants = self.names().map(|(name, _)| name);
        let constants =
            constants.filter(|name| self.family.vllm.carried.iter().any(|end| name.ends_with(end)));
        let sources = specs.iter().filter(|spec| spec.is_saved_as_it_is()).flat_map(TensorSpec::sources);
        towers
            .chain(constants)
            .map(str::to_owned)
            .chain(sources)
            .map(|name| self.saved_as_it_is(&name))
            .collect()
    }
}

impl TensorSpec {
    /// Logarithms would not come back exactly, and the others are made of several tensors.
    fn is_saved_as_it_is(&self) -> bool {
        matches!(self.origin, Origin::NegatedExp | Origin::SideBySide(_) | Origin::Stacked(_))
    }

    /// Experts that are `packed` each have tensors of their own, as vLLM needs for their scales.
    pub fn saved_place(
        &self,
        checkpoint: &Checkpoint,
        part: usize,
        packed: bool,
    ) -> Result<Option<SavedPlace>> {
        let shape = self.source_shape();
        let rows = shape.iter().rev().skip(1).product();
        let place = |name, shape, run: Range<usize>| Ok(Some(SavedPlace { name, shape, rows: vec![run] }));
        let source = if matches!(self.origin, Origin::HeadRows(_)) {
            self.source.clone()
        } else {
            self.source_of(part)
        };
        let name = checkpoint.saved_name(&source);
        match &self.origin {
            Origin::Computed(_) | Origin::Zeros => return Ok(None),
            _ if self.is_saved_as_it_is() => return Ok(None),
            Origin::Product(_) | Origin::EveryOtherColumn(_) => {
                bail!("{} cannot be saved as its source has it", self.name)
            }
            Origin::HeadRows(rows) => return place(name, shape, rows.of_head(part)),
            Origin::Rows(own) => {
                let each = rows / own.all;
                let rows = own.own.iter().map(|run| run.start * each..run.end * each).collect();
                return Ok(Some(SavedPlace { name, shape, rows }));
            }
            _ => {}
        }
        let Some(within) = checkpoint.part(&source) else { return place(name, shape, 0..rows) };
        if (packed && self.is_routed()) || within.picked.is_some() {
            return place(matrix_names(&name, part).remove(within.projection), shape, 0..rows);
        }
        let shape = checkpoint.whole(&source)?.shape().to_vec();
        let first = within.expert * shape[shape.len() - 2] + within.rows.start;
        place(name, shape, first..first + rows)
    }

    /// The name of the vector that has each expert's tensor scale, if the architecture has one.
    pub fn saved_factors(&self, checkpoint: &Checkpoint) -> Option<String> {
        self.factors.as_ref().map(|name| checkpoint.saved_name(name))
    }

    /// Whether its values can go back to a checkpoint's order without cutting through blocks of this type.
    pub fn can_be_saved_as(&self, encoding: Encoding) -> bool {
        if matches!(self.origin, Origin::HeadRows(_)) || self.is_saved_as_it_is() {
            return encoding.is_float();
        }
        self.transposition.is_none_or(|transposition| transposition.keeps(encoding))
    }

    /// What a checkpoint takes from each of its values before it stores them.
    pub fn saved_offset(&self) -> f32 {
        if matches!(self.origin, Origin::PlusOne) { 1.0 } else { 0.0 }
    }

    /// Undoes [`Self::load_from`] for one run.
    pub fn as_saved(&self, rows: &Tensor) -> Result<Tensor> {
        let rows =
            self.transposition.map_or_else(|| Ok(rows.clone()), |moved| moved.inverse().apply(rows))?;
        match self.origin {
            Origin::InterleavedHeads { head_dim } => Ok(rows.reordered(|row| {
                let within = row % head_dim;
                row - within + 2 * (within % (head_dim / 2)) + within / (head_dim / 2)
            })),
            Origin::HeadRows(HeadRows { is_transposed: true, .. }) => transposed(&rows),
            Origin::PlusOne => {
                let values: Vec<f32> = rows.to_f32().into_iter().map(|value| value - 1.0).collect();
                Tensor::from_f32(rows.shape().to_vec(), &values)
            }
            _ => Ok(rows),
        }
    }
}
