//! Rounds one matrix of each of a group's members, from the sums of their input.

use std::collections::BTreeSet;

use denforge_archs::{Place, Role};
use denforge_formats::{Result, Tensor};
use denforge_kernels::rounding::{Grid, RowSolver, Schedule};
use faer::Mat;
use rayon::prelude::*;

use super::strays::pull_back;
use crate::calibration::collect::ProbeSums;
use crate::calibration::effort::Effort;
use crate::calibration::job::Group;
use crate::encode::encode_part;
use crate::rounding::{Calibrated, Factoring, Grouping, Inputs, OrderedInputs, Target, round_calibrated};
use crate::tuning::Tuning;

#[derive(Clone, Copy)]
pub struct Members<'a> {
    pub group: &'a Group<'a>,
    pub probes: &'a ProbeSums,
    pub effort: Effort,
    /// How many threads the host's solver has to keep busy.
    pub threads: usize,
    /// One of [`Tuning::CAUTIONS`].
    pub caution: f32,
}

/// One matrix's sums, where the solver reads them.
pub struct SumsView<'a, Sums: ?Sized> {
    pub tokens: usize,
    pub gram: &'a Sums,
    pub firsts: &'a [f32],
    /// One for each member, or none.
    pub drifts: Vec<&'a Sums>,
}

/// One matrix of each member, ready to be rounded.
pub struct Prepared<'a, Sums: ?Sized> {
    pub matrix: usize,
    pub weights: &'a [Tensor],
    /// `None` if it saw too few tokens.
    pub sums: Option<SumsView<'a, Sums>>,
}

/// Members share their factors unless their types order the inputs differently, or they have averages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FactorKey {
    grouping: Grouping,
    /// The member whose averages are added.
    averaged: Option<usize>,
}

/// One matrix's, for each key.
type Factors<Factor> = Vec<OrderedInputs<Factor>>;

pub struct Rounded {
    /// One for each member.
    pub matrices: Vec<Tensor>,
    pub is_data_free: bool,
}

