//! Operations that treat each row on its own.

use super::{Buffer, Isa, lanes};
use crate::Norm;

#[inline(always)]
pub fn normalise(values: &[f32], weight: Option<&[f32]>, norm: Norm, out: &mut [f32]) {
    let count = values.len() as f32;
    let mean = if norm.centred { lanes::sum_of(values, |value| value) / count } else { 0.0 };
    let gain =
        1.0 / (lanes::sum_of(values, |value| (value - mean) * (value - mean)) / count + norm.epsilon).sqrt();
    match weight {
        Some(weight) => {
            for ((out, value), weight) in out.iter_mut().zip(values).zip(weight) {
                *out = (value - mean) * gain * weight;
            }
        }
        None => {
            for (out, value) in out.iter_mut().zip(values) {
                *out = (value - mean) * gain;
            }
        }
    }
}

pub fn norm(isa: Isa, x: &Buffer, weight: Option<&Buffer>, norm: Norm) -> Buffer {
    assert!(
        weight.is_none_or(|weight| weight.len() == x.columns()) && x.columns().is_multiple_of(norm.width)
    );
    let mut out = Buffer::new(x.rows(), x.columns());
    out.for_each_row(
        isa,
        #[inline(always)]
        |index, out| {
            let runs = x.row(index).chunks_exact(norm.width).zip(out.chunks_exact_mut(norm.width));
            for (run, (values, out)) in runs.enumerate() {
                normalise(values, weight.map(|weight| &weight[run * norm.width..]), norm, out);
            }
        },
    );
    out
}

pub fn add(isa: Isa, x: &mut Buffer, y: &Buffer, factor: f32) {
    assert!(y.columns() == x.columns() && (y.rows() == 1 || y.rows() == x.rows()));
    x.for_each_row(
        isa,
        #[inline(always)]
        |index, row| lanes::add_scaled(row, factor, y.row(index % y.rows())),
    );
}

pub fn scale(isa: Isa, x: &mut Buffer, factor: f32) {
    x.for_each_row(
        isa,
        #[inline(always)]
        |_, row| {
            for value in row {
                *value *= factor;
            }
        },
    );
}

pub fn swiglu(isa: Isa, gate: &mut Buffer, up: &Buffer, limit: f32) {
    assert_eq!(gate.len(), up.len());
    // Comparisons, because `min` and `max` would drop a NaN.
    let capped = |value: f32| if value > limit { limit } else { value };
    gate.for_each_row(
        isa,
        #[inline(always)]
        |index, row| {
            for (gate, &up) in row.iter_mut().zip(up.row(index)) {
                let value = capped(*gate);
                *gate = value / (1.0 + lanes::exp(-value)) * -capped(-capped(up));
            }
        },
    );
}
