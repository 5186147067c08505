//! The jobs that users ask for: fetch, plan, write, gate, and move into place.

mod compat;
mod evaluation;
mod export;
mod guidance;
mod hub;
mod job;
mod memory;
mod open;
mod output;
mod plan;
mod plan_file;
mod planner;
mod provenance;
mod source;
mod target;

pub use evaluation::{Evaluation, GateOptions};
pub use guidance::Calibration;
pub use job::{Gate, Job, Outcome};
pub use output::{PendingFile, abandon_pending_files, check_destination, scratch_folder, write_whole};
pub use plan::{Method, Plan};
pub use planner::{Size, Types};
pub use source::Located;
pub use target::Format;
