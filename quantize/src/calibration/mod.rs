//! `--method best`: the source and each partly quantized model run side by side, one stage at a time.
//!
//! [`collect`] sums up what some layers are given, [`solve`] rounds them by those statistics, and [`work`]
//! moves the models on and saves them for the next run. Only this file knows all three.

mod batches;
mod checkpoint;
mod collect;
mod cost;
mod effort;
mod job;
mod last_layer;
mod openings;
mod pilot;
mod room;
mod runner;
mod solve;
mod store;
mod text;
mod tied;
mod work;
mod writer;

use std::collections::BTreeMap;

use denforge_formats::Result;
use denforge_kernels::{Activations, Backend};
use denforge_runtime::Progress;

pub(crate) use batches::Batches;
pub(crate) use checkpoint::BYTES_PER_SECOND;
pub use collect::CollectingNeeds;
use collect::{Collector, Side};
pub use cost::{Estimator, GateTokens, Workload, tokens_in};
pub use effort::Effort;
use job::Group;
pub use job::{CalibratedFile, CalibrationJob, Coverage, Output};
pub(crate) use job::{input_of, is_tied_head, tied_head};
pub(crate) use pilot::Pilot;
use solve::Solver;
pub use solve::solving_bytes;
pub use text::CalibrationText;
pub(crate) use text::WINDOW_TOKENS;
pub use work::STREAM_COPIES;
use work::{Follower, Work};
pub use writer::{Sampling, SamplingNeeds};

/// Puts out each file's tensors of the job's stages, up to the last that calibration bears on. The source
/// runs once for all. It goes on from the last checkpoint that an earlier run left in the same work files.
pub fn encode_calibrated<B: Backend>(
    backend: &B,
    job: &CalibrationJob,
    files: &mut [CalibratedFile],
    progress: &dyn Progress,
) -> Result<()> {
    let batches = Batches::of::<B>(job.windows);
    let mut work = Work::resume(backend, job, &batches, files, progress)?;
    if work.source.index == 0 {
        tied::round_tied_heads(backend, job, &mut work.followers, progress)?;
    }
    while !work.followers.is_empty() {
        round_stage(job, &batches, &mut work, progress)?;
        work.advance()?;
    }
    Ok(())
}

/// Gives each output's model its rounded tensors of the current stage, one input's layers at a time.
fn round_stage<'a, B: Backend>(
    job: &CalibrationJob<'a>,
    batches: &Batches,
    work: &mut Work<'a, B>,
    progress: &dyn Progress,
) -> Result<()> {
    let Work { source, followers, .. } = work;
    let mut inputs: BTreeMap<usize, BTreeMap<usize, Group>> = BTreeMap::new();
    for (output, Follower { file, runner, .. }) in followers.iter_mut().enumerate() {
        for (spec, choice) in job.data_free(file.choices, source.index) {
            if !runner.weights.finished.contains_key(&spec.name) {
                runner.weights.encode(spec, choice, progress, file.work_files)?;
            }
        }
        for (input, group) in job.groups(file.choices, source.index) {
            inputs.entry(input).or_default().insert(output, group);
        }
    }
    if inputs.is_empty() {
        return Ok(());
    }
    source.load()?;
    let backend = &source.backend.with_activations(Activations::Rough);
    let collector = Collector { backend, job, batches, progress };
    while let Some((_, groups)) = inputs.pop_first() {
        let mut sides = Vec::new();
        for (output, follower) in followers.iter_mut().enumerate() {
            sides.extend(groups.get(&output).map(|group| Side { runner: &mut follower.runner, group }));
        }
        let probes = collector.probes(source, sides[0].group)?;
        let collected = collector.statistics(source, &mut sides, inputs.is_empty())?;
        for ((&output, group), statistics) in groups.iter().zip(collected) {
            let Follower { file, runner, .. } = &mut followers[output];
            let solver = Solver { backend, job, group, probes: &probes, progress };
            runner.weights.finished.extend(solver.solve(statistics, file.work_files, file.coverage)?);
        }
    }
    Ok(())
}
