//! The operations that treat each row on its own.

use std::ops::Range;

use denforge_kernels::cpu::lanes;
use denforge_kernels::{Gate, Norm, Swiglu};

use super::host::{Host, dot, sigmoid_slope, silu_slope};

pub fn norm(x: &Host, d_out: &Host, weight: Option<&Host>, norm: Norm) -> Host<'static> {
    let count = norm.width as f32;
    let mean_of =
        |values: &[f32]| if norm.centred { lanes::sum_of(values, |value| value) / count } else { 0.0 };
    x.each_row(
        #[inline(always)]
        |row, d_x| {
            d_x.copy_from_slice(d_out.row(row));
            if let Some(weight) = weight {
                d_x.iter_mut().zip(weight.values.iter()).for_each(|(d_x, weight)| *d_x *= weight);
            }
            for (d_x, x) in d_x.chunks_exact_mut(norm.width).zip(x.row(row).chunks_exact(norm.width)) {
                let (mean, d_mean) = (mean_of(x), mean_of(d_x));
                let variance = lanes::sum_of(x, |x| (x - mean) * (x - mean)) / count + norm.epsilon;
                let along = (dot(d_x, x) / count - d_mean * mean) / variance;
                let gain = variance.sqrt().recip();
                d_x.iter_mut().zip(x).for_each(|(d_x, x)| *d_x = gain * (*d_x - d_mean - along * (x - mean)));
            }
        },
    )
}

/// The gradients of `gate` and of `up`.
pub fn swiglu([gate, up]: [&Host; 2], d_out: &Host, swiglu: Swiglu) -> [Host<'static>; 2] {
    let Swiglu { limit, sharpness, offset } = swiglu;
    let inputs = |row: usize| gate.row(row).iter().zip(up.row(row)).zip(d_out.row(row));
    let d_gate = gate.each_row(
        #[inline(always)]
        move |row, d_gate| {
            for (d_gate, ((&gate, &up), d_out)) in d_gate.iter_mut().zip(inputs(row)) {
                let slope = silu_slope(sharpness * gate) * (up.min(limit).max(-limit) + offset);
                *d_gate = if gate > limit { 0.0 } else { d_out * slope };
            }
        },
    );
    let d_up = up.each_row(
        #[inline(always)]
        move |row, d_up| {
            for (d_up, ((&gate, &up), d_out)) in d_up.iter_mut().zip(inputs(row)) {
                let gate = gate.min(limit);
                let slope = gate * lanes::sigmoid(sharpness * gate);
                *d_up = if up.abs() > limit { 0.0 } else { d_out * slope };
            }
        },
    );
    [d_gate, d_up]
}

#[inline(always)]
fn gate_slope(gate: Gate, x: f32) -> f32 {
    match gate {
        Gate::Sigmoid => sigmoid_slope(x),
        Gate::Gelu => {
            let inner = lanes::GELU_GAIN * (x + lanes::GELU_CUBIC * x * x * x);
            let inner_slope = lanes::GELU_GAIN * (1.0 + 3.0 * lanes::GELU_CUBIC * x * x);
            lanes::sigmoid(inner) + x * sigmoid_slope(inner) * inner_slope
        }
        Gate::Relu => f32::from(x > 0.0),
        Gate::Linear => 1.0,
        Gate::RootSigmoid if x.abs() < 1e-6 => 0.0,
        Gate::RootSigmoid => sigmoid_slope(x.abs().sqrt()) / (2.0 * x.abs().sqrt()),
    }
}

/// The gradient of the gates by which `x` was multiplied.
pub fn gates(x: &Host, gates: &Host, d_out: &Host, gate: Gate) -> Host<'static> {
    let run = x.columns / gates.columns;
    gates.each_row(|row, d_gates| {
        let runs = x.row(row).chunks_exact(run).zip(d_out.row(row).chunks_exact(run));
        for ((d_gate, &own), (x, d_out)) in d_gates.iter_mut().zip(gates.row(row)).zip(runs) {
            *d_gate = gate_slope(gate, own) * x.iter().zip(d_out).map(|(x, d_out)| x * d_out).sum::<f32>();
        }
    })
}

pub fn soft_cap(out: &Host, d_out: &Host, cap: f32) -> Host<'static> {
    out.each_row(|row, d_x| {
        for ((d_x, out), d_out) in d_x.iter_mut().zip(out.row(row)).zip(d_out.row(row)) {
            *d_x = d_out * (1.0 - (out / cap).powi(2));
        }
    })
}

/// The input had `count` rows.
pub fn select_rows(d_out: &Host, rows: &[usize], count: usize) -> Host<'static> {
    let mut d_x = Host::zeros(count, d_out.columns);
    for (place, &row) in rows.iter().enumerate() {
        lanes::add_scaled(d_x.row_mut(row), 1.0, d_out.row(place));
    }
    d_x
}

pub fn select_columns(d_out: &Host, columns: Range<usize>, period: usize) -> Host<'static> {
    let mut d_x = Host::zeros(d_out.rows(), d_out.columns / columns.len() * period);
    for (run, kept) in
        d_x.values.to_mut().chunks_exact_mut(period).zip(d_out.values.chunks_exact(columns.len()))
    {
        run[columns.clone()].copy_from_slice(kept);
    }
    d_x
}
