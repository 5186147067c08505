//! What every chart is drawn in: its frame, its levels and its labels.

use super::html::escape;
use crate::text::plain;

pub const WIDTH: f64 = 760.0;
pub const HEIGHT: f64 = 300.0;
/// The plot's edges.
pub const LEFT: f64 = 64.0;
pub const RIGHT: f64 = WIDTH - 16.0;
pub const TOP: f64 = 14.0;
pub const BOTTOM: f64 = HEIGHT - 46.0;

pub fn text(x: f64, y: f64, anchor: &str, label: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>", escape(label))
}

pub fn level(y: f64, value: f64) -> String {
    let label = plain(value);
    format!("<path d=\"M{LEFT} {y:.1}H{RIGHT}\"/>{}", text(LEFT - 6.0, y + 4.0, "end", &label))
}

/// One, two or five times a power of ten, of which at most five cover the range.
pub fn tick_step(range: f64) -> f64 {
    let power = 10_f64.powf((range / 5.0).log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|times| times * power)
        .find(|step| range / step <= 5.0)
        .unwrap_or(10.0 * power)
}
