//! Charts as inline SVG.

use super::html::escape;
use crate::text::figure;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 260.0;
/// The plot's edges.
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = HEIGHT - 46.0;
const MAX_LABELS: usize = 5;

pub enum Shape {
    /// Side by side, from zero.
    Bars,
    /// At these places, on a logarithmic scale.
    Scatter(Vec<f64>),
}

pub struct Chart {
    pub shape: Shape,
    /// What runs across, and what runs up.
    pub axes: [&'static str; 2],
    pub points: Vec<(String, f64)>,
}

fn text(x: f64, y: f64, anchor: &str, label: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>", escape(label))
}

fn level(y: f64, value: f64) -> String {
    let label = if (1e-4..1e6).contains(&value) || value == 0.0 {
        format!("{}", (value * 1e6).round() / 1e6)
    } else {
        format!("{value:.1e}").replace(".0e", "e")
    };
    format!("<path d=\"M{LEFT} {y:.1}H{RIGHT}\"/>{}", text(LEFT - 6.0, y + 4.0, "end", &label))
}

/// One, two or five times a power of ten, of which at most five cover the range.
fn tick_step(range: f64) -> f64 {
    let power = 10_f64.powf((range / 5.0).log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|times| times * power)
        .find(|step| range / step <= 5.0)
        .unwrap_or(10.0 * power)
}

impl Chart {
    fn values(&self) -> impl Iterator<Item = f64> {
        self.points.iter().map(|point| point.1).filter(|value| value.is_finite())
    }

    fn bars(&self) -> String {
        let largest = self.values().fold(1e-9, f64::max);
        let step = tick_step(largest);
        let width = (RIGHT - LEFT) / self.points.len() as f64;
        let ticks = (largest / step).ceil();
        let y = |value: f64| BOTTOM - (BOTTOM - TOP) * (value / (ticks * step)).min(1.0);
        let mut svg: String =
            (0..=ticks as usize).map(|tick| level(y(tick as f64 * step), tick as f64 * step)).collect();
        let every = self.points.len().div_ceil(MAX_LABELS);
        for (index, (label, value)) in self.points.iter().enumerate() {
            let x = LEFT + index as f64 * width;
            let top = y(*value);
            svg += &format!(
                "<rect x=\"{:.2}\" y=\"{top:.1}\" width=\"{:.2}\" height=\"{:.1}\"><title>{}: {}</title></rect>",
                x + 0.08 * width,
                0.84 * width,
                BOTTOM - top,
                escape(label),
                figure(*value)
            );
            if index % every == every / 2 {
                svg += &text(x + width / 2.0, BOTTOM + 16.0, "middle", label.trim_end_matches(".weight"));
            }
        }
        svg
    }

    fn scatter(&self, places: &[f64]) -> String {
        // An exact copy has no logarithm, so it sits on the lowest line.
        let power = |value: f64| value.max(1e-7).log10();
        let lowest = self.values().map(power).fold(0.0, f64::min).floor();
        let highest = self.values().map(power).fold(lowest + 1.0, f64::max).ceil();
        let y =
            |value: f64| BOTTOM - (BOTTOM - TOP) * ((power(value) - lowest) / (highest - lowest)).min(1.0);
        let least = places.iter().copied().fold(f64::MAX, f64::min);
        let most = places.iter().copied().fold(0.0, f64::max);
        let step = tick_step((most - least).max(0.1 * most).max(1e-3));
        let first = (least / step - 0.1).floor().max(0.0);
        let last = (most / step + 0.1).ceil();
        let x = |place: f64| LEFT + (RIGHT - LEFT - 20.0) * (place / step - first) / (last - first);

        let mut svg: String = (lowest as i32..=highest as i32)
            .map(|power| level(y(10_f64.powi(power)), 10_f64.powi(power)))
            .collect();
        for tick in (first as u64..=last as u64).map(|tick| tick as f64 * step) {
            svg += &text(x(tick), BOTTOM + 16.0, "middle", &format!("{}", (tick * 1e6).round() / 1e6));
        }
        for ((label, value), &place) in self.points.iter().zip(places) {
            let x = x(place);
            let y = y(*value);
            svg += &format!(
                "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"4.5\"><title>{}</title></circle>",
                figure(*value)
            );
            svg += &if x < 0.75 * WIDTH {
                text(x + 9.0, y + 4.0, "start", label)
            } else {
                text(x - 9.0, y + 4.0, "end", label)
            };
        }
        svg
    }

    pub fn svg(&self) -> String {
        let marks = match &self.shape {
            _ if self.points.is_empty() => return String::new(),
            Shape::Bars => self.bars(),
            Shape::Scatter(places) => self.scatter(places),
        };
        let [across, up] = self.axes;
        format!(
            "<svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"{up} by {across}\">{marks}{}<g transform=\"rotate(-90)\">{}</g></svg>\n",
            text((LEFT + RIGHT) / 2.0, HEIGHT - 8.0, "middle", across),
            text(-(TOP + BOTTOM) / 2.0, 12.0, "middle", up)
        )
    }
}
