//! Numbers the long steps of a conversion for its progress.

use std::cell::Cell;

use denforge_runtime::Progress;

use super::checked::Checked;

pub struct Steps<'a> {
    progress: &'a dyn Progress,
    begun: Cell<usize>,
    count: usize,
}

impl<'a> Steps<'a> {
    /// Every job writes and verifies. Before that it may choose a mix, measure activations, and sample
    /// text, calibrate and train.
    pub fn of(checked: &Checked, progress: &'a dyn Progress) -> Self {
        let measurements = usize::from(checked.mixes) + usize::from(checked.prepares_fp4);
        let count = 2 + measurements + 2 * usize::from(checked.text.is_some()) + usize::from(checked.trains);
        Self { progress, begun: Cell::new(0), count }
    }

    pub fn next(&self) {
        self.begun.set(self.begun.get() + 1);
        self.progress.number(self.begun.get(), self.count);
    }
}
