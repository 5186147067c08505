//! The library's interface. The command parses its arguments into a [`Job`] and prints the [`Outcome`].

mod display;
mod error;
mod events;
mod job;
mod neighbours;
mod outcome;
mod planned;
mod running;
mod stopwatch;

pub use error::Error;
pub use events::{Cancellation, Event};
pub(crate) use job::Rung;
pub use job::{Job, Type};
pub use neighbours::Neighbours;
pub use outcome::{Comparison, DraftHead, Failure, FileReport, Ladder, Outcome, WriteReport};
pub use planned::{Dropped, PlanReport, PlannedMmproj, PlannedTensor};
