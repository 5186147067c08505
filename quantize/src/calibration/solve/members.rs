//! Rounds one matrix of each of a group's members, from the sums of their input.

use std::collections::{BTreeMap, BTreeSet};

use denforge_archs::Place;
use denforge_formats::{Result, Tensor};
use denforge_kernels::Backend;
use denforge_kernels::rounding::{Grid, RowSolver};
use faer::{Mat, MatRef};
use rayon::prelude::*;

use crate::calibration::collect::{self, ProbeSums};
use crate::calibration::effort::Effort;
use crate::calibration::job::Group;
use crate::encode::encode_part;
use crate::rounding::{Calibrated, Grouping, Inputs, OrderedInputs, round_calibrated};
use crate::tuning::Tuning;

pub struct Members<'a> {
    pub group: &'a Group<'a>,
    pub probes: &'a ProbeSums,
    pub effort: Effort,
}

/// The sums on the host, row by row.
pub struct Sums {
    tokens: usize,
    gram: Vec<f32>,
    firsts: Vec<f32>,
    drifts: Vec<Vec<f32>>,
}

impl Sums {
    pub fn of<B: Backend>(backend: &B, sums: collect::Sums<B>) -> Result<Self> {
        let download = |sums: B::Buf| backend.download(&sums).map(std::borrow::Cow::into_owned);
        let drifts = sums.drifts.into_iter().map(download).collect::<Result<_>>()?;
        Ok(Self { tokens: sums.tokens, gram: download(sums.gram)?, firsts: sums.firsts, drifts })
    }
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

impl Members<'_> {
    /// Rounds some matrices together. One with no sums, or with sums that are all zero or not finite, is
    /// rounded without data.
    pub fn round(&self, solver: &dyn RowSolver, wave: &[Prepared]) -> Result<Vec<Rounded>> {
        let factored: Vec<_> = wave.par_iter().map(|prepared| self.factor(prepared.sums.as_ref()?)).collect();
        let solve = |member: usize| {
            let (spec, choice) = self.group.members[member];
            let calibrated = wave.iter().zip(&factored).filter_map(|(prepared, factored)| {
                let weights = &prepared.weights[member];
                let drift = prepared.sums.as_ref()?.drifts.get(member);
                Some(Calibrated {
                    weights,
                    inputs: factored.as_ref()?.get(&self.key_of(member)?)?,
                    scaled_peak: choice.scaled_peak(weights, prepared.matrix),
                    drift: drift
                        .map(|drift| MatRef::from_row_major_slice(drift, weights.columns(), weights.rows())),
                    outputs: self.probes.outputs.get(&spec.name),
                })
            });
            round_calibrated(solver, choice.target.encoding, &calibrated.collect::<Vec<_>>())
                .map(Vec::into_iter)
        };
        let members = 0..self.group.members.len();
        let mut solved: Vec<_> = match solver.panels_at_once(self.group.columns()) {
            Some(_) => members.map(solve).collect::<Result<_>>()?,
            // Side by side, since feedback across rows leaves a layer with few heads only one task.
            None => members.into_par_iter().map(solve).collect::<Result<_>>()?,
        };
        let rounded = wave.iter().zip(&factored).map(|(prepared, factored)| {
            if factored.is_some() {
                let matrices = solved.iter_mut().filter_map(Iterator::next).collect();
                return Ok(Rounded { matrices, is_data_free: false });
            }
            let pairs = prepared.weights.iter().zip(&self.group.members);
            let matrices =
                pairs.map(|(weight, (_, choice))| encode_part(weight.clone(), choice, prepared.matrix, None));
            Ok(Rounded { matrices: matrices.collect::<Result<_>>()?, is_data_free: true })
        });
        rounded.collect()
    }

    fn key_of(&self, member: usize) -> Option<FactorKey> {
        let (spec, choice) = self.group.members[member];
        let grouping = Grouping::of(&Grid::of(choice.target.encoding)?);
        Some((grouping, self.probes.averages.contains_key(&spec.name).then_some(member)))
    }

    fn factor(&self, sums: &Sums) -> Option<BTreeMap<FactorKey, OrderedInputs>> {
        if !sums.drifts.iter().flatten().all(|value| value.is_finite()) {
            return None;
        }
        let size = self.group.columns();
        let spec = self.group.spec();
        let feedback = match spec.is_routed() {
            true if spec.place.is_last() => Tuning::EXPERT_DOWN_FEEDBACK,
            true => Tuning::EXPERT_FEEDBACK,
            false => Tuning::FEEDBACK,
        };
        let passes = self.effort.passes_for(spec);
        let is_dense_writer = spec.place == Place::WritesStream && !spec.is_routed();
        let inputs = Inputs {
            gram: MatRef::from_row_major_slice(&sums.gram, size, size),
            firsts: MatRef::from_row_major_slice(&sums.firsts, sums.firsts.len() / size, size),
            tokens: sums.tokens,
            damping: if is_dense_writer { Tuning::STREAM_REGRESSION } else { Tuning::REGRESSION },
        };
        let members = 0..self.group.members.len();
        let keys: Option<BTreeSet<_>> = members.map(|member| self.key_of(member)).collect();
        let factor = |key @ (grouping, averaged): FactorKey| {
            let averages = averaged.map(|member| &self.probes.averages[&self.group.members[member].0.name]);
            let mixed = averages.map(|averages| with_averages(inputs.gram, averages));
            let mut felt = Inputs { damping: feedback, ..inputs };
            if let Some(mixed) = &mixed {
                felt = Inputs { gram: mixed.transpose(), damping: Tuning::AVERAGED_FEEDBACK, ..inputs };
            }
            Some((key, OrderedInputs::new(inputs, felt, grouping, passes, !sums.drifts.is_empty())?))
        };
        keys?.into_iter().map(factor).collect()
    }
}

/// A lower triangle, from the upper one of `gram` and the lower one of `averages`.
fn with_averages(gram: MatRef<f32>, averages: &Mat<f32>) -> Mat<f32> {
    let trace = |gram: MatRef<f32>| gram.diagonal().column_vector().sum();
    let gain = trace(gram) / trace(averages.as_ref()) / Tuning::PLAIN_SHARE;
    Mat::from_fn(gram.nrows(), gram.ncols(), |row, column| {
        gram[(column, row)] + gain * averages[(row, column)]
    })
}
