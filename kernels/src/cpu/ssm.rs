//! Mamba-2's convolution and selective scan.

use std::ops::Range;

use rayon::prelude::*;

use super::primitives::buffer::SharedBuffer;
use super::primitives::tile::spans;
use super::sequences::for_each_run;
use super::simd::{Kernel, Simd};
use super::{Buffer, Isa, lanes};
use crate::{Batch, Convolution, Scan};

/// Tokens that pass a piece of the state while it sits in registers.
const CHUNK: usize = 32;
/// The rows of the state in one piece.
const PIECE: usize = 8;

pub fn convolve(
    isa: Isa,
    x: &Buffer,
    convolution: &Convolution<Buffer>,
    batch: &Batch,
    rings: &mut [&mut Buffer],
) -> Buffer {
    let Convolution { first_column, taps, bias } = convolution;
    let channels = |row| &x.row(row)[*first_column..][..bias.len()];
    let mut result = Buffer::new(x.rows(), bias.len());
    let out = result.share();
    for_each_run(batch, rings, |run, ring| {
        run.rows.clone().into_par_iter().with_min_len(8).for_each(|row| {
            // SAFETY: runs do not overlap, and each row is visited once.
            let mut out = unsafe { out.window(row..row + 1, 0..bias.len()) };
            isa.vectorize(
                #[inline(always)]
                || {
                    let out = out.row(0);
                    out.copy_from_slice(bias);
                    for (tap, position) in (0..taps.rows()).rev().zip((0..=run.position_of(row)).rev()) {
                        let input = match run.row_of(position) {
                            Some(row) => channels(row),
                            None => ring.recall(position),
                        };
                        for ((out, weight), input) in out.iter_mut().zip(taps.row(tap)).zip(input) {
                            *out += weight * input;
                        }
                    }
                    for out in out {
                        *out *= lanes::sigmoid(*out);
                    }
                },
            );
        });
        run.remember(ring, |row, place| place.copy_from_slice(channels(row)));
    });
    result
}

pub fn scan(
    isa: Isa,
    inputs: [&Buffer; 2],
    scan: &Scan<Buffer>,
    batch: &Batch,
    states: &mut [&mut Buffer],
) -> Buffer {
    let inner = scan.heads * scan.head_dim;
    assert_eq!(inputs[1].columns(), inner + 2 * scan.groups * scan.state_size);
    let mut result = Buffer::new(inputs[0].rows(), inner);
    let out = &result.share();
    for_each_run(batch, states, |run, state| {
        assert_eq!(state.len(), inner * scan.state_size);
        let heads = state.par_chunks_exact_mut(scan.state_size * scan.head_dim).enumerate();
        heads.for_each(|(head, state)| {
            isa.run(Head { inputs, scan, head, rows: run.rows.clone(), state, out })
        });
    });
    result
}

struct Head<'a> {
    inputs: [&'a Buffer; 2],
    scan: &'a Scan<Buffer>,
    head: usize,
    rows: Range<usize>,
    state: &'a mut [f32],
    out: &'a SharedBuffer<'a>,
}

/// One token's part of a chunk: `[Δ v | y | B | C | decay]`.
#[derive(Clone, Copy)]
struct Step {
    head_dim: usize,
    state_size: usize,
}

impl Step {
    #[inline(always)]
    fn floats(self) -> usize {
        (2 * (self.head_dim + self.state_size) + 1).next_multiple_of(lanes::LANES)
    }

    /// Where `y`, `B`, `C` and the decay start.
    #[inline(always)]
    fn offsets(self) -> [usize; 4] {
        let Self { head_dim, state_size } = self;
        [head_dim, 2 * head_dim, 2 * head_dim + state_size, 2 * (head_dim + state_size)]
    }
}

