//! Picks the matrices that are measured a second time, in a *lattice* type: one of the IQ2 and IQ3 types.
//!
//! Those types have no zero, and little room above a group's usual weight. On most matrices they lose less than the
//! K types of their size. Where a few inputs or weights are huge they can lose ten times as much, which the error
//! on the weights does not show.

use std::collections::HashSet;

use denforge_archs::{Place, Role, TensorSpec};
use denforge_formats::{Encoding, Result};
use denforge_kernels::rounding::{Grid, Levels};
use denforge_runtime::Model;

use super::head_of;
use super::noise::usual_weight;
use crate::rounding::peak;
use crate::tuning::Tuning;

/// It stands for all lattice types.
pub const PROBED_LATTICE: Encoding = Encoding::IQ3_S;

pub fn is_lattice(encoding: Encoding) -> bool {
    Grid::of(encoding).is_some_and(|grid| matches!(grid.levels, Levels::Lattice(_)))
}

fn fits(spec: &TensorSpec) -> bool {
    PROBED_LATTICE.row_bytes(spec.shape[spec.shape.len() - 1]).is_some()
}

/// Whether a matrix is of a kind that often has huge inputs: the head, and those that begin a layer other than a
/// feed-forward one.
pub fn has_huge_inputs(model: &Model, spec: &TensorSpec) -> bool {
    let is_head = head_of(model).is_some_and(|index| model.specs[index].name == spec.name);
    let begins_layer = spec.input().is_some() && spec.place == Place::ReadsStream;
    fits(spec) && (is_head || (begins_layer && !spec.name.contains(".ffn_")))
}

/// The names of those among `specs` that may not suit a lattice.
pub fn doubtful(model: &Model, specs: &[&TensorSpec]) -> Result<HashSet<String>> {
    let mut peaks = Vec::new();
    // Huge weights at the end of a layer are how a model makes its attention sinks.
    let ends_layer = |spec: &TensorSpec| matches!(spec.role, Role::Linear { .. }) && spec.place.is_last();
    for &spec in specs.iter().filter(|spec| ends_layer(spec) && fits(spec)) {
        peaks.push((peak(&model.part(spec, 0)?) / usual_weight(model, spec)?, spec));
        model.release(spec);
    }
    peaks.retain(|&(peak, _)| peak > Tuning::HUGE_WEIGHT);
    peaks.sort_by(|a, b| b.0.total_cmp(&a.0));
    let with_huge_weights = peaks.into_iter().take(Tuning::MOST_WITH_HUGE_WEIGHTS).map(|(_, spec)| spec);
    let with_huge_inputs = specs.iter().copied().filter(|spec| has_huge_inputs(model, spec));
    Ok(with_huge_inputs.chain(with_huge_weights).map(|spec| spec.name.clone()).collect())
}
