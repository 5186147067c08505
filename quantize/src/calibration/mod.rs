//! `--method best`: the source and each partly quantized model run side by side, one stage at a time.
//!
//! [`collect`] sums up what some layers are given, [`solve`] rounds them by those statistics, and [`work`]
//! keeps each finished stage for the next run. Only this file knows all three.

mod collect;
mod cost;
mod decoder;
mod effort;
mod job;
mod openings;
mod runner;
mod solve;
mod text;
mod work;
mod writer;

use std::collections::BTreeMap;

use denforge_formats::Result;
use denforge_kernels::Backend;
use denforge_runtime::{Progress, sweep};

pub use collect::CollectingNeeds;
use collect::{Collector, Side};
pub use cost::estimate_seconds;
pub use effort::Effort;
pub use job::{CalibratedFile, CalibrationJob, Coverage, Output};
use solve::Solver;
pub use solve::solving_bytes;
pub use text::CalibrationText;
pub use work::KEPT_STREAMS;
use work::{Follower, Work};
pub use writer::{Sampling, SamplingNeeds};

/// Puts out each file's tensors of the job's stages, up to the last that calibration bears on. The source
/// runs once for all. It goes on after the last stage that an earlier run finished with the same work files.
pub fn encode_calibrated<B: Backend>(
    backend: &B,
    job: &CalibrationJob,
    files: &mut [CalibratedFile],
    progress: &dyn Progress,
) -> Result<()> {
    let batches = sweep::batches(job.windows);
    let mut work = Work::resume(backend, job, &batches, files, progress)?;
    while !work.followers.is_empty() {
        round_stage(job, &mut work, progress)?;
        work.keep()?;
    }
    Ok(())
}

/// Gives each output's model its rounded tensors of the current stage, one input's layers at a time.
fn round_stage<B: Backend>(job: &CalibrationJob, work: &mut Work<B>, progress: &dyn Progress) -> Result<()> {
    let Work { source, followers } = work;
    let mut inputs: BTreeMap<usize, Vec<_>> = BTreeMap::new();
    for (output, Follower { file, runner }) in followers.iter_mut().enumerate() {
        for (spec, choice) in job.data_free(file.choices, source.index) {
            runner.weights.encode(spec, choice, progress, file.work_files)?;
        }
        for (input, group) in job.groups(file.choices, source.index) {
            inputs.entry(input).or_default().push((output, group));
        }
    }
    if inputs.is_empty() {
        return Ok(());
    }
    let collector = Collector { job, source, stage: source.stage()?, progress };
    while let Some((_, groups)) = inputs.pop_first() {
        let probes = collector.probes(&groups[0].1)?;
        let sides = groups.iter().map(|(output, group)| Side { runner: &followers[*output].runner, group });
        let collected = collector.statistics(&Vec::from_iter(sides), inputs.is_empty())?;
        for ((output, group), statistics) in groups.iter().zip(collected) {
            let Follower { file, runner } = &mut followers[*output];
            let solver = Solver { backend: &source.backend, job, group, probes: &probes, progress };
            runner.weights.finished.extend(solver.solve(statistics, file)?);
        }
    }
    Ok(())
}
