//! Chooses each tensor's type and encodes it, with or without calibration.

mod calibration;
mod choice;
mod encode;
mod fp4_inputs;
mod imatrix;
mod importance;
mod mix;
mod mxfp4;
mod overlay;
mod recipe;
mod rounding;
mod sensitivity;
mod shared_scales;
mod texts;
mod training;
mod tuning;
mod work_files;

pub use calibration::{
    CalibratedFile, CalibrationJob, CalibrationText, CollectingNeeds, Coverage, Effort, Estimator,
    GateTokens, Output, STREAM_COPIES, Sampling, SamplingNeeds, Workload, encode_calibrated, solving_bytes,
    tokens_in,
};
pub use choice::{Choice, FP8, Fp4Inputs, TypeRules, kept_type, parse_type};
pub use encode::{encode, encode_runs};
pub use fp4_inputs::{Fp4Costs, ShareCost, Smoothing, Units};
pub use imatrix::Imatrix;
pub use importance::Importance;
pub use mix::{Mix, Sensitivity, Spare};
pub use recipe::Recipe;
pub use rounding::{HostSolver, MIN_TOKENS};
pub use sensitivity::{Change, Piloting, SensitivityNeeds};
pub use shared_scales::share_scales;
pub use training::{Held, TrainingNeeds, is_trainable, train};
pub use work_files::WorkFiles;
