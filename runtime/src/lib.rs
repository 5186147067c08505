//! Opens models and runs them: stage by stage for measurement, token by token for generation.

mod drafter;
pub mod gate;
mod generator;
mod model;
pub mod placement;
mod progress;
mod sampling;
mod session;
pub mod suite;
pub mod sweep;
pub mod tokenizer;
mod vocabulary;

pub use drafter::Drafter;
pub use generator::{Generator, Tally};
pub use model::Model;
pub use progress::Progress;
pub use sampling::Sampler;
pub use session::{Mark, Sequence, Session};
