//! The jobs that users ask for. Each module uses only those listed before it: `public`, `disk`,
//! `work`, `source`, `output`, `memory`, `plan`, `jobs`.

mod disk;
mod jobs;
mod memory;
mod output;
mod plan;
pub mod public;
mod source;
mod work;

pub use disk::{Claims, abandon_pending_files, scratch_folder, write_whole};
pub use jobs::{
    Conversion, Converted, Edit, Edited, Evaluation, Gate, GateOptions, Judged, Merge, Mmproj, Outputs,
    Update, Verification,
};
pub use output::{Credits, Format, write_large};
pub use plan::{
    Amount, Calibration, CalibrationPlan, CheaperChoice, Estimate, Fit, Footprint, Method, Part, Plan,
    Serving, Size, Types,
};
pub use source::{Located, NamedSource, files_of, pack_beside};
