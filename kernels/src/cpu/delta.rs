//! The gated delta rule, a token at a time. The columns of a head's state do not affect each other, so
//! a band of them at a time stays in the level 1 cache while the tokens pass.

use std::ops::Range;

use rayon::prelude::*;

use super::primitives::buffer::{LINE_FLOATS, Window};
use super::primitives::pair::{VECTORS, add_scaled, load, scaled, store};
use super::primitives::tile::spans;
use super::sequences::for_each_run;
use super::simd::{Kernel, Simd};
use super::{Buffer, Isa, lanes};
use crate::{Batch, DeltaRule, DeltaShape};

/// Tokens that pass one band before the next has its turn.
const CHUNK: usize = 64;

pub fn advance(
    isa: Isa,
    inputs: [&Buffer; 3],
    rule: &DeltaRule<Buffer>,
    batch: &Batch,
    states: &mut [&mut Buffer],
) -> Buffer {
    let shape @ DeltaShape { value_heads, key_dim, value_dim, .. } = rule.shape;
    let by_row = rule.step_bias.len() != value_heads;
    let steps = value_heads * if by_row { key_dim } else { 1 };
    assert_eq!(inputs.map(Buffer::columns), [shape.channels(), steps, value_heads]);
    let mut result = Buffer::new(inputs[0].rows(), shape.values());
    let out = &result.share();
    for_each_run(batch, states, |run, state| {
        assert_eq!(state.len(), shape.values() * key_dim);
        state.par_chunks_exact_mut(key_dim * value_dim).enumerate().for_each(|(head, state)| {
            // SAFETY: there is one task for each pair of a run and a head.
            let out = unsafe { out.window(run.rows.clone(), head * value_dim..(head + 1) * value_dim) };
            let rows = run.rows.clone();
            match by_row {
                true => isa.run(Head::<true> { inputs, rule, head, rows, state, out }),
                false => isa.run(Head::<false> { inputs, rule, head, rows, state, out }),
            }
        });
    });
    result
}

/// `BY_ROW` says that each row of the state has a decay of its own.
struct Head<'a, const BY_ROW: bool> {
    inputs: [&'a Buffer; 3],
    rule: &'a DeltaRule<Buffer>,
    head: usize,
    rows: Range<usize>,
    state: &'a mut [f32],
    out: Window<'a>,
}

impl<const BY_ROW: bool> Kernel for Head<'_, BY_ROW> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { inputs, rule, head, rows, state, mut out } = self;
        let DeltaShape { key_dim, value_dim, .. } = rule.shape;
        let width = VECTORS * S::LANES;
        let mut scratch = Buffer::new(key_dim, width);
        let mut by_row = Buffer::new(if BY_ROW { rows.len().min(CHUNK) } else { 0 }, 2 * key_dim);
        for chunk in spans(rows.clone(), CHUNK) {
            let mut steps = [Step::default(); CHUNK];
            let steps = &mut steps[..chunk.len()];
            for (step, row) in steps.iter_mut().zip(chunk.clone()) {
                *step = Step::new(inputs, rule, row, head);
                if !BY_ROW {
                    step.decay = decay_of(rule, head, inputs[1].row(row)[head] + rule.step_bias[head]);
                }
            }
            for ((step, row), room) in
                steps.iter_mut().zip(chunk.clone()).zip(by_row.chunks_exact_mut(2 * key_dim))
            {
                step.decay_by_row(inputs[1].row(row), rule, head, room);
            }
            let first_row = chunk.start - rows.start;
            for columns in spans(0..value_dim, width) {
                let ahead = state.as_ptr_range().end.wrapping_add(columns.start * key_dim);
                let mut whole = Window::of(state, value_dim);
                let mut stored = whole.narrowed(columns.clone());
                let pass = Pass { steps, columns, ahead, first_row };
                if steps.len() == 1 {
                    pass.run::<S, BY_ROW>(simd, &mut stored, &mut out);
                    continue;
                }
                // Where it is stored, a band falls into too few of the cache's sets to stay there.
                let mut band = Window::of(&mut scratch, width);
                for row in 0..key_dim {
                    store(simd, band.row(row), load(simd, stored.row(row)));
                }
                pass.run::<S, BY_ROW>(simd, &mut band, &mut out);
                for row in 0..key_dim {
                    store(simd, stored.row(row), load(simd, band.row(row)));
                }
            }
        }
    }
}

/// Some tokens past one band.
struct Pass<'a> {
    steps: &'a [Step<'a>],
    columns: Range<usize>,
    /// The band's share of the next head's state, which is prefetched in the order of memory.
    ahead: *const f32,
    /// Of the output.
    first_row: usize,
}

