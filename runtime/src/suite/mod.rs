//! The gates that judge a model as it runs: its cache, its text, its memory and its speed.
//!
//! Each measures, and then lists its faults. None can pass on having measured nothing.

pub mod agreement;
pub mod cache;
pub mod coherence;
pub mod memory;
pub mod needle;
pub mod negative;
pub mod prediction;
pub mod repro;
pub mod speed;
mod subject;

pub use subject::Subject;

const SHORTEST_CONTEXT: usize = 1024;

/// 1024, 2048 and so on, and then `context`.
fn doublings(context: usize) -> impl Iterator<Item = usize> {
    let shorter = (0..).map(|power| SHORTEST_CONTEXT << power).take_while(move |&length| length < context);
    shorter.chain([context])
}
