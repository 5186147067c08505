//! How long work tells a person what it is doing.

use denforge_formats::{Error, Result};

use crate::Phase;

pub trait Progress: Sync {
    /// Starts a phase of `total` steps, which ends the one before.
    fn begin(&self, label: &str, total: u64);
    fn advance(&self, steps: u64);
    fn warn(&self, message: &str);

    /// Says that the phases from here on belong to a job's step with this number, counted from one.
    fn number(&self, _step: usize, _steps: usize) {}

    /// Says which phase the work from here on counts for. Unlike `begin`, it shows nothing.
    fn enter(&self, _phase: Phase) {}

    fn is_cancelled(&self) -> bool {
        false
    }

    /// Advances, and ends the work if its caller has cancelled it.
    fn step(&self, steps: u64) -> Result<()> {
        self.advance(steps);
        if self.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }
}

/// Tells nothing.
pub struct Silent;

impl Progress for Silent {
    fn begin(&self, _: &str, _: u64) {}
    fn advance(&self, _: u64) {}
    fn warn(&self, _: &str) {}
}
