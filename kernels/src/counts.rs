//! Counts of a card's work. Unlike times, they are the same under the emulator.

use std::ops::AddAssign;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;

/// Since the card was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub bytes_to_card: u64,
    pub bytes_from_card: u64,
    /// The times that the host waited for all of the card's queued work.
    pub waits: u64,
    pub launches: u64,
    /// Those of matrix products, attention, sums over tokens and the solver, each with its addition.
    pub tensor_core_multiplications: u64,
    pub other_multiplications: u64,
}

impl Counts {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            bytes_to_card: self.bytes_to_card - earlier.bytes_to_card,
            bytes_from_card: self.bytes_from_card - earlier.bytes_from_card,
            waits: self.waits - earlier.waits,
            launches: self.launches - earlier.launches,
            tensor_core_multiplications: self.tensor_core_multiplications
                - earlier.tensor_core_multiplications,
            other_multiplications: self.other_multiplications - earlier.other_multiplications,
        }
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.bytes_to_card += more.bytes_to_card;
        self.bytes_from_card += more.bytes_from_card;
        self.waits += more.waits;
        self.launches += more.launches;
        self.tensor_core_multiplications += more.tensor_core_multiplications;
        self.other_multiplications += more.other_multiplications;
    }
}

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Ordering::Relaxed);
    }

    fn read(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// The running [`Counts`].
#[derive(Default)]
pub(crate) struct Counters {
    pub bytes_to_card: Counter,
    pub bytes_from_card: Counter,
    pub waits: Counter,
    pub launches: Counter,
    pub tensor_core_multiplications: Counter,
    pub other_multiplications: Counter,
}

impl Counters {
    pub fn read(&self) -> Counts {
        Counts {
            bytes_to_card: self.bytes_to_card.read(),
            bytes_from_card: self.bytes_from_card.read(),
            waits: self.waits.read(),
            launches: self.launches.read(),
            tensor_core_multiplications: self.tensor_core_multiplications.read(),
            other_multiplications: self.other_multiplications.read(),
        }
    }
}
