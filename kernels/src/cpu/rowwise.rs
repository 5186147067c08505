//! Operations that treat each row on its own.

use std::ops::Range;

use super::{Buffer, Isa, lanes};
use crate::{Gate, Norm, Swiglu};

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
        |_, row| multiply(row, &[factor], |factor| factor),
    );
}

pub fn swiglu(isa: Isa, gate: &mut Buffer, up: &Buffer, swiglu: Swiglu) {
    assert_eq!(gate.len(), up.len());
    gate.for_each_row(
        isa,
        #[inline(always)]
        |index, row| swiglu_row(row, up.row(index), swiglu),
    );
}

/// A closure would read the limit through a reference, which keeps the loop from being vectorised.
#[inline(always)]
fn swiglu_row(gates: &mut [f32], ups: &[f32], Swiglu { limit, sharpness, offset }: Swiglu) {
    // Comparisons, because `min` and `max` would drop a NaN.
    let capped = |value: f32| if value > limit { limit } else { value };
    for (gate, &up) in gates.iter_mut().zip(ups) {
        let value = capped(*gate);
        *gate = value / (1.0 + lanes::exp(-sharpness * value)) * (offset - capped(-capped(up)));
    }
}

pub fn gate(isa: Isa, x: &mut Buffer, gates: &Buffer, gate: Gate) {
    assert!(gates.rows() == x.rows() && (gates.columns() == 1 || gates.columns() == x.columns()));
    x.for_each_row(
        isa,
        #[inline(always)]
        |index, row| match gate {
            Gate::Sigmoid => multiply(row, gates.row(index), lanes::sigmoid),
            Gate::Gelu => multiply(row, gates.row(index), lanes::gelu),
            Gate::Relu => multiply(row, gates.row(index), |gate| if gate < 0.0 { 0.0 } else { gate }),
            Gate::Linear => multiply(row, gates.row(index), |gate| gate),
            Gate::RootSigmoid => multiply(row, gates.row(index), root_sigmoid),
        },
    );
}

#[inline(always)]
fn root_sigmoid(gate: f32) -> f32 {
    let root = gate.abs().clamp(1e-6, f32::INFINITY).sqrt();
    lanes::sigmoid(if gate < 0.0 { -root } else { root })
}

#[inline(always)]
fn multiply(row: &mut [f32], gates: &[f32], factor_of: impl Fn(f32) -> f32) {
    if let &[gate] = gates {
        let factor = factor_of(gate);
        for value in row {
            *value *= factor;
        }
    } else {
        for (value, &gate) in row.iter_mut().zip(gates) {
            *value *= factor_of(gate);
        }
    }
}

pub fn soft_cap(isa: Isa, x: &mut Buffer, cap: f32) {
    x.for_each_row(
        isa,
        #[inline(always)]
        |_, row| soft_cap_row(row, cap),
    );
}

#[inline(always)]
fn soft_cap_row(row: &mut [f32], cap: f32) {
    for value in row {
        let growth = lanes::exp(*value * (2.0 / cap));
        *value = cap * ((growth - 1.0) / (growth + 1.0));
    }
}

pub fn select_columns(isa: Isa, x: &Buffer, columns: Range<usize>, period: usize) -> Buffer {
    assert!(x.columns().is_multiple_of(period));
    let mut out = Buffer::new(x.rows(), x.columns() / period * columns.len());
    out.for_each_row(isa, |index, row| {
        for (kept, run) in row.chunks_exact_mut(columns.len()).zip(x.row(index).chunks_exact(period)) {
            kept.copy_from_slice(&run[columns.clone()]);
        }
    });
    out
}

pub fn join_columns(isa: Isa, parts: &[&Buffer]) -> Buffer {
    assert!(parts.iter().all(|part| part.rows() == parts[0].rows()));
    let mut out = Buffer::new(parts[0].rows(), parts.iter().map(|part| part.columns()).sum());
    out.for_each_row(isa, |index, row| {
        let mut first = 0;
        for part in parts {
            row[first..][..part.columns()].copy_from_slice(part.row(index));
            first += part.columns();
        }
    });
    out
}
