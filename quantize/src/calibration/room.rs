//! How much of the device's memory the rows of a calibration may take.

use std::collections::BTreeMap;

use denforge_archs::Role;
use denforge_formats::Result;
use denforge_kernels::Backend;

use super::batches::batch_tokens;
use super::collect::CollectingNeeds;
use super::job::CalibrationJob;
use super::solve::solving_bytes;
use super::store::Room;
use crate::Choice;

/// The buffers of a stage's widest row that a batch holds at once, in both models and in the sums.
const ACTIVATIONS: usize = 8;

/// The batches of a stream that are on their way to or from pinned memory.
const IN_TRANSIT: usize = 8;

/// What one stage takes beside the kept rows.
#[derive(Default)]
struct Working {
    weights: usize,
    activations: usize,
    sums: usize,
    solver: usize,
}

/// The most that a stage takes on a card.
fn working_bytes<B: Backend>(job: &CalibrationJob, files: &[&[Choice]]) -> Result<usize> {
    let tokens = batch_tokens::<B>().min(job.effort.tokens);
    let mut stages: BTreeMap<usize, Working> = BTreeMap::new();
    for (index, spec) in job.model.specs.iter().enumerate().filter(|(_, spec)| spec.role != Role::Table) {
        let stage = stages.entry(spec.stage).or_default();
        let stored = job.model.info(spec)?.byte_len()?;
        // A tensor that is rearranged as it loads is there once for each model, and twice while one reloads.
        stage.weights += stored * if job.model.is_copied(spec) { 2 + files.len() } else { 1 };
        let at_once = job.experts_at_once.min(spec.matrices());
        for choice in files.iter().map(|choices| &choices[index]) {
            stage.weights += choice.target.byte_len()?;
            let Some(needs) = CollectingNeeds::of(job.model, spec, choice) else { continue };
            let row = size_of::<f32>() * spec.widest_row();
            stage.activations = stage.activations.max(ACTIVATIONS * tokens * row);
            stage.sums = stage.sums.max(needs.sums * files.len().max(at_once));
            stage.solver = stage.solver.max(solving_bytes(spec, choice) * at_once);
        }
    }
    let all = |stage: &Working| stage.weights + stage.sums + stage.activations.max(stage.solver);
    let in_transit = IN_TRANSIT * tokens * size_of::<f32>() * job.model.arch.dimensions().stream_width;
    Ok(in_transit + stages.values().map(all).max().unwrap_or(0))
}

/// `files` has the choices of each output.
pub fn room_on<B: Backend>(backend: &B, job: &CalibrationJob, files: &[&[Choice]]) -> Result<Room> {
    let Some(free) = backend.usage()?.free_bytes else {
        return Ok(Room { on_device: job.held_bytes, pinned: 0 });
    };
    // Allocations are rounded up by as much as an eighth.
    let on_device = (free as usize / 8 * 7).saturating_sub(working_bytes::<B>(job, files)?);
    Ok(Room { on_device, pinned: denforge_platform::memory::available() as usize / 2 })
}
