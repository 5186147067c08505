//! Causal attention. Its weights are computed again, for a few queries at a time.

use std::ops::Range;

use denforge_kernels::cpu::lanes;
use denforge_kernels::rounding::runs;
use denforge_kernels::{Batch, HeadShape, Isa};
use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};

use super::host::{Host, Patch, dot, for_each_head};

const QUERIES_AT_ONCE: usize = 96;

pub struct Attention<'a> {
    pub qkv: [Host<'a>; 3],
    pub shape: HeadShape,
    pub scale: f32,
    pub window: Option<usize>,
    pub sinks: Option<Host<'a>>,
    pub selected: Option<Host<'a>>,
}

impl Attention<'_> {
    /// The gradients of the queries, keys and values.
    pub fn backward(&self, batch: &Batch, d_out: &Host) -> [Host<'static>; 3] {
        let patches = for_each_head(batch, self.shape.heads, |rows, head| self.of_head(rows, head, d_out));
        std::array::from_fn(|input| self.qkv[input].patched(patches.iter().map(|patches| &patches[input])))
    }

    /// Turns the products of the query at this row and position into its weights.
    #[inline(always)]
    fn weigh(&self, products: &mut [f32], row: usize, position: usize, head: usize) {
        let (seen, later) = products.split_at_mut(position + 1);
        later.fill(0.0);
        let (older, seen) =
            seen.split_at_mut(self.window.map_or(0, |window| (position + 1).saturating_sub(window)));
        older.fill(0.0);
        if let Some(selected) = self.selected.as_ref().filter(|selected| selected.columns <= position) {
            let hidden = (0..=position).filter(|&key| !selected.row(row).contains(&(key as f32)));
            hidden.for_each(|key| seen[key] = f32::NEG_INFINITY);
        }
        let scale = self.scale;
        let sink = self.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks.values[head]);
        let peak = (scale * lanes::max(seen)).max(sink);
        seen.iter_mut().for_each(|product| *product = lanes::exp(scale * *product - peak));
        let total = lanes::sum_of(seen, |mass| mass) + lanes::exp(sink - peak);
        seen.iter_mut().for_each(|mass| *mass /= total);
    }

    fn of_head(&self, rows: &Range<usize>, head: usize, d_out: &Host) -> [Patch; 3] {
        let HeadShape { heads, kv_heads, head_dim } = self.shape;
        let kv_head = head / (heads / kv_heads);
        let [q, k, v] = &self.qkv;
        let [q, k, v, d_out] = [(q, head), (k, kv_head), (v, kv_head), (d_out, head)].map(|(all, head)| {
            let all = MatRef::from_row_major_slice(&all.values, all.rows(), all.columns);
            all.submatrix(rows.start, head * head_dim, rows.len(), head_dim)
        });
        let mut patches = [head, kv_head, kv_head].map(|head| Patch::zeros(rows, head * head_dim, head_dim));
        let [mut d_q, mut d_k, mut d_v] =
            patches.each_mut().map(|patch| view_mut(&mut patch.values, head_dim));
        let add =
            |sum: MatMut<f32>, a: MatRef<f32>, b: MatRef<f32>| matmul(sum, Accum::Add, a, b, 1.0, Par::Seq);
        for queries in runs(0..rows.len(), QUERIES_AT_ONCE) {
            let keys = queries.end;
            let [q, d_out] = [q, d_out].map(|all| all.get(queries.clone(), ..));
            let [k, v] = [k, v].map(|all| all.get(..keys, ..));
            // They start as the products, and as the gradient of the weights.
            let [mut weights, mut d_products] = [(); 2].map(|()| vec![0.0; queries.len() * keys]);
            add(view_mut(&mut weights, keys), q, k.transpose());
            add(view_mut(&mut d_products, keys), d_out, v.transpose());
            let pairs = weights.chunks_exact_mut(keys).zip(d_products.chunks_exact_mut(keys));
            for (position, (weights, d_products)) in queries.clone().zip(pairs) {
                Isa::best().vectorize(
                    #[inline(always)]
                    || {
                        self.weigh(weights, rows.start + position, position, head);
                        through_softmax(weights, d_products, self.scale);
                    },
                );
            }
            let [weights, d_products] = [&weights, &d_products]
                .map(|values| MatRef::from_row_major_slice(values, queries.len(), keys));
            add(d_q.as_mut().get_mut(queries, ..), d_products, k);
            add(d_k.as_mut().get_mut(..keys, ..), d_products.transpose(), q);
            add(d_v.as_mut().get_mut(..keys, ..), weights.transpose(), d_out);
        }
        patches
    }
}

/// Turns the gradient of one query's weights into that of its products. Weights too small to matter become zero,
/// since they would lead to slow subnormals.
#[inline(always)]
fn through_softmax(weights: &mut [f32], gradient: &mut [f32], scale: f32) {
    weights.iter_mut().for_each(|weight| *weight = if *weight < 1e-12 { 0.0 } else { *weight });
    let mean = dot(weights, gradient);
    gradient.iter_mut().zip(weights).for_each(|(own, weight)| *own = scale * *weight * (*own - mean));
}

fn view_mut(values: &mut [f32], columns: usize) -> MatMut<'_, f32> {
    let rows = values.len() / columns;
    MatMut::from_row_major_slice_mut(values, rows, columns)
}
