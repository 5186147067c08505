//! Chooses each tensor's type and encodes it, with or without calibration.

mod calibration;
mod choice;
mod encode;
mod linalg;
mod nvfp4;

pub use calibration::{CalibrationText, encode_calibrated};
pub use choice::{Choice, TypeRules, parse_type};
pub use encode::encode;

// TEMPORARY
pub(crate) fn knob(name: &str, default: f32) -> f32 {
    std::env::var(name).ok().and_then(|v| v.parse().ok()).unwrap_or(default)
}
pub(crate) fn rel() -> f32 {
    static V: std::sync::OnceLock<f32> = std::sync::OnceLock::new();
    *V.get_or_init(|| knob("REL", 0.0))
}
