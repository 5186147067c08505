//! How long work tells a person what it is doing.

pub trait Progress: Sync {
    /// Starts a phase of `total` steps, which ends the one before.
    fn begin(&self, label: &str, total: u64);
    fn advance(&self, steps: u64);
    fn warn(&self, message: &str);
}

/// Tells nothing.
pub struct Silent;

impl Progress for Silent {
    fn begin(&self, _: &str, _: u64) {}
    fn advance(&self, _: u64) {}
    fn warn(&self, _: &str) {}
}
