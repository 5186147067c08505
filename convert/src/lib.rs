//! The jobs that users ask for: fetch, plan, write, gate, and move into place.

mod card;
mod compat;
mod edit;
mod evaluation;
mod export;
mod guidance;
mod hub;
mod job;
mod memory;
mod merge;
mod open;
mod output;
mod part;
mod plan;
mod plan_file;
mod planner;
mod provenance;
mod source;
mod target;
mod update;
mod workspace;

pub use edit::Edit;
pub use evaluation::{Evaluation, GateOptions};
pub use guidance::Calibration;
pub use job::{Gate, Job, Outcome};
pub use merge::Merge;
pub use output::{abandon_pending_files, check_destination, scratch_folder, write_whole};
pub use part::Part;
pub use plan::{Method, Plan};
pub use planner::{Size, Types};
pub use source::Located;
pub use target::Format;
pub use update::Update;
pub use workspace::write_large;
