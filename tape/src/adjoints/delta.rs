//! The gated delta rule, in the terms of [`DeltaRule`]. Each head runs forward again, and keeps every state.

use std::ops::Range;

use denforge_kernels::cpu::lanes::{add_scaled, sigmoid, softplus};
use denforge_kernels::{Batch, DeltaRule, DeltaShape};

use super::host::{Host, Patch, dot, for_each_head, sigmoid_slope};

/// A query or a key, divided by its length.
struct Unit {
    values: Vec<f32>,
    length: f32,
}

impl Unit {
    fn of(raw: &[f32], epsilon: f32) -> Self {
        let length = (dot(raw, raw) + epsilon).sqrt();
        Self { values: raw.iter().map(|value| value / length).collect(), length }
    }

    /// Turns the gradient of its values into that of the raw ones.
    fn backward(&self, gradient: &mut [f32]) {
        let along = dot(&self.values, gradient);
        gradient
            .iter_mut()
            .zip(&self.values)
            .for_each(|(own, value)| *own = (*own - along * value) / self.length);
    }
}

/// How one row of the state fades at one token.
#[derive(Clone, Copy)]
struct Decay {
    factor: f32,
    /// Of the factor's logarithm, with `α`.
    slope: f32,
}

/// What one token did to one head.
struct Token {
    query: Unit,
    key: Unit,
    /// One for all rows, or one for each.
    decays: Vec<Decay>,
    /// The state after its decay.
    faded: Vec<f32>,
    /// The value, less what the faded state gives for the key.
    surprise: Vec<f32>,
}

struct HeadGradients {
    qkv: [Patch; 3],
    alpha: Patch,
    beta: Patch,
}

pub struct Delta<'a> {
    pub qkv: Host<'a>,
    pub alpha: Host<'a>,
    pub beta: Host<'a>,
    pub rule: DeltaRule<Host<'a>>,
}

impl Delta<'_> {
    /// The gradients of `[q | k | v]`, of `α` and of `β`.
    pub fn backward(&self, batch: &Batch, d_out: &Host) -> [Host<'static>; 3] {
        let heads = for_each_head(
            batch,
            self.rule.shape.value_heads,
            #[inline(always)]
            |rows, head| self.of_head(rows, head, d_out),
        );
        [
            self.qkv.patched(heads.iter().flat_map(|head| &head.qkv)),
            self.alpha.patched(heads.iter().map(|head| &head.alpha)),
            self.beta.patched(heads.iter().map(|head| &head.beta)),
        ]
    }

    /// Where a head's query, key and value start.
    fn columns(&self, head: usize) -> [usize; 3] {
        let shape = self.rule.shape;
        let query = head / self.rule.key_run % shape.key_heads * shape.key_dim;
        [query, shape.keys() + query, 2 * shape.keys() + head * shape.value_dim]
    }

    fn decays_per_head(&self) -> usize {
        self.alpha.columns / self.rule.shape.value_heads
    }

    fn decay(&self, row: usize, head: usize, column: usize) -> Decay {
        let raw = self.alpha.row(row)[column] + self.rule.step_bias.values[column];
        let rate = self.rule.decay.values[head];
        let (exponent, slope) = match self.rule.lower_bound {
            Some(bound) => (bound * sigmoid(-raw * rate), -bound * rate * sigmoid_slope(raw * rate)),
            None => (softplus(raw) * rate, sigmoid(raw) * rate),
        };
        Decay { factor: exponent.exp(), slope }
    }

    #[inline(always)]
    fn forward(&self, rows: &Range<usize>, head: usize) -> Vec<Token> {
        let DeltaShape { key_dim, value_dim, .. } = self.rule.shape;
        let [query_at, key_at, value_at] = self.columns(head);
        let count = self.decays_per_head();
        let mut state = vec![0.0; key_dim * value_dim];
        let mut tokens = Vec::new();
        for row in rows.clone() {
            let [query, key] =
                [query_at, key_at].map(|at| Unit::of(&self.qkv.row(row)[at..][..key_dim], self.rule.epsilon));
            let decays =
                Vec::from_iter((head * count..(head + 1) * count).map(|at| self.decay(row, head, at)));
            let mut surprise = self.qkv.row(row)[value_at..][..value_dim].to_vec();
            for (index, state) in state.chunks_exact_mut(value_dim).enumerate() {
                let factor = decays[index % count].factor;
                state.iter_mut().for_each(|value| *value *= factor);
                add_scaled(&mut surprise, -key.values[index], state);
            }
            let faded = state.clone();
            let strength = sigmoid(self.beta.row(row)[head]);
            for (state, key) in state.chunks_exact_mut(value_dim).zip(&key.values) {
                add_scaled(state, strength * key, &surprise);
            }
            tokens.push(Token { query, key, decays, faded, surprise });
        }
        tokens
    }

    #[inline(always)]
    fn of_head(&self, rows: &Range<usize>, head: usize, d_out: &Host) -> HeadGradients {
        let DeltaShape { key_dim, value_dim, .. } = self.rule.shape;
        let [query_at, key_at, value_at] = self.columns(head);
        let count = self.decays_per_head();
        let mut d_queries = Patch::zeros(rows, query_at, key_dim);
        let mut d_keys = Patch::zeros(rows, key_at, key_dim);
        let mut d_values = Patch::zeros(rows, value_at, value_dim);
        let mut alpha = Patch::zeros(rows, head * count, count);
        let mut beta = Patch::zeros(rows, head, 1);
        let query_gain = (key_dim as f32).sqrt().recip();
        let mut d_state = vec![0.0; key_dim * value_dim];
        for (row, token) in rows.clone().zip(self.forward(rows, head)).rev() {
            let Token { query, key, decays, faded, surprise } = token;
            let d_out = &d_out.row(row)[head * value_dim..][..value_dim];
            let (d_query, d_key, d_value) =
                (d_queries.row_mut(row), d_keys.row_mut(row), d_values.row_mut(row));
            let raw_strength = self.beta.row(row)[head];
            let strength = sigmoid(raw_strength);
            let heard = strength * dot(&surprise, d_out);
            let mut d_strength = 0.0;
            for (index, d_state) in d_state.chunks_exact_mut(value_dim).enumerate() {
                let faded = &faded[index * value_dim..][..value_dim];
                d_query[index] = query_gain * (dot(faded, d_out) + key.values[index] * heard);
                add_scaled(d_state, query_gain * query.values[index], d_out);
                let written = dot(d_state, &surprise);
                d_key[index] = strength * written;
                d_strength += key.values[index] * written;
                add_scaled(d_value, strength * key.values[index], d_state);
            }
            beta.row_mut(row)[0] = d_strength * sigmoid_slope(raw_strength);
            for (index, d_state) in d_state.chunks_exact_mut(value_dim).enumerate() {
                let faded = &faded[index * value_dim..][..value_dim];
                let Decay { factor, slope } = decays[index % count];
                d_key[index] -= dot(faded, d_value);
                add_scaled(d_state, -key.values[index], d_value);
                alpha.row_mut(row)[index % count] += slope * dot(d_state, faded);
                d_state.iter_mut().for_each(|value| *value *= factor);
            }
            query.backward(d_query);
            key.backward(d_key);
        }
        HeadGradients { qkv: [d_queries, d_keys, d_values], alpha, beta }
    }
}
