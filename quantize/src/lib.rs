//! Chooses each tensor's type and encodes it, with or without calibration.

mod calibration;
mod choice;
mod encode;

mod nvfp4;
mod rows;

pub use calibration::{CalibrationText, Coverage, MIN_TOKENS, encode_calibrated};
pub use choice::{Choice, TypeRules, parse_type};
pub use encode::{encode, encode_parts};
