//! The gated delta rule, a token at a time. The columns of a head's state do not affect each other.

use rayon::prelude::*;

use super::sequences::for_each_run;
use super::{Buffer, Isa, lanes};
use crate::{Batch, DeltaRule, DeltaShape};

pub fn advance(
    isa: Isa,
    inputs: [&Buffer; 3],
    rule: &DeltaRule<Buffer>,
    batch: &Batch,
    states: &mut [&mut Buffer],
) -> Buffer {
    let shape @ DeltaShape { value_heads, key_dim, value_dim, .. } = rule.shape;
    assert_eq!(inputs.map(Buffer::columns), [shape.channels(), value_heads, value_heads]);
    let mut result = Buffer::new(inputs[0].rows(), shape.values());
    let out = &result.share();
    for_each_run(batch, states, |run, state| {
        assert_eq!(state.len(), shape.values() * key_dim);
        state.par_chunks_exact_mut(key_dim * value_dim).enumerate().for_each(|(head, state)| {
            // SAFETY: there is one task for each pair of a run and a head.
            let mut out = unsafe { out.window(run.rows.clone(), head * value_dim..(head + 1) * value_dim) };
            isa.vectorize(
                #[inline(always)]
                || {
                    for (index, row) in run.rows.clone().enumerate() {
                        let step = Step::new(inputs, rule, row, head);
                        let y = out.row(index);
                        let done = step.update::<64>(state, y, 0);
                        let done = step.update::<16>(state, y, done);
                        step.update::<1>(state, y, done);
                    }
                },
            );
        });
    });
    result
}

/// What one token gives one head.
struct Step<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    /// What normalises the query, and the key.
    gains: [f32; 2],
    decay: f32,
    strength: f32,
}

impl<'a> Step<'a> {
    #[inline(always)]
    fn new([mixed, alpha, beta]: [&'a Buffer; 3], rule: &DeltaRule<Buffer>, row: usize, head: usize) -> Self {
        let shape @ DeltaShape { key_heads, key_dim, value_dim, .. } = rule.shape;
        let query = &mixed.row(row)[head % key_heads * key_dim..][..key_dim];
        let key = &mixed.row(row)[shape.keys() + head % key_heads * key_dim..][..key_dim];
        let query_energy = lanes::sum_of(query, |value| value * value) + rule.epsilon;
        let key_energy = lanes::sum_of(key, |value| value * value) + rule.epsilon;
        Self {
            query,
            key,
            value: &mixed.row(row)[2 * shape.keys() + head * value_dim..][..value_dim],
            gains: [1.0 / (query_energy * key_dim as f32).sqrt(), 1.0 / key_energy.sqrt()],
            decay: lanes::exp(
                lanes::softplus(alpha.row(row)[head] + rule.step_bias[head]) * rule.decay[head],
            ),
            strength: lanes::sigmoid(beta.row(row)[head]),
        }
    }

    /// Takes `WIDTH` columns at a time from `first` on, with their sums in registers. Returns where it stopped.
    #[inline(always)]
    fn update<const WIDTH: usize>(&self, state: &mut [f32], y: &mut [f32], mut first: usize) -> usize {
        let Self { query, key, value, gains: [query_gain, key_gain], decay, strength } = *self;
        while first + WIDTH <= value.len() {
            let mut change = [0.0; WIDTH];
            for (row, &key) in state.chunks_exact(value.len()).zip(key) {
                lanes::add_scaled(&mut change, key, &row[first..][..WIDTH]);
            }
            for (change, value) in change.iter_mut().zip(&value[first..][..WIDTH]) {
                *change = strength * key_gain * (value - decay * key_gain * *change);
            }
            let mut sums = [0.0; WIDTH];
            for ((row, key), query) in state.chunks_exact_mut(value.len()).zip(key).zip(query) {
                for ((held, change), sum) in row[first..][..WIDTH].iter_mut().zip(&change).zip(&mut sums) {
                    *held = decay * *held + key * change;
                    *sum += query * *held;
                }
            }
            for (y, sum) in y[first..][..WIDTH].iter_mut().zip(&sums) {
                *y = query_gain * sum;
            }
            first += WIDTH;
        }
        first
    }
}
