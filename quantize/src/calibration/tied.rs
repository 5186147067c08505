//! Rounds an embedding that is also the head. Most of the KLD that it adds comes from its work as the head.

use denforge_formats::Result;
use denforge_kernels::Backend;
use denforge_runtime::Progress;

use super::batches::Batches;
use super::job::{CalibrationJob, calibrated_tied_head};
use super::pilot::Pilot;
use super::work::Follower;
use crate::texts::spread;

/// Gives each model its embedding. The first stage needs it, so a pilot runs ahead to the head.
pub fn round_tied_heads<B: Backend>(
    backend: &B,
    job: &CalibrationJob,
    followers: &mut [Follower<B>],
    progress: &dyn Progress,
) -> Result<()> {
    let model = job.model;
    let mut tied = Vec::new();
    for Follower { file, runner, .. } in followers {
        tied.extend(calibrated_tied_head(model, file.choices).map(|index| (index, &*file, runner)));
    }
    let Some(&(_, first, _)) = tied.first() else { return Ok(()) };
    let effort = job.effort.of_pilot();
    let windows = &spread(job.windows, job.windows.len() * effort.tokens / job.effort.tokens.max(1));
    let job = CalibrationJob { windows, effort, stages: 0..=usize::MAX, has_static_scales: false, ..*job };
    let batches = Batches::of::<B>(windows);
    let mut pilot = Pilot::new(backend, &job, &batches, &[first.choices], first.work_files, progress)?;
    pilot.advance_to_head()?;
    for (index, file, runner) in tied {
        let [head] = pilot.round_head(index, [file.choices])?;
        runner.weights.finished.extend(head);
    }
    Ok(())
}
