//! Estimates a job's peak memory from shapes alone, and fits the job to a limit.

mod phases;
mod scratch;
mod stages;

use denforge_formats::{Error, Result, ensure};
use denforge_kernels::cpu;
use denforge_quantize::{Change, Choice, Sampling};
use denforge_runtime::Model;
use denforge_runtime::gate::WritingRoom;

pub(crate) use phases::MOST_HELD_ROW_BYTES;

use phases::Granted;

/// One of the files that a job writes.
#[derive(Clone, Copy)]
pub(crate) struct PlannedFile<'a> {
    /// One for each spec. A mix has its coarsest types here, since the others are not yet chosen.
    pub choices: &'a [Choice],
    pub is_mix: bool,
}

#[derive(Default)]
pub(crate) struct Work<'a> {
    pub files: Vec<PlannedFile<'a>>,
    /// Or else the files that it judges.
    pub judged: &'a [Model],
    /// The tokens in one of the gate's windows, and in all of them.
    pub gate: Option<(usize, usize)>,
    /// The most tokens that each prompt has with its answer.
    pub answers: Vec<usize>,
    pub calibration_tokens: usize,
    pub trained_tokens: usize,
    /// Of the files that are trained, whose tensors wait on disk until then.
    pub trained_bytes: u64,
    /// What it measures, for a mix and for a share of FP4 activations.
    pub measured: Vec<Change>,
    /// What writing an `mmproj` file holds.
    pub tower_bytes: usize,
}

/// The share of a limit that buffers may take while they wait to be reused.
const IDLE_ONE_IN: u64 = 8;

/// What a job may do at once.
#[derive(Clone, Copy, Default)]
pub(crate) struct Allotment {
    /// An estimate, for the CPU.
    pub peak: u64,
    /// The disk that it takes beside its outputs.
    pub scratch_bytes: u64,
    /// Of the gate's models together.
    pub held_tokens: usize,
    pub experts_at_once: usize,
    /// The same, while a mix is measured.
    pub piloted_experts_at_once: usize,
    /// Of calibration's streams and inputs. The rest lie on disk.
    pub held_row_bytes: usize,
    pub sampling: Sampling,
    pub writing: WritingRoom,
}

/// `limit` is the user's, and counts mapped weights while they are in use. The machine's counts only what
/// cannot be read again from disk; unless it `binds`, it shapes the job but never refuses it.
pub(crate) fn allot(model: &Model, work: &Work, limit: Option<u64>, binds: bool) -> Result<Allotment> {
    let machine = denforge_platform::memory::limit().unwrap_or(u64::MAX);
    let idle = cpu::limit_idle_bytes((limit.unwrap_or(u64::MAX).min(machine) / IDLE_ONE_IN) as usize);
    let mut allotment = Allotment { scratch_bytes: scratch::bytes(model, work), ..Allotment::default() };
    for phase in phases::of(model, work, idle) {
        let held = phase.held as u64;
        let mapped = phase.mapped as u64;
        let [fewest, most] = phase.units;
        let spare = limit.unwrap_or(u64::MAX).saturating_sub(mapped + held);
        // What may stay in memory gets what the units leave, and at least half.
        let beyond_fewest = spare.saturating_sub((fewest * phase.unit_bytes) as u64);
        let beyond_most = spare.saturating_sub((most * phase.unit_bytes) as u64);
        let kept = (phase.keepable as u64).min(beyond_most.max(beyond_fewest / 2));
        // Other programs and the file cache need some of the machine.
        let room = (spare - kept).min(machine.saturating_sub(held) / 2);
        let units = (room as usize / phase.unit_bytes.max(1)).min(most).max(fewest);
        let held = held + (units * phase.unit_bytes) as u64;
        let problem = |bytes: u64| {
            format!("{}: {} needs about {} MB", model.path.display(), phase.name, bytes.div_ceil(1_000_000))
        };
        ensure!(
            limit.is_none_or(|limit| held + mapped <= limit),
            "{}, which is over --max-memory; raise it{}",
            problem(held + mapped),
            phase.way_out
        );
        if binds && held > machine {
            return Err(Error::environment(format!(
                "{} of memory, and this process may have {} MB; use a larger machine{}",
                problem(held),
                machine / 1_000_000,
                phase.way_out
            )));
        }
        allotment.peak = allotment.peak.max(held + mapped + kept);
        (phase.set)(&mut allotment, Granted { units, kept_bytes: kept as usize });
    }
    Ok(allotment)
}
