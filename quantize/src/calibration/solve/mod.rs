//! Rounds the layers that share an input, by the statistics that were collected of it.

mod members;

use std::ops::Range;

use denforge_archs::{ProbeKind, Role, TensorSpec};
use denforge_formats::{InputMark, Result, Tensor};
use denforge_kernels::Backend;
use denforge_runtime::{Phase, Progress};
use rayon::prelude::*;

use super::collect::{ProbeSums, RoutedInputs, Seen, Statistics};
use super::job::{CalibratedFile, CalibrationJob, Coverage, Group};
use crate::Choice;
use crate::overlay::Replaced;
use crate::rounding::{HostSolver, MIN_TOKENS};
use members::{Members, Prepared, Rounded, Sums};

pub struct Solver<'a, B: Backend> {
    pub backend: &'a B,
    pub job: &'a CalibrationJob<'a>,
    pub group: &'a Group<'a>,
    pub probes: &'a ProbeSums,
    pub progress: &'a dyn Progress,
}

/// What one matrix takes beside its sums: three factors and its result, and for averages four squares more.
pub fn solving_bytes(spec: &TensorSpec, Choice { target, .. }: &Choice) -> usize {
    let squares = if spec.probes == Some(ProbeKind::Averages) { 7 } else { 3 };
    size_of::<f32>() * (squares * target.columns().pow(2) + target.elements() / spec.matrices())
}

impl<B: Backend> Solver<'_, B> {
    /// The members' tensors, which lie on disk. The file gets the coverage of experts.
    pub fn solve(&self, statistics: Statistics<B>, file: &mut CalibratedFile) -> Result<Replaced> {
        let mark = statistics.range.map_or(Ok(InputMark::Unmarked), |range| range.mark())?;
        let Self { backend, job, group, probes, progress } = *self;
        progress.enter(Phase::Solving);
        let mut spools = group.members.iter().map(|_| file.work_files.spool()).collect::<Result<Vec<_>>>()?;
        let mut tokens = Vec::new();
        let mut data_free = Vec::new();
        let mut keep = |first: usize, wave: Vec<Rounded>| {
            for (matrix, rounded) in (first..).zip(wave) {
                data_free.extend(rounded.is_data_free.then_some(matrix));
                spools.iter_mut().zip(&rounded.matrices).try_for_each(|(spool, part)| spool.push(part))?;
            }
            group.members.iter().for_each(|(spec, _)| job.model.release(spec));
            progress.step(0)
        };
        match statistics.seen {
            Seen::Shared(sums) => {
                let sums = Some(Sums::of(backend, sums.finish()?)?);
                let prepared = Prepared { matrix: 0, weights: group.weights(job.model, 0)?, sums };
                let solver = backend.solver().unwrap_or(&HostSolver);
                keep(0, Members { group, probes, effort: job.effort }.round(solver, &[prepared])?)?;
            }
            Seen::Routed(recorder) => {
                let inputs = recorder.finish()?;
                tokens = inputs.tokens();
                for first in (0..tokens.len()).step_by(job.experts_at_once) {
                    keep(
                        first,
                        self.together(&inputs, first..tokens.len().min(first + job.experts_at_once))?,
                    )?;
                }
            }
        }
        let mut tensors = Replaced::new();
        for ((spec, _), spool) in group.members.iter().zip(spools) {
            let mut parts = spool.finish()?;
            let name = &spec.name;
            if spec.is_routed() {
                let tensor = name.clone();
                file.coverage.push(Coverage { tensor, tokens: tokens.clone(), data_free: data_free.clone() });
            } else if !data_free.is_empty() {
                progress.warn(&format!(
                    "{name}: calibration gave it no usable input, so it is rounded without data"
                ));
            }
            if matches!(spec.role, Role::Grouped { .. }) && !spec.is_stack() {
                let data = parts.iter().map(Tensor::data).collect::<Vec<_>>().concat();
                parts = vec![Tensor::new(parts[0].encoding(), spec.shape.clone(), data)?];
            }
            tensors.insert(name.clone(), parts.into_iter().map(|part| part.with_mark(mark)).collect());
        }
        progress.enter(Phase::Passes);
        Ok(tensors)
    }

    fn together(&self, inputs: &RoutedInputs<B>, wave: Range<usize>) -> Result<Vec<Rounded>> {
        let Self { backend, job, group, probes, .. } = *self;
        let members = Members { group, probes, effort: job.effort };
        let tokens = inputs.tokens();
        let prepare = |matrix: usize| -> Result<Prepared> {
            let weights = group.weights(job.model, matrix)?;
            let sums = (tokens[matrix] >= MIN_TOKENS)
                .then(|| Sums::of(backend, inputs.sums(backend, matrix, &weights)?));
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
