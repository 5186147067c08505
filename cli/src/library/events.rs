//! How a running job tells its caller what it does, and how the caller stops it.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use denforge_runtime::Progress;

use super::PlanReport;

/// What a job tells [as it runs](crate::Job::on_progress).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A phase starts with `done` at zero, and ends where the next one starts.
    Step {
        /// Such as "quantizing".
        label: &'a str,
        /// In units of the phase's own.
        done: u64,
        /// Zero where it is not known.
        total: u64,
    },
    /// The phases from here on belong to one of the job's long steps, such as calibrating or verifying.
    Numbered {
        /// Counted from one.
        step: usize,
        /// How many the job has.
        steps: usize,
    },
    /// What is about to be written.
    Planned(&'a PlanReport),
    /// It is in the outcome too.
    Warning(&'a str),
}

/// Stops [a job](crate::Job::cancelled_by) from another thread, or from its own progress. Clones share one state.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    /// The job ends with [`Error::Cancelled`](crate::Error::Cancelled) at its next step.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[derive(Clone)]
pub struct Callback(pub Arc<dyn Fn(Event) + Send + Sync>);

impl Default for Callback {
    fn default() -> Self {
        Self(Arc::new(|_| ()))
    }
}

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Callback")
    }
}

#[derive(Default)]
struct State {
    label: String,
    done: u64,
    total: u64,
    warnings: Vec<String>,
}

/// Turns a job's progress into events, one at a time.
pub struct Listener<'a> {
    callback: &'a Callback,
    cancellation: &'a Cancellation,
    state: Mutex<State>,
}

impl<'a> Listener<'a> {
    pub fn new(callback: &'a Callback, cancellation: &'a Cancellation) -> Self {
        Self { callback, cancellation, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn tell(&self, event: Event) {
        (self.callback.0)(event);
    }

    pub fn warnings(&self) -> Vec<String> {
        self.state().warnings.clone()
    }
}

impl Progress for Listener<'_> {
    fn begin(&self, label: &str, total: u64) {
        let mut state = self.state();
        state.label = label.to_owned();
        state.done = 0;
        state.total = total;
        self.tell(Event::Step { label, done: 0, total });
    }

    fn advance(&self, steps: u64) {
        let mut state = self.state();
        state.done += steps;
        if steps > 0 {
            self.tell(Event::Step { label: &state.label, done: state.done, total: state.total });
        }
    }

    fn warn(&self, message: &str) {
        let mut state = self.state();
        if !state.warnings.iter().any(|told| told == message) {
            state.warnings.push(message.to_owned());
            self.tell(Event::Warning(message));
        }
    }

    fn number(&self, step: usize, steps: usize) {
        self.tell(Event::Numbered { step, steps });
    }

    fn is_cancelled(&self) -> bool {
        self.cancellation.0.load(Ordering::Relaxed)
    }
}
