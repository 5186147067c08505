//! Hyper-connections: a residual of several streams, read and written through learned weights.

use super::{Buffer, Isa, lanes};
use crate::{HyperConnection, STREAM_WEIGHTS, STREAMS};

type Mixing = [[f32; STREAMS]; STREAMS];

pub fn weights(isa: Isa, logits: &mut Buffer, connection: &HyperConnection<Buffer>) {
    let HyperConnection { scales, ref base, iterations, epsilon } = *connection;
    assert!([STREAMS, STREAM_WEIGHTS].contains(&logits.columns()) && base.len() == logits.columns());
    logits.for_each_row(
        isa,
        #[inline(always)]
        |_, row| {
            for (index, (value, base)) in row.iter_mut().zip(base.iter()).enumerate() {
                let part = (index / STREAMS).min(2);
                let logit = *value * scales[part] + base;
                *value = [lanes::sigmoid(logit) + epsilon, 2.0 * lanes::sigmoid(logit), logit][part];
            }
            if let Some(mixing) = row.as_chunks_mut().0.get_mut(2..).and_then(<[_]>::first_chunk_mut) {
                sinkhorn(mixing, iterations, epsilon);
            }
        },
    );
}

#[inline(always)]
fn sinkhorn(matrix: &mut Mixing, iterations: usize, epsilon: f32) {
    let mut rows = matrix.map(|row| {
        let peak = row.into_iter().fold(f32::MIN, f32::max);
        let masses = row.map(|logit| lanes::exp(logit - peak));
        masses.map(|mass| mass / masses.iter().sum::<f32>() + epsilon)
    });
    for iteration in 0..iterations {
        if iteration > 0 {
            for row in &mut rows {
                let total = (row[0] + row[1]) + (row[2] + row[3]) + epsilon;
                *row = row.map(|value| value / total);
            }
        }
        let totals: [f32; STREAMS] =
            std::array::from_fn(|j| (rows[0][j] + rows[1][j]) + (rows[2][j] + rows[3][j]) + epsilon);
        for row in &mut rows {
            *row = std::array::from_fn(|j| row[j] / totals[j]);
        }
    }
    *matrix = rows;
}

pub fn read(isa: Isa, streams: &Buffer, weights: &Buffer) -> Buffer {
    let mut out = Buffer::new(streams.rows(), streams.columns() / STREAMS);
    out.for_each_row(
        isa,
        #[inline(always)]
        |token, out| {
            out.fill(0.0);
            for (stream, &weight) in streams.row(token).chunks_exact(out.len()).zip(weights.row(token)) {
                lanes::add_scaled(out, weight, stream);
            }
        },
    );
    out
}

pub fn write(isa: Isa, streams: &Buffer, y: &Buffer, weights: &Buffer) -> Buffer {
    let width = y.columns();
    assert!(streams.columns() == STREAMS * width && weights.columns() == STREAM_WEIGHTS);
    let mut out = Buffer::new(streams.rows(), streams.columns());
    out.for_each_row(
        isa,
        #[inline(always)]
        |token, out| {
            let y = &y.row(token)[..width];
            let weights = weights.row(token).as_chunks::<STREAMS>().0;
            let [a, b, c, d] = [0, 1, 2, 3].map(|stream| &streams.row(token)[stream * width..][..width]);
            for (j, out) in out.chunks_exact_mut(width).enumerate() {
                let [write, from_a, from_b, from_c, from_d] = [1, 2, 3, 4, 5].map(|part| weights[part][j]);
                for at in 0..width {
                    out[at] =
                        write * y[at] + (from_a * a[at] + from_b * b[at] + from_c * c[at] + from_d * d[at]);
                }
            }
        },
    );
    out
}

pub fn average(isa: Isa, streams: &Buffer, gates: Option<&Buffer>, count: usize) -> Buffer {
    assert!(
        streams.columns().is_multiple_of(count) && gates.is_none_or(|gates| gates.len() == streams.len())
    );
    let width = streams.columns() / count;
    let mut out = Buffer::new(streams.rows(), width);
    out.for_each_row(
        isa,
        #[inline(always)]
        |token, out| {
            let share = 1.0 / count as f32;
            out.fill(0.0);
            for (index, stream) in streams.row(token).chunks_exact(width).enumerate() {
                match gates {
                    Some(gates) => add_gated(out, share, stream, &gates.row(token)[index * width..]),
                    None => lanes::add_scaled(out, share, stream),
                }
            }
        },
    );
    out
}

#[inline(always)]
fn add_gated(sums: &mut [f32], share: f32, values: &[f32], gates: &[f32]) {
    for ((sum, value), &gate) in sums.iter_mut().zip(values).zip(gates) {
        *sum += share * value * lanes::sigmoid(gate);
    }
}

pub fn inject(isa: Isa, streams: &mut Buffer, y: &Buffer, logits: &Buffer) {
    let count = logits.columns();
    assert!(streams.len() == count * y.len() && logits.rows() == y.rows());
    streams.for_each_row(
        isa,
        #[inline(always)]
        |token, row| {
            for (stream, logit) in row.chunks_exact_mut(y.columns()).zip(logits.row(token)) {
                lanes::add_scaled(stream, 2.0 * lanes::sigmoid(logit / count as f32), y.row(token));
            }
        },
    );
}