impl Kernel for Head<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { inputs: [projected, convolved], scan, head, state, .. } = self;
        let Scan { heads, head_dim, groups, state_size, .. } = *scan;
        let layout = Step { head_dim, state_size };
        let columns = head * head_dim..(head + 1) * head_dim;
        let [y_at, b_at, c_at, decay_at] = layout.offsets();
        let group_at = heads * head_dim + head / (heads / groups) * state_size;
        let mut scratch = Buffer::new(CHUNK, layout.floats());
        for rows in spans(self.rows.clone(), CHUNK) {
            let steps = &mut scratch[..rows.len() * layout.floats()];
            for (row, step) in rows.clone().zip(steps.chunks_exact_mut(layout.floats())) {
                let raw = projected.row(row)[projected.columns() - heads + head];
                let from = convolved.row(row);
                let delta = lanes::softplus(raw + scan.step_bias[head])
                    .clamp(scan.step_limits[0], scan.step_limits[1]);
                let (scaled, rest) = step.split_at_mut(y_at);
                for ((scaled, y), v) in scaled.iter_mut().zip(rest).zip(&from[columns.clone()]) {
                    *scaled = delta * v;
                    *y = scan.skip[head] * v;
                }
                step[b_at..c_at].copy_from_slice(&from[group_at..][..state_size]);
                step[c_at..decay_at].copy_from_slice(&from[group_at + groups * state_size..][..state_size]);
                step[decay_at] = (delta * scan.decay[head]).exp();
            }
            advance(simd, layout, state, steps);
            // SAFETY: there is one task for each pair of a run and a head.
            let mut out = unsafe { self.out.window(rows.clone(), columns.clone()) };
            for (index, (row, step)) in rows.zip(steps.chunks_exact(layout.floats())).enumerate() {
                let gates = &projected.row(row)[columns.clone()];
                for ((out, y), &z) in out.row(index).iter_mut().zip(&step[y_at..]).zip(gates) {
                    *out = y * (z * lanes::sigmoid(z));
                }
            }
        }
    }
}

/// Takes the state through the steps and adds what it gives to each step's `y`.
#[inline(always)]
fn advance<S: Simd>(simd: S, layout: Step, state: &mut [f32], steps: &mut [f32]) {
    let Step { head_dim, state_size } = layout;
    let [y_at, b_at, c_at, decay_at] = layout.offsets();
    let whole_rows = state_size / PIECE * PIECE;
    let whole_columns = head_dim / S::LANES * S::LANES;
    assert_eq!(state.len(), state_size * head_dim);
    for first in (0..whole_rows).step_by(PIECE) {
        for column in (0..whole_columns).step_by(S::LANES) {
            let corner = state[first * head_dim + column..].as_mut_ptr();
            let mut piece = [simd.splat(0.0); PIECE];
            // SAFETY: the piece lies within the state, and every offset within one step.
            unsafe {
                for (row, values) in piece.iter_mut().enumerate() {
                    simd.prefetch(corner.wrapping_add((2 * PIECE + row) * head_dim).cast());
                    *values = simd.load(corner.add(row * head_dim));
                }
                for step in steps.chunks_exact_mut(layout.floats()).map(<[f32]>::as_mut_ptr) {
                    let v = simd.load(step.add(column));
                    let decay = simd.splat(*step.add(decay_at));
                    let mut y = simd.load(step.add(y_at + column));
                    for (row, values) in piece.iter_mut().enumerate() {
                        let input = simd.mul(v, simd.splat(*step.add(b_at + first + row)));
                        *values = simd.mul_add(*values, decay, input);
                        y = simd.mul_add(*values, simd.splat(*step.add(c_at + first + row)), y);
                    }
                    simd.store(step.add(y_at + column), y);
                }
                for (row, &values) in piece.iter().enumerate() {
                    simd.store(corner.add(row * head_dim), values);
                }
            }
        }
    }
    for row in 0..state_size {
        for column in if row < whole_rows { whole_columns } else { 0 }..head_dim {
            let value = &mut state[row * head_dim + column];
            for step in steps.chunks_exact_mut(layout.floats()) {
                *value = *value * step[decay_at] + step[column] * step[b_at + row];
                step[y_at + column] += *value * step[c_at + row];
            }
        }
    }
}
