//! One module for each thing that a user can ask for.

mod conversion;
mod edit;
mod evaluation;
mod merge;
mod mmproj;
mod update;
mod verification;

pub use conversion::{Conversion, Converted, Gate, Outputs};
pub use edit::{Edit, Edited};
pub use evaluation::{Evaluation, GateOptions, Judged};
pub use merge::Merge;
pub use mmproj::Mmproj;
pub use update::Update;
pub use verification::Verification;
