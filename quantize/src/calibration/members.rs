//! The layers that share an input, and how one matrix of each is rounded from its sums.

use std::collections::BTreeMap;

use denforge_archs::{Probes, Role, TensorSpec};
use denforge_formats::{Result, Tensor};
use denforge_runtime::Model;
use faer::{Mat, MatRef};
use rayon::prelude::*;

use super::statistics::Sums;
use crate::Choice;
use crate::encode::encode_guided;
use crate::rounding::{Guide, InputKind, Inputs, Outputs, Solver, add_outer, group_size};

/// How much the plain inputs count beside the averaged ones, which are few and see only some heads.
const PLAIN_SHARE: f32 = 0.5;

pub struct Members<'a> {
    pub model: &'a Model,
    pub tensors: &'a [(&'a TensorSpec, &'a Choice)],
    /// By the name of the weight.
    outputs: BTreeMap<String, Outputs>,
    /// Likewise, the lower triangle of the Gram matrix of its averaged inputs.
    averages: BTreeMap<String, Mat<f32>>,
}

pub struct Rounded {
    /// One for each member.
    pub matrices: Vec<Tensor>,
    pub is_data_free: bool,
}

impl<'a> Members<'a> {
    pub fn new(model: &'a Model, tensors: &'a [(&'a TensorSpec, &'a Choice)]) -> Self {
        Self { model, tensors, outputs: BTreeMap::new(), averages: BTreeMap::new() }
    }

    fn columns(&self) -> usize {
        self.tensors[0].1.target.columns()
    }

    pub fn add_probes(&mut self, probes: Probes) {
        match probes {
            Probes::Directions { weight, block, directions } => {
                let outputs =
                    self.outputs.entry(weight).or_insert_with(|| Outputs::new(directions.len(), block));
                outputs.add(&directions);
            }
            Probes::Averages { weight, rows } => {
                let size = self.columns();
                let gram = self.averages.entry(weight).or_insert_with(|| Mat::zeros(size, size));
                add_outer(
                    gram.as_mut(),
                    MatRef::from_column_major_slice(&rows, size, rows.len() / size),
                    1.0,
                );
            }
        }
    }

    /// One matrix of each member.
    pub fn weights(&self, matrix: usize) -> Result<Vec<Tensor>> {
        let load = |spec: &TensorSpec| match spec.role {
            Role::Grouped { parts, .. } => {
                let rows = spec.shape[0] / parts;
                Ok(self.model.part(spec, 0)?.slice(matrix * rows..(matrix + 1) * rows))
            }
            _ => self.model.part(spec, matrix),
        };
        self.tensors.iter().map(|(spec, _)| load(spec)).collect()
    }

    /// With no sums, or with ones that are all zero or not finite, it rounds without data.
    pub fn round(&self, matrix: usize, weights: &[Tensor], sums: Option<&Sums>) -> Result<Rounded> {
        if let Some(matrices) = sums.map(|sums| self.solve(matrix, weights, sums)).transpose()?.flatten() {
            return Ok(Rounded { matrices, is_data_free: false });
        }
        let pairs = weights.iter().zip(self.tensors);
        let matrices =
            pairs.map(|(weight, (_, choice))| encode_guided(weight.clone(), choice, matrix, Guide::Nothing));
        Ok(Rounded { matrices: matrices.collect::<Result<_>>()?, is_data_free: true })
    }

    fn kind(&self, sums: &Sums) -> InputKind {
        let spec = self.tensors[0].0;
        match spec.role {
            Role::Experts { .. } if spec.name.contains(".ffn_down") => InputKind::ExpertHidden,
            Role::Experts { .. } => InputKind::Expert,
            _ if sums.adds_to_stream => InputKind::Joining,
            _ => InputKind::Plain,
        }
    }

    fn solve(&self, matrix: usize, weights: &[Tensor], sums: &Sums) -> Result<Option<Vec<Tensor>>> {
        let size = self.columns();
        let inputs = Inputs {
            gram: MatRef::from_row_major_slice(&sums.gram, size, size),
            firsts: MatRef::from_row_major_slice(&sums.firsts, sums.firsts.len() / size, size),
            tokens: sums.tokens,
            kind: self.kind(sums),
        };
        let averages_of = |member: usize| self.averages.get(&self.tensors[member].0.name);
        // Types with groups of different sizes need the inputs in different orders.
        let key_of = |member: usize| {
            let group = group_size(self.tensors[member].1.target.encoding).unwrap_or(1);
            (group, averages_of(member).map(|_| member))
        };
        let mut solvers = BTreeMap::new();
        for member in 0..self.tensors.len() {
            solvers.entry(key_of(member)).or_insert_with_key(|&(group, _)| match averages_of(member) {
                Some(averages) => averaged_solver(inputs, averages, group),
                None => Solver::new(inputs, group),
            });
        }
        let encode_one = |member: usize| {
            let (spec, choice) = self.tensors[member];
            let weight = &weights[member];
            let drift = &sums.drifts[member];
            let solver =
                solvers[&key_of(member)].as_ref().filter(|_| drift.iter().all(|value| value.is_finite()));
            let drift = MatRef::from_row_major_slice(drift, size, weight.rows());
            let outputs = self.outputs.get(&spec.name);
            let guide = solver.map(|solver| Guide::Compensated { solver, drift, outputs });
            guide.map(|guide| encode_guided(weight.clone(), choice, matrix, guide)).transpose()
        };
        // Side by side, since feedback across rows leaves a layer with few heads only one task.
        let encoded: Vec<_> = (0..self.tensors.len()).into_par_iter().map(encode_one).collect();
        encoded.into_iter().collect()
    }
}

fn averaged_solver(inputs: Inputs, averages: &Mat<f32>, group: usize) -> Option<Solver> {
    let trace = |gram: MatRef<f32>| gram.diagonal().column_vector().sum();
    let gain = trace(inputs.gram) / trace(averages.as_ref()) / PLAIN_SHARE;
    let size = averages.nrows();
    let lower =
        Mat::from_fn(size, size, |row, column| inputs.gram[(column, row)] + gain * averages[(row, column)]);
    let felt = Inputs { gram: lower.transpose(), kind: InputKind::Averaged, ..inputs };
    Solver::felt_on(inputs, felt, group)
}
