//! One module for each thing that a user can ask for.

mod conversion;
mod edit;
mod evaluation;
mod merge;
mod update;
mod verification;

pub use conversion::{Conversion, Converted, Gate};
pub use edit::{Edit, Edited};
pub use evaluation::{Evaluation, GateOptions, Judged};
pub use merge::Merge;
pub use update::Update;
pub use verification::Verification;
