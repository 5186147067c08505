//! Chooses each tensor's type and encodes it, with or without calibration.

mod calibration;
mod choice;
mod encode;
mod imatrix;
mod mix;
mod mxfp4;
mod overlay;
mod rounding;
mod rows;
mod sensitivity;
mod shared_scales;
mod shelf;

pub use calibration::{CalibrationText, Coverage, MIN_TOKENS, Output, encode_calibrated};
pub use choice::{Choice, TypeRules, parse_type};
pub use encode::{encode, encode_runs};
pub use imatrix::Imatrix;
pub use mix::Mix;
pub use shared_scales::share_scales;
pub use shelf::Shelf;
