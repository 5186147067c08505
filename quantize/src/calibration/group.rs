//! Encodes the layers that share an input, from what calibration saw of it.

use std::collections::BTreeMap;

use denforge_archs::{Batch, Probes, Role, Tapped, TensorSpec};
use denforge_formats::{Result, Tensor};
use denforge_kernels::Backend;
use denforge_runtime::{Model, Progress};
use faer::MatRef;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::routed::RoutedInputs;
use super::statistics::{Statistics, Sums};
use crate::encode::encode_guided;
use crate::rounding::{Guide, Inputs, Outputs, Solver, group_size};
use crate::{Choice, Shelf};

/// With fewer tokens than this, a matrix is rounded by the data-free search.
pub const MIN_TOKENS: usize = 32;

/// How well calibration reached a stack of experts.
#[derive(Serialize, Deserialize)]
pub struct Coverage {
    pub tensor: String,
    /// For each expert.
    pub tokens: Vec<usize>,
    /// The experts that were rounded without data.
    pub data_free: Vec<usize>,
}

enum Seen<'a, B: Backend> {
    Shared(Statistics<'a, B>),
    Routed(RoutedInputs),
}

pub struct Group<'a, B: Backend> {
    backend: &'a B,
    model: &'a Model,
    shelf: &'a Shelf,
    members: &'a [(&'a TensorSpec, &'a Choice)],
    seen: Seen<'a, B>,
    /// By the name of the weight.
    outputs: BTreeMap<String, Outputs>,
}

impl<'a, B: Backend> Group<'a, B> {
    pub fn new(
        backend: &'a B,
        (model, shelf): (&'a Model, &'a Shelf),
        members: &'a [(&'a TensorSpec, &'a Choice)],
    ) -> Result<Self> {
        let (spec, choice) = members[0];
        let seen = match spec.role {
            Role::Experts { .. } | Role::Grouped { .. } => {
                Seen::Routed(RoutedInputs::new(spec.matrices(), choice.target.columns()))
            }
            _ => Seen::Shared(Statistics::new(backend, &weights(model, members, 0)?)?),
        };
        Ok(Self { backend, model, shelf, members, seen, outputs: BTreeMap::new() })
    }

    pub fn add_probes(&mut self, probes: Vec<Probes>) {
        for Probes { weight, block, directions } in probes {
            self.outputs
                .entry(weight)
                .or_insert_with(|| Outputs::new(directions.len(), block))
                .add(&directions);
        }
    }

    pub fn add(&mut self, expected: Tapped<B>, found: &Tapped<B>, batch: &Batch) -> Result<()> {
        match &mut self.seen {
            Seen::Shared(statistics) => statistics.add(expected, found, &batch.positions),
            Seen::Routed(inputs) => inputs.add(self.backend, self.shelf, expected, found),
        }
    }

