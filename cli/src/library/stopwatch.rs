//! Notes the seconds and a card's counts of each phase of a job.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use denforge_kernels::{Backend, Counts};
use denforge_runtime::{Costs, Phase, Progress};

struct Laps {
    finished: Costs,
    current: Phase,
    since: Instant,
    counts_before: Counts,
}

/// Passes all other progress on.
pub struct Stopwatch<'a, B> {
    backend: &'a B,
    progress: &'a dyn Progress,
    laps: Mutex<Laps>,
}

impl<'a, B: Backend> Stopwatch<'a, B> {
    pub fn start(backend: &'a B, progress: &'a dyn Progress) -> Self {
        let laps = Laps {
            finished: Costs::default(),
            current: Phase::Preparing,
            since: Instant::now(),
            counts_before: backend.counts().unwrap_or_default(),
        };
        Self { backend, progress, laps: Mutex::new(laps) }
    }

    /// Books what has passed since the last call to the current phase.
    fn lap(&self) -> MutexGuard<'_, Laps> {
        let mut laps = self.laps.lock().unwrap_or_else(PoisonError::into_inner);
        let Laps { current, since, counts_before, .. } = *laps;
        let now = Instant::now();
        let counts = self.backend.counts();
        laps.finished.add(current, (now - since).as_secs_f64(), counts.map(|all| all.since(counts_before)));
        laps.since = now;
        laps.counts_before = counts.unwrap_or_default();
        laps
    }

    pub fn costs(&self) -> Costs {
        self.lap().finished.clone()
    }
}

impl<B: Backend> Progress for Stopwatch<'_, B> {
    fn enter(&self, phase: Phase) {
        self.lap().current = phase;
    }

    fn begin(&self, label: &str, total: u64) {
        self.progress.begin(label, total);
    }

    fn advance(&self, steps: u64) {
        self.progress.advance(steps);
    }

    fn warn(&self, message: &str) {
        self.progress.warn(message);
    }

    fn number(&self, step: usize, steps: usize) {
        self.progress.number(step, steps);
    }

    fn is_cancelled(&self) -> bool {
        self.progress.is_cancelled()
    }
}
