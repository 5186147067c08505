//! The layers that share an input, and how one matrix of each is rounded from its sums.

use std::collections::{BTreeMap, BTreeSet};

use denforge_archs::{Probes, Role, TensorSpec};
use denforge_formats::{Result, Tensor};
use denforge_kernels::rounding::{Grid, RowSolver};
use denforge_runtime::Model;
use faer::{Mat, MatRef};
use rayon::prelude::*;

use super::statistics::Sums;
use crate::Choice;
use crate::encode::encode_part;
use crate::rounding::{
    Calibrated, Grouping, InputKind, Inputs, OrderedInputs, Outputs, add_outer, round_calibrated,
};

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

/// One matrix of each member, ready to be rounded.
pub struct Prepared {
    pub matrix: usize,
    pub weights: Vec<Tensor>,
    /// `None` if it saw too few tokens.
    pub sums: Option<Sums>,
}

/// Members share their factors unless their types order the inputs differently, or they have averages.
type FactorKey = (Grouping, Option<usize>);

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

    pub fn add_probes(&mut self, probes: &Probes) {
        match probes {
            Probes::Directions { weight, block, directions } => {
                let outputs = self
                    .outputs
                    .entry(weight.clone())
                    .or_insert_with(|| Outputs::new(directions.len(), *block));
                outputs.add(directions);
            }
            Probes::Averages { weight, rows } => {
                let size = self.columns();
                let gram = self.averages.entry(weight.clone()).or_insert_with(|| Mat::zeros(size, size));
                add_outer(gram.as_mut(), MatRef::from_column_major_slice(rows, size, rows.len() / size), 1.0);
            }
        }
    }

    /// One matrix of each member.
    pub fn weights(&self, matrix: usize) -> Result<Vec<Tensor>> {
        let load = |spec: &TensorSpec| match spec.role {
            Role::Grouped { parts, .. } if !spec.is_stack() => {
                let rows = spec.shape[0] / parts;
                Ok(self.model.part(spec, 0)?.slice(matrix * rows..(matrix + 1) * rows))
            }
            _ => self.model.part(spec, matrix),
        };
        self.tensors.iter().map(|(spec, _)| load(spec)).collect()
    }

    /// Rounds some matrices together. One with no sums, or with sums that are all zero or not finite, is
    /// rounded without data.
    pub fn round(&self, solver: &dyn RowSolver, wave: &[Prepared]) -> Result<Vec<Rounded>> {
        let factored: Vec<_> = wave.par_iter().map(|prepared| self.factor(prepared.sums.as_ref()?)).collect();
        let solve = |member: usize| {
            let (spec, choice) = self.tensors[member];
            let calibrated = wave.iter().zip(&factored).filter_map(|(prepared, factored)| {
                let weights = &prepared.weights[member];
                let drift = &prepared.sums.as_ref()?.drifts[member];
                Some(Calibrated {
                    weights,
                    inputs: factored.as_ref()?.get(&self.key_of(member)?)?,
                    scaled_peak: choice.scaled_peak(weights, prepared.matrix),
                    drift: MatRef::from_row_major_slice(drift, weights.columns(), weights.rows()),
                    outputs: self.outputs.get(&spec.name),
                })
            });
            round_calibrated(solver, choice.target.encoding, &calibrated.collect::<Vec<_>>())
                .map(Vec::into_iter)
        };
        let members = 0..self.tensors.len();
        let mut solved: Vec<_> = match solver.panels_at_once(self.columns()) {
            Some(_) => members.map(solve).collect::<Result<_>>()?,
            // Side by side, since feedback across rows leaves a layer with few heads only one task.
            None => members.into_par_iter().map(solve).collect::<Result<_>>()?,
        };
        let rounded = wave.iter().zip(&factored).map(|(prepared, factored)| {
            if factored.is_some() {
                let matrices = solved.iter_mut().filter_map(Iterator::next).collect();
                return Ok(Rounded { matrices, is_data_free: false });
            }
            let pairs = prepared.weights.iter().zip(self.tensors);
            let matrices =
                pairs.map(|(weight, (_, choice))| encode_part(weight.clone(), choice, prepared.matrix, None));
            Ok(Rounded { matrices: matrices.collect::<Result<_>>()?, is_data_free: true })
        });
        rounded.collect()
    }

    fn key_of(&self, member: usize) -> Option<FactorKey> {
        let (spec, choice) = self.tensors[member];
        let grouping = Grouping::of(&Grid::of(choice.target.encoding)?);
        Some((grouping, self.averages.contains_key(&spec.name).then_some(member)))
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

    fn factor(&self, sums: &Sums) -> Option<BTreeMap<FactorKey, OrderedInputs>> {
        if !sums.drifts.iter().flatten().all(|value| value.is_finite()) {
            return None;
        }
        let size = self.columns();
        let inputs = Inputs {
            gram: MatRef::from_row_major_slice(&sums.gram, size, size),
            firsts: MatRef::from_row_major_slice(&sums.firsts, sums.firsts.len() / size, size),
            tokens: sums.tokens,
            kind: self.kind(sums),
        };
        let keys =
            (0..self.tensors.len()).map(|member| self.key_of(member)).collect::<Option<BTreeSet<_>>>()?;
        let factor = |key @ (grouping, averaged): FactorKey| {
            let mixed = averaged
                .map(|member| with_averages(inputs.gram, &self.averages[&self.tensors[member].0.name]));
            let felt = mixed.as_ref().map_or(inputs, |mixed| Inputs {
                gram: mixed.transpose(),
                kind: InputKind::Averaged,
                ..inputs
            });
            Some((key, OrderedInputs::new(inputs, felt, grouping)?))
        };
        keys.into_iter().map(factor).collect()
    }
}

/// A lower triangle, from the upper one of `gram` and the lower one of `averages`.
fn with_averages(gram: MatRef<f32>, averages: &Mat<f32>) -> Mat<f32> {
    let trace = |gram: MatRef<f32>| gram.diagonal().column_vector().sum();
    let gain = trace(gram) / trace(averages.as_ref()) / PLAIN_SHARE;
    Mat::from_fn(gram.nrows(), gram.ncols(), |row, column| {
        gram[(column, row)] + gain * averages[(row, column)]
    })
}
