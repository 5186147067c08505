//! Rounds the layers that share an input, by the statistics that were collected of it.

mod members;

use std::collections::HashMap;
use std::ops::Range;

use denforge_archs::{ProbeKind, Role, TensorSpec};
use denforge_formats::{InputMark, Result, Tensor};
use denforge_kernels::Backend;
use denforge_runtime::Progress;
use rayon::prelude::*;

use super::collect::{ProbeSums, RoutedInputs, Seen, Statistics, Sums};
use super::job::{CalibratedFile, CalibrationJob, Coverage, Group};
use crate::rounding::{HostSolver, MIN_TOKENS};
use crate::{Choice, WorkFiles};
use members::{Members, Prepared, Rounded};

pub struct Solver<'a, B: Backend> {
    pub backend: &'a B,
    pub job: &'a CalibrationJob<'a>,
    pub group: &'a Group<'a>,
    pub probes: &'a ProbeSums,
    pub progress: &'a dyn Progress,
}

struct Solved {
    /// For each member.
    parts: Vec<Vec<Tensor>>,
    /// As in [`Coverage`].
    tokens: Vec<usize>,
    data_free: Vec<usize>,
}

/// What one matrix takes beside its sums: three factors and its result, and for averages four squares more.
pub fn solving_bytes(spec: &TensorSpec, Choice { target, .. }: &Choice) -> usize {
    let squares = if spec.probes == Some(ProbeKind::Averages) { 7 } else { 3 };
    size_of::<f32>() * (squares * target.columns().pow(2) + target.elements() / spec.matrices())
}

impl<B: Backend> Solver<'_, B> {
    /// Each member's parts, by its name. The file gets the coverage of experts.
    pub fn solve(
        &self,
        statistics: Statistics<B>,
        file: &mut CalibratedFile,
    ) -> Result<HashMap<String, Vec<Tensor>>> {
        let mark = statistics.range.map_or(InputMark::Unmarked, |range| range.mark());
        let Solved { parts, tokens, data_free } = match statistics.seen {
            Seen::Shared(sums) => self.shared(sums.finish()?)?,
            Seen::Routed(recorder) => self.routed(&recorder.finish()?, file.work_files)?,
        };
        let mut tensors = HashMap::new();
        for ((spec, _), mut parts) in self.group.members.iter().zip(parts) {
            let name = &spec.name;
            if spec.is_routed() {
                let tensor = name.clone();
                file.coverage.push(Coverage { tensor, tokens: tokens.clone(), data_free: data_free.clone() });
            } else if !data_free.is_empty() {
                self.progress.warn(&format!(
                    "{name}: calibration gave it no usable input, so it is rounded without data"
                ));
            }
            if matches!(spec.role, Role::Grouped { .. }) && !spec.is_stack() {
                let data = parts.iter().map(Tensor::data).collect::<Vec<_>>().concat();
                parts = vec![Tensor::new(parts[0].encoding(), spec.shape.clone(), data)?];
            }
            tensors.insert(name.clone(), parts.into_iter().map(|part| part.with_mark(mark)).collect());
        }
        Ok(tensors)
    }

    fn release(&self) {
        self.group.members.iter().for_each(|(spec, _)| self.job.model.release(spec));
    }

    fn shared(&self, sums: Sums) -> Result<Solved> {
        let Self { backend, job, group, probes, .. } = *self;
        let prepared = Prepared { matrix: 0, weights: group.weights(job.model, 0)?, sums: Some(sums) };
        let solver = backend.solver().unwrap_or(&HostSolver);
        let rounded = Members { group, probes }.round(solver, &[prepared])?.remove(0);
        self.release();
        let parts = rounded.matrices.into_iter().map(|matrix| vec![matrix]).collect();
        Ok(Solved { parts, tokens: Vec::new(), data_free: Vec::from_iter(rounded.is_data_free.then_some(0)) })
    }

    /// A few matrices at a time, whose results go to disk.
    fn routed(&self, inputs: &RoutedInputs, work_files: &WorkFiles) -> Result<Solved> {
        let tokens = inputs.tokens();
        let mut data_free = Vec::new();
        let mut spools = self.group.members.iter().map(|_| work_files.spool()).collect::<Result<Vec<_>>>()?;
        for first in (0..tokens.len()).step_by(self.job.experts_at_once) {
            let wave = first..tokens.len().min(first + self.job.experts_at_once);
            for (matrix, rounded) in wave.clone().zip(self.together(inputs, wave)?) {
                data_free.extend(rounded.is_data_free.then_some(matrix));
                spools.iter_mut().zip(&rounded.matrices).try_for_each(|(spool, part)| spool.push(part))?;
            }
            self.release();
            self.progress.step(0)?;
        }
        let parts = spools.into_iter().map(|spool| spool.finish()).collect::<Result<_>>()?;
        Ok(Solved { parts, tokens, data_free })
    }

    fn together(&self, inputs: &RoutedInputs, wave: Range<usize>) -> Result<Vec<Rounded>> {
        let Self { backend, job, group, probes, .. } = *self;
        let members = Members { group, probes };
        let tokens = inputs.tokens();
        let prepare = |matrix: usize| -> Result<Prepared> {
            let weights = group.weights(job.model, matrix)?;
            let sums = (tokens[matrix] >= MIN_TOKENS).then(|| inputs.sums(backend, matrix, &weights));
            Ok(Prepared { matrix, sums: sums.transpose()?, weights })
        };
        match backend.solver() {
            // A card has one queue, which one thread feeds.
            Some(solver) => members.round(solver, &wave.map(prepare).collect::<Result<Vec<_>>>()?),
            None => {
                let round = |matrix: usize| Ok(members.round(&HostSolver, &[prepare(matrix)?])?.remove(0));
                wave.into_par_iter().with_max_len(1).map(round).collect()
            }
        }
    }
}
