//! Opens models and runs them: stage by stage for measurement, token by token for generation.

pub mod decoder;
mod drafter;
pub mod gate;
pub mod generation;
mod generator;
mod model;
mod phases;
pub mod placement;
pub mod precision;
mod progress;
mod sampling;
mod session;
pub mod suite;
pub mod sweep;
pub mod tokenizer;
pub mod transform;
mod vocabulary;

pub use drafter::Drafter;
pub use generator::{Generator, Tally};
pub use model::{Model, PART_COUNT_KEY, PART_INDEX_KEY, part_of};
pub use phases::{Costs, Phase, PhaseCost};
pub use progress::{Progress, Silent};
pub use sampling::{Sampler, Sampling};
pub use session::{Mark, Sequence, Session};