impl Pass<'_> {
    #[inline(always)]
    fn run<S: Simd, const BY_ROW: bool>(&self, simd: S, band: &mut Window, out: &mut Window) {
        let zeros = [simd.splat(0.0); VECTORS];
        let mut recalled = zeros;
        for (row, &key) in self.steps[0].recalling.iter().enumerate() {
            recalled = add_scaled(simd, recalled, key, load(simd, band.row(row)));
        }
        for (index, step) in self.steps.iter().enumerate() {
            let [query_gain, key_gain] = step.gains;
            let value = load(simd, &step.value[self.columns.clone()]);
            let surprise = add_scaled(simd, value, -step.decay * key_gain, recalled);
            let change = scaled(simd, step.strength * key_gain, surprise);
            // Finding what the next key recalls saves that token a pass over the band.
            let next_keys = self.steps.get(index + 1).unwrap_or(step).recalling;
            recalled = zeros;
            let mut y = zeros;
            for (row, ((&key, &query), &next_key)) in
                step.key.iter().zip(step.query).zip(next_keys).enumerate()
            {
                for offset in (0..VECTORS * S::LANES).step_by(LINE_FLOATS) {
                    simd.prefetch_far(self.ahead.wrapping_add(row * VECTORS * S::LANES + offset).cast());
                }
                let decay = if BY_ROW { step.decays[row] } else { step.decay };
                let decayed = scaled(simd, decay, load(simd, band.row(row)));
                let held = add_scaled(simd, decayed, key, change);
                store(simd, band.row(row), held);
                y = add_scaled(simd, y, query, held);
                recalled = add_scaled(simd, recalled, next_key, held);
            }
            store(
                simd,
                &mut out.row(self.first_row + index)[self.columns.clone()],
                scaled(simd, query_gain, y),
            );
        }
    }
}

/// What one token gives one head.
#[derive(Clone, Copy, Default)]
struct Step<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    /// What normalises the query, and the key.
    gains: [f32; 2],
    /// Of the whole state, and of each row.
    decay: f32,
    decays: &'a [f32],
    /// The key, times any decays of rows.
    recalling: &'a [f32],
    strength: f32,
}

/// The share of the state that a token keeps. `step` includes its bias.
#[inline(always)]
fn decay_of(rule: &DeltaRule<Buffer>, head: usize, step: f32) -> f32 {
    lanes::exp(match rule.lower_bound {
        Some(bound) => bound * lanes::sigmoid(-step * rule.decay[head]),
        None => lanes::softplus(step) * rule.decay[head],
    })
}

impl<'a> Step<'a> {
    /// With no decay yet.
    #[inline(always)]
    fn new([mixed, _, beta]: [&'a Buffer; 3], rule: &DeltaRule<Buffer>, row: usize, head: usize) -> Self {
        let shape @ DeltaShape { key_heads, key_dim, value_dim, .. } = rule.shape;
        let first = head / rule.key_run % key_heads * key_dim;
        let query = &mixed.row(row)[first..][..key_dim];
        let key = &mixed.row(row)[shape.keys() + first..][..key_dim];
        let query_energy = lanes::sum_of(query, |value| value * value) + rule.epsilon;
        let key_energy = lanes::sum_of(key, |value| value * value) + rule.epsilon;
        Self {
            query,
            key,
            value: &mixed.row(row)[2 * shape.keys() + head * value_dim..][..value_dim],
            gains: [1.0 / (query_energy * key_dim as f32).sqrt(), 1.0 / key_energy.sqrt()],
            decay: 1.0,
            decays: &[],
            recalling: key,
            strength: lanes::sigmoid(beta.row(row)[head]),
        }
    }

    /// Takes the token's `α` for all heads, and room for two keys.
    #[inline(always)]
    fn decay_by_row(&mut self, alphas: &[f32], rule: &DeltaRule<Buffer>, head: usize, room: &'a mut [f32]) {
        let (decays, recalling) = room.split_at_mut(self.key.len());
        let first = head * decays.len();
        for ((decay, alpha), bias) in decays.iter_mut().zip(&alphas[first..]).zip(&rule.step_bias[first..]) {
            *decay = decay_of(rule, head, alpha + bias);
        }
        for ((recalling, key), decay) in recalling.iter_mut().zip(self.key).zip(&*decays) {
            *recalling = key * decay;
        }
        self.decays = decays;
        self.recalling = recalling;
    }
}
