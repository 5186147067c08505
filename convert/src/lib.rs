//! The jobs that users ask for: fetch, plan, write, gate, and move into place.

mod evaluation;
mod hub;
mod job;
mod memory;
mod open;
mod output;
mod plan;
mod provenance;
mod source;

pub use evaluation::{Evaluation, GateOptions};
pub use job::{Calibration, Gate, Job, Outcome};
pub use output::{PendingFile, abandon_pending_files, check_destination};
pub use plan::{Method, Plan};
pub use source::Located;
