//! Charts as inline SVG.

use denforge_convert::public;

use super::axes::{BOTTOM, HEIGHT, LEFT, RIGHT, TOP, WIDTH, level, text, tick_step};
use super::html::escape;
use super::scatter;
use crate::text::figure;

const MAX_LABELS: usize = 5;

#[derive(Clone)]
pub enum Shape {
    /// Side by side, from zero.
    Bars,
    /// At these places, on a logarithmic scale.
    Scatter(Vec<f64>),
}

#[derive(Clone)]
pub struct Chart {
    pub shape: Shape,
    /// What runs across, and what runs up.
    pub axes: [&'static str; 2],
    pub points: Vec<(String, f64)>,
}

impl Chart {
    pub(super) fn published(mut self) -> Self {
        self.points.iter_mut().for_each(|(label, _)| *label = public::sentence(label));
        self
    }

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

    pub fn svg(&self) -> String {
        let marks = match &self.shape {
            _ if self.points.is_empty() => return String::new(),
            Shape::Bars => self.bars(),
            Shape::Scatter(places) => scatter::marks(&self.points, places),
        };
        let [across, up] = self.axes;
        format!(
            "<svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"{up} by {across}\">{marks}{}<g transform=\"rotate(-90)\">{}</g></svg>\n",
            text((LEFT + RIGHT) / 2.0, HEIGHT - 8.0, "middle", across),
            text(-(TOP + BOTTOM) / 2.0, 12.0, "middle", up)
        )
    }

    /// A file of its own, which reads on any background.
    pub fn image(&self) -> String {
        let opening = "<svg xmlns=\"http://www.w3.org/2000/svg\" font-family=\"sans-serif\" font-size=\"12\" fill=\"#222\"";
        let style = "<style>path { stroke: #ddd } circle { fill: #3b7dd8 }</style>\
                     <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>";
        let sized = format!("{opening} width=\"{WIDTH}\" height=\"{HEIGHT}\"");
        self.svg().replacen('>', &format!(">{style}"), 1).replacen("<svg", &sized, 1)
    }
}
