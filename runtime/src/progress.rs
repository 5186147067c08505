//! How long work tells a person what it is doing.

pub trait Progress: Sync {
    /// Starts a phase of `total` steps, which ends the one before.
    fn begin(&self, label: &str, total: u64);
    fn advance(&self, steps: u64);
    fn warn(&self, message: &str);
}