impl Members<'_> {
    /// Rounds some matrices together. One with no sums, or with inputs that are all zero or not finite, is
    /// rounded without data.
    pub fn round<S: RowSolver + ?Sized>(
        &self,
        solver: &S,
        wave: &[&Prepared<S::Sums>],
    ) -> Result<Vec<Rounded>> {
        let members = &self.group.members;
        let keys: BTreeSet<_> = (0..members.len()).filter_map(|member| self.key_of(member)).collect();
        let factored = self.factor(solver, wave, &keys)?;
        let usable: Vec<_> =
            wave.iter().zip(&factored).filter_map(|(own, factors)| Some((own, factors.as_ref()?))).collect();
        // Member by member, so that matrices of one shape are neighbours.
        let calibrated = (0..members.len() * usable.len()).into_par_iter().map(|index| {
            let member = index / usable.len();
            let (prepared, factors) = usable[index % usable.len()];
            let (spec, choice) = members[member];
            let weights = &prepared.weights[member];
            Ok(Calibrated {
                weights,
                target: Target::new(
                    weights,
                    choice.target.encoding,
                    choice.scaled_peak(weights, prepared.matrix),
                )?,
                inputs: &factors[keys.iter().position(|&key| Some(key) == self.key_of(member)).unwrap_or(0)],
                drift: prepared.sums.as_ref().and_then(|sums| sums.drifts.get(member).copied()),
                coupling: self.probes.outputs.get(&spec.name).map(|outputs| outputs.coupling(self.caution)),
                caution: self.caution,
            })
        });
        let schedule = Schedule { passes: self.passes(), threads: self.threads };
        let mut solved = round_calibrated(solver, &calibrated.collect::<Result<Vec<_>>>()?, schedule)?;
        if self.group.spec().is_routed() {
            let pulled = solved.into_par_iter().enumerate().map(|(index, rounded)| {
                let member = index / usable.len();
                let (prepared, _) = usable[index % usable.len()];
                let weights = &prepared.weights[member];
                pull_back(weights, rounded, members[member].1.scaled_peak(weights, prepared.matrix))
            });
            solved = pulled.collect::<Result<_>>()?;
        }

        let mut solved =
            (0..usable.len()).map(|first| solved[first..].iter().step_by(usable.len()).cloned().collect());
        let rounded = wave.iter().zip(&factored).map(|(prepared, factors)| {
            if let Some(matrices) = factors.as_ref().and_then(|_| solved.next()) {
                return Ok(Rounded { matrices, is_data_free: false });
            }
            let pairs = prepared.weights.iter().zip(members);
            let matrices =
                pairs.map(|(weight, (_, choice))| encode_part(weight.clone(), choice, prepared.matrix, None));
            Ok(Rounded { matrices: matrices.collect::<Result<_>>()?, is_data_free: true })
        });
        rounded.collect()
    }

    fn passes(&self) -> usize {
        self.effort.passes_for(self.group.spec())
    }

    fn key_of(&self, member: usize) -> Option<FactorKey> {
        let (spec, choice) = self.group.members[member];
        let grouping = Grouping::of(&Grid::of(choice.target.encoding)?);
        Some(FactorKey {
            grouping,
            averaged: self.probes.averages.contains_key(&spec.name).then_some(member),
        })
    }

    /// The factors of each matrix of the wave that has them all.
    fn factor<S: RowSolver + ?Sized>(
        &self,
        solver: &S,
        wave: &[&Prepared<S::Sums>],
        keys: &BTreeSet<FactorKey>,
    ) -> Result<Vec<Option<Factors<S::Factor>>>> {
        let all_sums: Vec<_> = wave.iter().filter_map(|prepared| prepared.sums.as_ref()).collect();
        let diagonals = solver.diagonals(&Vec::from_iter(all_sums.iter().map(|sums| sums.gram)))?;
        let mut factorings = Vec::new();
        for (sums, diagonal) in all_sums.into_iter().zip(&diagonals) {
            factorings.extend(keys.iter().map(|&key| self.factoring(sums, diagonal, key)));
        }
        let mut ordered = OrderedInputs::all(solver, &factorings)?.into_iter();
        let own = |prepared: &&Prepared<S::Sums>| {
            prepared.sums.as_ref()?;
            let own: Vec<_> = ordered.by_ref().take(keys.len()).collect();
            own.into_iter().collect()
        };
        Ok(wave.iter().map(own).collect())
    }

    fn factoring<'a, Sums: ?Sized>(
        &self,
        sums: &SumsView<'a, Sums>,
        diagonal: &[f32],
        key: FactorKey,
    ) -> Factoring<'a, Sums> {
        let spec = self.group.spec();
        let SumsView { gram, firsts, tokens, .. } = *sums;
        let inputs = |damping| Inputs {
            gram,
            addend: None,
            diagonal: diagonal.to_vec(),
            firsts,
            tokens,
            damping,
            caution: self.caution,
        };
        let averages = key.averaged.map(|member| &self.probes.averages[&self.group.members[member].0.name]);
        let felt = match averages {
            Some(averages) => with_averages(inputs(Tuning::AVERAGED_FEEDBACK), averages),
            None if spec.role == Role::Embedding => inputs(Tuning::TIED_FEEDBACK),
            None if !spec.is_routed() => inputs(Tuning::FEEDBACK),
            None if spec.place.is_last() => inputs(Tuning::EXPERT_DOWN_FEEDBACK),
            None => inputs(Tuning::EXPERT_FEEDBACK),
        };
        let is_dense_writer = spec.place == Place::WritesStream && !spec.is_routed();
        let ridge = if is_dense_writer { Tuning::STREAM_REGRESSION } else { Tuning::REGRESSION };
        let regressed = (!sums.drifts.is_empty()).then(|| inputs(ridge));
        Factoring { felt, regressed, grouping: key.grouping, descends: self.passes() > 0 }
    }
}

/// `averages` is a lower triangle, so its columns are the rows of an upper one.
fn with_averages<'a, Sums: ?Sized>(mut inputs: Inputs<'a, Sums>, averages: &Mat<f32>) -> Inputs<'a, Sums> {
    let size = inputs.diagonal.len();
    let trace: f32 = inputs.diagonal.iter().sum();
    let gain = trace / averages.diagonal().column_vector().sum() / Tuning::PLAIN_SHARE;
    let mut addend = vec![0.0; size * size];
    addend.par_chunks_mut(size).zip(&mut inputs.diagonal).enumerate().for_each(|(index, (row, diagonal))| {
        row.iter_mut()
            .zip(averages.col_as_slice(index))
            .skip(index)
            .for_each(|(entry, own)| *entry = gain * own);
        *diagonal += row[index];
    });
    Inputs { addend: Some(addend), ..inputs }
}
