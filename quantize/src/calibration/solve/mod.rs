//! Rounds the layers that share an input, by the statistics that were collected of it.

mod caution;
mod members;
mod strays;

use std::ops::{Deref, Range};

use denforge_archs::{ProbeKind, Role, TensorSpec};
use denforge_formats::{InputMark, Result, Tensor};
use denforge_kernels::Backend;
use denforge_runtime::{Phase, Progress};
use rayon::prelude::*;

use super::collect::{ProbeSums, RoutedInputs, Seen, Statistics, Sums};
use super::job::{CalibrationJob, Coverage, Group};
use crate::overlay::Replaced;
use crate::rounding::{HostSolver, MIN_TOKENS, working_bytes};
use crate::tuning::Tuning;
use crate::{Choice, WorkFiles};
use caution::round_soundly;
use members::{Members, Prepared, Rounded, SumsView};

pub struct Solver<'a, B: Backend> {
    pub backend: &'a B,
    pub job: &'a CalibrationJob<'a>,
    pub group: &'a Group<'a>,
    pub probes: &'a ProbeSums,
    pub progress: &'a dyn Progress,
}

/// The most that one matrix takes beside its sums: three squares, its panels, and its result before and after
/// packing. With averages it has those, and three squares of its own.
pub fn solving_bytes(spec: &TensorSpec, Choice { target, .. }: &Choice) -> usize {
    const RESULT_BYTES: usize = 3;
    let columns = target.columns();
    let weights = target.elements() / spec.matrices();
    let squares = if spec.probes == Some(ProbeKind::Averages) { 7 } else { 3 };
    // Experts are solved side by side, a thread to each.
    let threads = if spec.matrices() > 1 { 1 } else { rayon::current_num_threads() };
    size_of::<f32>() * squares * columns.pow(2)
        + working_bytes(weights / columns, columns, threads)
        + RESULT_BYTES * weights
}

impl<B: Backend> Solver<'_, B> {
    /// The members' tensors, which lie on disk. `coverage` gets that of experts.
    pub fn solve(
        &self,
        statistics: Statistics<B>,
        work_files: &WorkFiles,
        coverage: &mut Vec<Coverage>,
    ) -> Result<Replaced> {
        let mark = statistics.range.map_or(Ok(InputMark::Unmarked), |range| range.mark())?;
        let Self { job, group, progress, .. } = *self;
        progress.enter(Phase::Solving);
        let mut spools = group.members.iter().map(|_| work_files.spool()).collect::<Result<Vec<_>>>()?;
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
                let collected = Collected {
                    matrix: 0,
                    sums: Some(sums.finish()?),
                    weights: group.weights(job.model, 0)?,
                };
                keep(0, self.round(&[collected], rayon::current_num_threads())?)?;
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
                coverage.push(Coverage { tensor, tokens: tokens.clone(), data_free: data_free.clone() });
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
        let Self { backend, job, group, .. } = *self;
        let tokens = inputs.tokens();
        let collect = |matrix: usize| -> Result<Collected<B>> {
            let weights = group.weights(job.model, matrix)?;
            let sums = (tokens[matrix] >= MIN_TOKENS).then(|| inputs.sums(backend, matrix, &weights));
            Ok(Collected { matrix, sums: sums.transpose()?, weights })
        };
        if backend.solver().is_some() {
            // A card has one queue, which one thread feeds.
            return self.round(&wave.map(collect).collect::<Result<Vec<_>>>()?, 1);
        }
        let threads = rayon::current_num_threads().div_ceil(wave.len());
        let round = |matrix: usize| Ok(self.round(&[collect(matrix)?], threads)?.remove(0));
        wave.into_par_iter().with_max_len(1).map(round).collect()
    }

    /// With the device's own solver, or else with the host's on so many threads.
    fn round(&self, wave: &[Collected<B>], threads: usize) -> Result<Vec<Rounded>> {
        let Self { backend, job, group, probes, .. } = *self;
        let members = Members { group, probes, effort: job.effort, threads, caution: Tuning::CAUTIONS[0] };
        if let Some(solver) = backend.solver() {
            let wave: Vec<_> = wave.iter().map(|collected| collected.prepared(collected.buffers())).collect();
            return round_soundly(members, solver, &wave);
        }
        let download = |collected| Collected::buffers(collected).map(|sums| backend.download(sums)).collect();
        let values: Vec<Vec<_>> = wave.iter().map(download).collect::<Result<_>>()?;
        let wave = wave
            .iter()
            .zip(&values)
            .map(|(collected, values)| collected.prepared(values.iter().map(Deref::deref)));
        round_soundly(members, &HostSolver, &Vec::from_iter(wave))
    }
}

/// One matrix of each member, with its sums on the device.
struct Collected<B: Backend> {
    matrix: usize,
    weights: Vec<Tensor>,
    sums: Option<Sums<B>>,
}

impl<B: Backend> Collected<B> {
    /// The Gram matrix, and then the drifts.
    fn buffers(&self) -> impl Iterator<Item = &B::Buf> {
        self.sums.iter().flat_map(|sums| std::iter::once(&sums.gram).chain(&sums.drifts))
    }

    /// `buffers` are its own, in the form that a solver takes.
    fn prepared<'a, T: ?Sized>(&'a self, mut buffers: impl Iterator<Item = &'a T>) -> Prepared<'a, T> {
        let sums = self.sums.as_ref().zip(buffers.next());
        let sums = sums.map(|(sums, gram)| SumsView {
            tokens: sums.tokens,
            gram,
            firsts: &sums.firsts,
            drifts: buffers.collect(),
        });
        Prepared { matrix: self.matrix, weights: &self.weights, sums }
    }
}
