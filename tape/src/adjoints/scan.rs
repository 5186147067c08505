//! Mamba-2's recurrence, in the terms of [`Scan`]. Each head runs forward again, and keeps every state.

use std::ops::Range;

use denforge_kernels::cpu::lanes::{add_scaled, sigmoid, softplus};
use denforge_kernels::{Batch, Scan};

use super::host::{Host, Patch, dot, for_each_head, silu_slope};

/// What one head reads of one token.
struct Token<'a> {
    z: &'a [f32],
    v: &'a [f32],
    b: &'a [f32],
    c: &'a [f32],
    step: f32,
    /// Of the step, with `δ`.
    slope: f32,
    decay: f32,
}

struct HeadGradients {
    projected: [Patch; 2],
    convolved: [Patch; 3],
}

pub struct Recurrence<'a> {
    pub projected: Host<'a>,
    pub convolved: Host<'a>,
    pub scan: Scan<Host<'a>>,
}

impl Recurrence<'_> {
    /// The gradients of `projected` and of `convolved`.
    pub fn backward(&self, batch: &Batch, d_out: &Host) -> [Host<'static>; 2] {
        let heads = for_each_head(
            batch,
            self.scan.heads,
            #[inline(always)]
            |rows, head| self.of_head(rows, head, d_out),
        );
        [
            self.projected.patched(heads.iter().flat_map(|head| &head.projected)),
            self.convolved.patched(heads.iter().flat_map(|head| &head.convolved)),
        ]
    }

    /// Where a head's `z` and `v`, its `B`, its `C` and its `δ` start.
    fn columns(&self, head: usize) -> [usize; 4] {
        let Scan { heads, head_dim, groups, state_size, .. } = self.scan;
        let b_at = heads * head_dim + head / (heads / groups) * state_size;
        [head * head_dim, b_at, b_at + groups * state_size, self.projected.columns - heads + head]
    }

    fn token(&self, row: usize, head: usize) -> Token<'_> {
        let Scan { head_dim, state_size, step_limits: [least, most], .. } = self.scan;
        let [own_at, b_at, c_at, step_at] = self.columns(head);
        let (projected, convolved) = (self.projected.row(row), self.convolved.row(row));
        let raw = projected[step_at] + self.scan.step_bias.values[head];
        let step = softplus(raw).clamp(least, most);
        Token {
            z: &projected[own_at..][..head_dim],
            v: &convolved[own_at..][..head_dim],
            b: &convolved[b_at..][..state_size],
            c: &convolved[c_at..][..state_size],
            step,
            slope: if step == softplus(raw) { sigmoid(raw) } else { 0.0 },
            decay: (step * self.scan.decay.values[head]).exp(),
        }
    }

    /// For each token, the state after its decay.
    #[inline(always)]
    fn forward(&self, rows: &Range<usize>, head: usize) -> Vec<Vec<f32>> {
        let mut state = vec![0.0; self.scan.state_size * self.scan.head_dim];
        let mut faded = Vec::new();
        for row in rows.clone() {
            let Token { v, b, step, decay, .. } = self.token(row, head);
            state.iter_mut().for_each(|value| *value *= decay);
            faded.push(state.clone());
            state.chunks_exact_mut(v.len()).zip(b).for_each(|(state, b)| add_scaled(state, step * b, v));
        }
        faded
    }

    #[inline(always)]
    fn of_head(&self, rows: &Range<usize>, head: usize, d_out: &Host) -> HeadGradients {
        let Scan { head_dim, state_size, .. } = self.scan;
        let [own_at, b_at, c_at, step_at] = self.columns(head);
        let [mut d_z, mut d_v] = [(); 2].map(|()| Patch::zeros(rows, own_at, head_dim));
        let [mut d_b, mut d_c] = [b_at, c_at].map(|at| Patch::zeros(rows, at, state_size));
        let mut d_raw = Patch::zeros(rows, step_at, 1);
        let mut d_state = vec![0.0; state_size * head_dim];
        for (row, faded) in rows.clone().zip(self.forward(rows, head)).rev() {
            let Token { z, v, b, c, step, slope, decay } = self.token(row, head);
            let d_out = &d_out.row(row)[own_at..][..head_dim];
            let skip = self.scan.skip.values[head];
            // The output before its gate.
            let mut y = vec![0.0; head_dim];
            add_scaled(&mut y, skip + step * dot(b, c), v);
            let d_y = Vec::from_iter(d_out.iter().zip(z).map(|(d_out, &z)| d_out * z * sigmoid(z)));
            let heard = step * dot(v, &d_y);
            add_scaled(d_v.row_mut(row), skip, &d_y);
            let mut d_step = 0.0;
            for (index, d_state) in d_state.chunks_exact_mut(head_dim).enumerate() {
                let faded = &faded[index * head_dim..][..head_dim];
                add_scaled(&mut y, c[index], faded);
                d_c.row_mut(row)[index] = dot(faded, &d_y) + b[index] * heard;
                add_scaled(d_state, c[index], &d_y);
                let written = dot(d_state, v);
                d_b.row_mut(row)[index] = step * written;
                add_scaled(d_v.row_mut(row), step * b[index], d_state);
                d_step += b[index] * written + self.scan.decay.values[head] * dot(d_state, faded);
                d_state.iter_mut().for_each(|value| *value *= decay);
            }
            d_raw.row_mut(row)[0] = d_step * slope;
            for (index, d_z) in d_z.row_mut(row).iter_mut().enumerate() {
                *d_z = d_out[index] * y[index] * silu_slope(z[index]);
            }
        }
        HeadGradients { projected: [d_z, d_raw], convolved: [d_v, d_b, d_c] }
    }
}
