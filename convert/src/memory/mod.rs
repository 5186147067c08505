//! Estimates a job's peak memory from shapes alone, and fits the job to a limit.

mod limits;
mod phases;

use denforge_formats::{Error, Result, ensure};
use denforge_kernels::cpu;
use denforge_runtime::Model;

pub(crate) use phases::{Work, scratch_bytes};

/// The share of a limit that buffers may take while they wait to be reused.
const IDLE_ONE_IN: u64 = 8;

/// What a job may do at once.
#[derive(Clone, Copy)]
pub(crate) struct Allotment {
    /// An estimate, for the CPU.
    pub peak: u64,
    /// Of the gate's models together.
    pub held_tokens: usize,
    pub sampled_runs: usize,
}

/// `limit` is the user's, and counts mapped weights while they are in use. The machine's counts only what
/// cannot be read again from disk; unless it `binds`, it shapes the job but never refuses it.
pub(crate) fn allot(model: &Model, work: &Work, limit: Option<u64>, binds: bool) -> Result<Allotment> {
    let machine = limits::of_machine().unwrap_or(u64::MAX);
    let idle = cpu::limit_idle_bytes((limit.unwrap_or(u64::MAX).min(machine) / IDLE_ONE_IN) as usize);
    let mut allotment = Allotment { peak: 0, held_tokens: 0, sampled_runs: usize::MAX };
    for phase in phases::of(model, work, idle) {
        let held = phase.held as u64;
        let mapped = phase.mapped as u64;
        let [fewest, most] = phase.units;
        let room = limit.unwrap_or(u64::MAX).saturating_sub(mapped).min(machine).saturating_sub(held);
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
        allotment.peak = allotment.peak.max(held + mapped);
        (phase.set)(&mut allotment, units);
    }
    Ok(allotment)
}
