//! Encodes the layers that share an input, from what calibration saw of it.

use std::ops::Range;

use denforge_archs::{Batch, Role, Tapped};
use denforge_formats::{Fp4Scale, InputMark, Result, Tensor};
use denforge_kernels::Backend;
use denforge_runtime::Progress;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::input_range::InputRange;
use super::members::{Members, Prepared, Rounded};
use super::routed::{RoutedInputs, RoutedRecorder};
use super::statistics::Statistics;
use crate::WorkFiles;
use crate::rounding::{HostSolver, MIN_TOKENS};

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
    Routed(RoutedRecorder),
}

pub struct Group<'a, B: Backend> {
    backend: &'a B,
    work_files: &'a WorkFiles,
    members: Members<'a>,
    seen: Seen<'a, B>,
    /// Only for a static scale.
    range: Option<InputRange>,
}

impl<'a, B: Backend> Group<'a, B> {
    pub fn new(
        backend: &'a B,
        work_files: &'a WorkFiles,
        members: Members<'a>,
        has_static_scale: bool,
    ) -> Result<Self> {
        let (spec, choice) = members.tensors[0];
        let seen = match spec.role {
            Role::Experts { .. } | Role::Grouped { .. } => {
                Seen::Routed(RoutedRecorder::new(work_files, spec.matrices(), choice.target.columns())?)
            }
            _ => Seen::Shared(Statistics::new(backend, &members.weights(0)?)?),
        };
        let range = (has_static_scale && choice.fp4_inputs).then(InputRange::default);
        Ok(Self { backend, work_files, members, seen, range })
    }

    /// With the static scale that the inputs call for, if one is wanted.
    pub fn mark(&self) -> InputMark {
        self.range
            .as_ref()
            .map_or(InputMark::Unmarked, |range| InputMark::Fp4(Fp4Scale::Static(range.scale())))
    }

    pub fn add(&mut self, expected: &Tapped<B>, mut found: Tapped<B>, batch: &Batch) -> Result<()> {
        if let Some(range) = &mut self.range {
            range.add(self.backend, &found.input)?;
        }
        found.apply_gates(self.backend)?;
        match &mut self.seen {
            Seen::Shared(statistics) => statistics.add(expected, &found, &batch.positions),
            Seen::Routed(recorder) => recorder.add(self.backend, expected, &found, &batch.positions),
        }
    }

    /// Each member's parts. So many experts are solved `at_once`, which changes no result.
    pub fn encode(
        self,
        at_once: usize,
        progress: &dyn Progress,
        coverage: &mut Vec<Coverage>,
    ) -> Result<Vec<Vec<Tensor>>> {
        let Self { backend, work_files, members, seen, .. } = self;
        let release = || members.tensors.iter().for_each(|(spec, _)| members.model.release(spec));
        let mut encoded: Vec<Vec<Tensor>>;
        let mut data_free = Vec::new();
        let mut tokens = Vec::new();
        match seen {
            Seen::Shared(statistics) => {
                let prepared =
                    Prepared { matrix: 0, weights: members.weights(0)?, sums: Some(statistics.finish()?) };
                let rounded = members.round(backend.solver().unwrap_or(&HostSolver), &[prepared])?.remove(0);
                data_free.extend(rounded.is_data_free.then_some(0));
                encoded = rounded.matrices.into_iter().map(|matrix| vec![matrix]).collect();
                release();
            }
            Seen::Routed(recorder) => {
                let inputs = recorder.finish()?;
                tokens = inputs.tokens();
                let mut spools =
                    members.tensors.iter().map(|_| work_files.spool()).collect::<Result<Vec<_>>>()?;
                for first in (0..tokens.len()).step_by(at_once) {
                    let wave = first..tokens.len().min(first + at_once);
                    for (matrix, rounded) in
                        wave.clone().zip(round_together(backend, &members, &inputs, wave)?)
                    {
                        data_free.extend(rounded.is_data_free.then_some(matrix));
                        spools
                            .iter_mut()
                            .zip(&rounded.matrices)
                            .try_for_each(|(spool, part)| spool.push(part))?;
                    }
                    release();
                    progress.step(0)?;
                }
                encoded = spools.into_iter().map(|spool| spool.finish()).collect::<Result<_>>()?;
            }
        }
        for ((spec, _), parts) in members.tensors.iter().zip(&mut encoded) {
            if let Role::Experts { .. } = spec.role {
                let tensor = spec.name.clone();
                coverage.push(Coverage { tensor, tokens: tokens.clone(), data_free: data_free.clone() });
            } else if !data_free.is_empty() {
                let name = &spec.name;
                progress.warn(&format!(
                    "{name}: calibration gave it no usable input, so it is rounded without data"
                ));
            }
            if matches!(spec.role, Role::Grouped { .. }) && !spec.is_stack() {
                let data = parts.iter().map(Tensor::data).collect::<Vec<_>>().concat();
                *parts = vec![Tensor::new(parts[0].encoding(), spec.shape.clone(), data)?];
            }
        }
        Ok(encoded)
    }
}

fn round_together<B: Backend>(
    backend: &B,
    members: &Members,
    inputs: &RoutedInputs,
    matrices: Range<usize>,
) -> Result<Vec<Rounded>> {
    let tokens = inputs.tokens();
    let prepare = |matrix: usize| -> Result<Prepared> {
        let weights = members.weights(matrix)?;
        let sums = (tokens[matrix] >= MIN_TOKENS).then(|| inputs.sums(backend, matrix, &weights));
        Ok(Prepared { matrix, sums: sums.transpose()?, weights })
    };
    match backend.solver() {
        // A card has one queue, which one thread feeds.
        Some(solver) => members.round(solver, &matrices.map(prepare).collect::<Result<Vec<_>>>()?),
        None => {
            let round = |matrix: usize| Ok(members.round(&HostSolver, &[prepare(matrix)?])?.remove(0));
            matrices.into_par_iter().with_max_len(1).map(round).collect()
        }
    }
}
