//! Labelled points, on a logarithmic scale upwards.

use super::axes::{BOTTOM, LEFT, RIGHT, TOP, WIDTH, level, text, tick_step};
use crate::text::{figure, plain};

/// An exact copy has no logarithm, so it sits here.
const LEAST: f64 = 1e-6;
const MOST: f64 = 1e3;
const MOST_LEVELS: usize = 9;
const LETTER_WIDTH: f64 = 7.2;
const LINE_HEIGHT: f64 = 14.0;
const GAP: f64 = 9.0;

/// A line of text or a point, by its left edge and its middle.
#[derive(Clone, Copy)]
struct Area {
    left: f64,
    y: f64,
    width: f64,
}

impl Area {
    fn overlaps(&self, other: &Self) -> bool {
        (self.y - other.y).abs() < LINE_HEIGHT - 1.0
            && self.left < other.left + other.width
            && other.left < self.left + self.width
    }
}

/// The free place that is nearest to a point, on either side of it.
fn place_label(x: f64, y: f64, width: f64, taken: &[Area]) -> Area {
    let lines = (0..40).map(|step: i32| f64::from(if step % 2 == 0 { step / 2 } else { -(step + 1) / 2 }));
    let sides = [x + GAP, x - GAP - width];
    let mut places = lines.flat_map(|line| sides.map(|left| Area { left, y: y + line * LINE_HEIGHT, width }));
    let is_free = |area: &Area| {
        let is_inside =
            area.left >= LEFT && area.left + width <= WIDTH && (TOP - 6.0..BOTTOM - 4.0).contains(&area.y);
        is_inside && !taken.iter().any(|other| other.overlaps(area))
    };
    places.find(is_free).unwrap_or(Area { left: x + GAP, y, width })
}

/// One, two and five times the powers of ten that enclose the values, or the powers alone if those are too many.
fn levels(least: f64, most: f64) -> Vec<f64> {
    let enclosing = |multiples: &[f64]| {
        let all: Vec<f64> = (-7..=4)
            .flat_map(|power| multiples.iter().map(move |times| times * 10_f64.powi(power)))
            .collect();
        let first = all.iter().rposition(|&level| level < 0.95 * least).unwrap_or(0);
        let last = all.iter().position(|&level| level > 1.05 * most).unwrap_or(all.len() - 1);
        all[first..=last].to_vec()
    };
    Some(enclosing(&[1.0, 2.0, 5.0]))
        .filter(|fine| fine.len() <= MOST_LEVELS)
        .unwrap_or_else(|| enclosing(&[1.0]))
}

pub fn marks(points: &[(String, f64)], places: &[f64]) -> String {
    let values =
        points.iter().map(|&(_, value)| if value.is_nan() { MOST } else { value.clamp(LEAST, MOST) });
    let levels = levels(values.clone().fold(MOST, f64::min), values.clone().fold(LEAST, f64::max));
    let y = |value: f64| {
        BOTTOM - (BOTTOM - TOP) * (value / levels[0]).ln() / (levels[levels.len() - 1] / levels[0]).ln()
    };
    let least = places.iter().copied().fold(f64::MAX, f64::min);
    let most = places.iter().copied().fold(0.0, f64::max);
    let step = tick_step((most - least).max(0.1 * most).max(1e-3));
    let first = (least / step - 0.1).floor().max(0.0);
    let last = (most / step + 0.1).ceil();
    let x = |place: f64| LEFT + (RIGHT - LEFT - 20.0) * (place / step - first) / (last - first);

    let mut svg: String = levels.iter().map(|&value| level(y(value), value)).collect();
    for tick in (first as u64..=last as u64).map(|tick| tick as f64 * step) {
        svg += &text(x(tick), BOTTOM + 16.0, "middle", &plain(tick));
    }
    let centres: Vec<[f64; 2]> =
        places.iter().zip(values).map(|(&place, value)| [x(place), y(value)]).collect();
    let mut taken: Vec<Area> = centres.iter().map(|&[x, y]| Area { left: x - 5.0, y, width: 10.0 }).collect();
    for ((label, value), [x, y]) in points.iter().zip(centres) {
        let area = place_label(x, y, LETTER_WIDTH * label.chars().count() as f64, &taken);
        let (edge, anchor) =
            if area.left > x { (area.left, "start") } else { (area.left + area.width, "end") };
        if area.y != y {
            svg += &format!("<path d=\"M{x:.1} {y:.1}L{edge:.1} {:.1}\"/>", area.y);
        }
        svg += &format!(
            "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"4.5\"><title>{}</title></circle>",
            figure(*value)
        );
        svg += &text(edge, area.y + 4.0, anchor, label);
        taken.push(area);
    }
    svg
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_labels_of_points_in_one_place_stay_apart() {
        let mut taken = Vec::new();
        for _ in 0..12 {
            let area = place_label(RIGHT - 20.0, BOTTOM - 10.0, 90.0, &taken);
            assert!(area.left + area.width <= WIDTH && !taken.iter().any(|other| area.overlaps(other)));
            taken.push(area);
        }
    }
}