    /// Each member's parts.
    pub fn encode(self, progress: &dyn Progress, coverage: &mut Vec<Coverage>) -> Result<Vec<Vec<Tensor>>> {
        let Self { backend, model, shelf, members, seen, outputs } = self;
        let mut encoded = vec![Vec::new(); members.len()];
        let mut encode_matrix =
            |part: usize, weights: Vec<Tensor>, statistics: Option<Statistics<B>>| -> Result<bool> {
                let solved = statistics
                    .map(|statistics| solve(backend, members, part, &weights, statistics, &outputs))
                    .transpose()?
                    .flatten();
                let calibrated = solved.is_some();
                let plain = || {
                    weights
                        .into_iter()
                        .zip(members)
                        .map(|(weight, (_, choice))| encode_guided(weight, choice, part, Guide::Nothing))
                        .collect()
                };
                for ((parts, matrix), (spec, _)) in
                    encoded.iter_mut().zip(solved.map_or_else(plain, Ok)?).zip(members)
                {
                    parts.push(if spec.parts() > 1 { shelf.spill(&matrix)? } else { matrix });
                    model.release(spec);
                }
                Ok(calibrated)
            };
        let (mut tokens, mut data_free) = (Vec::new(), Vec::new());
        match seen {
            Seen::Shared(statistics) => {
                data_free
                    .extend((!encode_matrix(0, weights(model, members, 0)?, Some(statistics))?).then_some(0));
            }
            Seen::Routed(inputs) => {
                tokens = inputs.tokens();
                for (matrix, &count) in tokens.iter().enumerate() {
                    let weights = weights(model, members, matrix)?;
                    let statistics = (count >= MIN_TOKENS)
                        .then(|| inputs.statistics(backend, matrix, &weights))
                        .transpose()?;
                    data_free.extend((!encode_matrix(matrix, weights, statistics)?).then_some(matrix));
                }
            }
        }
        for ((spec, _), parts) in members.iter().zip(&mut encoded) {
            if let Role::Experts { .. } = spec.role {
                coverage.push(Coverage {
                    tensor: spec.name.clone(),
                    tokens: tokens.clone(),
                    data_free: data_free.clone(),
                });
            } else if !data_free.is_empty() {
                progress.warn(&format!(
                    "{}: calibration gave it no usable input, so it is rounded without data",
                    spec.name
                ));
            }
            if let Role::Grouped { .. } = spec.role {
                let data = parts.iter().map(Tensor::data).collect::<Vec<_>>().concat();
                *parts = vec![Tensor::new(parts[0].encoding(), spec.shape.clone(), data)?];
            }
        }
        Ok(encoded)
    }
}

/// One matrix of each member.
fn weights(model: &Model, members: &[(&TensorSpec, &Choice)], matrix: usize) -> Result<Vec<Tensor>> {
    let load = |(spec, _): &(&TensorSpec, _)| match spec.role {
        Role::Grouped { parts, .. } => {
            let rows = spec.shape[0] / parts;
            Ok(model.part(spec, 0)?.slice(matrix * rows..(matrix + 1) * rows))
        }
        _ => model.part(spec, matrix),
    };
    members.iter().map(load).collect()
}

/// `None` if the inputs were all zero or not finite.
fn solve<B: Backend>(
    backend: &B,
    members: &[(&TensorSpec, &Choice)],
    part: usize,
    weights: &[Tensor],
    statistics: Statistics<B>,
    outputs: &BTreeMap<String, Outputs>,
) -> Result<Option<Vec<Tensor>>> {
    let Sums { tokens, adds_to_stream, gram, firsts, drifts } = statistics.finish()?;
    let (inputs, gram) = (weights[0].columns(), backend.download(&gram)?);
    let seen = Inputs {
        gram: MatRef::from_row_major_slice(&gram, inputs, inputs),
        firsts: MatRef::from_row_major_slice(&firsts, firsts.len() / inputs, inputs),
        tokens,
        adds_to_stream,
    };
    // Types with groups of different sizes need the inputs in different orders.
    let group_of = |choice: &Choice| group_size(choice.target.encoding).unwrap_or(1);
    let mut solvers = BTreeMap::new();
    for (_, choice) in members {
        solvers.entry(group_of(choice)).or_insert_with_key(|&group| Solver::new(seen, group));
    }
    let drifts = drifts.iter().map(|drift| backend.download(drift)).collect::<Result<Vec<_>>>()?;
    let encode_one = |member: usize| {
        let ((spec, choice), weight, drift) = (members[member], &weights[member], &drifts[member]);
        let solver =
            solvers[&group_of(choice)].as_ref().filter(|_| drift.iter().all(|value| value.is_finite()));
        let (drift, outputs) =
            (MatRef::from_row_major_slice(drift, inputs, weight.rows()), outputs.get(&spec.name));
        solver
            .map(|solver| {
                encode_guided(weight.clone(), choice, part, Guide::Compensated { solver, drift, outputs })
            })
            .transpose()
    };
    // Side by side, since feedback across rows leaves a layer with few heads only one task.
    let encoded: Vec<_> = (0..members.len()).into_par_iter().map(encode_one).collect();
    encoded.into_iter().collect()
}
