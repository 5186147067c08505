//! Encodes the layers that share an input, from what calibration saw of it.

use std::collections::BTreeMap;

use denforge_archs::{Batch, Probes, Role, Tapped, TensorSpec};
use denforge_formats::{Error, Result, Tensor};
use denforge_kernels::Backend;
use denforge_runtime::{Model, Progress};
use faer::MatRef;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::routed::RoutedInputs;
use super::statistics::{Statistics, Sums};
use crate::encode::encode_guided;
use crate::rounding::{Guide, Inputs, MIN_TOKENS, Outputs, Solver, group_size};
use crate::{Choice, WorkFiles};

/// How well calibration reached a stack of experts.
#[derive(Debug, Serialize, Deserialize)]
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
    work_files: &'a WorkFiles,
    members: &'a [(&'a TensorSpec, &'a Choice)],
    seen: Seen<'a, B>,
    /// By the name of the weight.
    outputs: BTreeMap<String, Outputs>,
}

impl<'a, B: Backend> Group<'a, B> {
    pub fn new(
        backend: &'a B,
        model: &'a Model,
        work_files: &'a WorkFiles,
        members: &'a [(&'a TensorSpec, &'a Choice)],
    ) -> Result<Self> {
        let (spec, choice) = members[0];
        let seen = match spec.role {
            Role::Experts { .. } | Role::Grouped { .. } => {
                Seen::Routed(RoutedInputs::new(spec.matrices(), choice.target.columns()))
            }
            _ => Seen::Shared(Statistics::new(backend, &weights(model, members, 0)?)?),
        };
        Ok(Self { backend, model, work_files, members, seen, outputs: BTreeMap::new() })
    }

    pub fn add_probes(&mut self, probes: Vec<Probes>) {
        for Probes { weight, block, directions } in probes {
            let outputs = self.outputs.entry(weight).or_insert_with(|| Outputs::new(directions.len(), block));
            outputs.add(&directions);
        }
    }

    pub fn add(&mut self, expected: Tapped<B>, found: &Tapped<B>, batch: &Batch) -> Result<()> {
        match &mut self.seen {
            Seen::Shared(statistics) => statistics.add(expected, found, &batch.positions),
            Seen::Routed(inputs) => inputs.add(self.backend, self.work_files, expected, found),
        }
    }

    /// Each member's parts.
    pub fn encode(self, progress: &dyn Progress, coverage: &mut Vec<Coverage>) -> Result<Vec<Vec<Tensor>>> {
        let Self { backend, model, work_files, members, seen, outputs } = self;
        let mut encoded = vec![Vec::new(); members.len()];
        let mut data_free = Vec::new();
        let mut encode_matrix = |part: usize, weights: Vec<Tensor>, statistics: Option<Statistics<B>>| {
            let solved = match statistics {
                Some(statistics) => solve(backend, members, part, &weights, statistics, &outputs)?,
                None => None,
            };
            data_free.extend(solved.is_none().then_some(part));
            for (member, (&(spec, choice), weight)) in members.iter().zip(weights).enumerate() {
                let matrix = match &solved {
                    Some(solved) => solved[member].clone(),
                    None => encode_guided(weight, choice, part, Guide::Nothing)?,
                };
                encoded[member].push(if spec.parts() > 1 { work_files.spill(&matrix)? } else { matrix });
                model.release(spec);
            }
            Ok::<_, Error>(())
        };
        let mut tokens = Vec::new();
        match seen {
            Seen::Shared(statistics) => encode_matrix(0, weights(model, members, 0)?, Some(statistics))?,
            Seen::Routed(inputs) => {
                tokens = inputs.tokens();
                for (matrix, &count) in tokens.iter().enumerate() {
                    let weights = weights(model, members, matrix)?;
                    let statistics =
                        (count >= MIN_TOKENS).then(|| inputs.statistics(backend, matrix, &weights));
                    encode_matrix(matrix, weights, statistics.transpose()?)?;
                }
            }
        }
        for ((spec, _), parts) in members.iter().zip(&mut encoded) {
            if let Role::Experts { .. } = spec.role {
                let tensor = spec.name.clone();
                coverage.push(Coverage { tensor, tokens: tokens.clone(), data_free: data_free.clone() });
            } else if !data_free.is_empty() {
                let name = &spec.name;
                progress.warn(&format!(
                    "{name}: calibration gave it no usable input, so it is rounded without data"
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
    let load = |spec: &TensorSpec| match spec.role {
        Role::Grouped { parts, .. } => {
            let rows = spec.shape[0] / parts;
            Ok(model.part(spec, 0)?.slice(matrix * rows..(matrix + 1) * rows))
        }
        _ => model.part(spec, matrix),
    };
    members.iter().map(|(spec, _)| load(spec)).collect()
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
    let inputs = weights[0].columns();
    let gram = backend.download(&gram)?;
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
        let (spec, choice) = members[member];
        let weight = &weights[member];
        let drift = &drifts[member];
        let solver =
            solvers[&group_of(choice)].as_ref().filter(|_| drift.iter().all(|value| value.is_finite()));
        let drift = MatRef::from_row_major_slice(drift, inputs, weight.rows());
        let outputs = outputs.get(&spec.name);
        let guide = solver.map(|solver| Guide::Compensated { solver, drift, outputs });
        guide.map(|guide| encode_guided(weight.clone(), choice, part, guide)).transpose()
    };
    // Side by side, since feedback across rows leaves a layer with few heads only one task.
    let encoded: Vec<_> = (0..members.len()).into_par_iter().map(encode_one).collect();
    encoded.into_iter().collect()
}
