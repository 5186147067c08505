//! Grouped-query attention over a cache of keys and values.

use denforge_formats::Result;
use denforge_kernels::{Backend, Batch, Gate, HeadShape, Rope};

use super::{Builder, Channels, LoadedLayer, Normalization, Order, Side, Update};
use crate::params::RopeConfig;
use crate::pass::{Few, Flow, Linear, Memory, Pass, Probes, State};
use crate::tensors::{Origin, ProbeKind};

#[derive(Clone)]
pub struct AttentionConfig {
    pub heads: HeadShape,
    pub rope: Option<RopeConfig>,
    pub window: Option<usize>,
    /// Multiplies the scores.
    pub scale: f32,
    /// Whether each head's query and key are normalised before they are rotated.
    pub head_norms: bool,
    /// Whether each head's query is followed by gates for its output.
    pub gated: bool,
    /// Whether the checkpoint rotates halves and llama.cpp adjacent pairs, so that rows must be reordered.
    pub interleaved: bool,
}

impl AttentionConfig {
    /// With none of the options.
    pub fn new(heads: HeadShape) -> Self {
        let scale = 1.0 / (heads.head_dim as f32).sqrt();
        Self { heads, rope: None, window: None, scale, head_norms: false, gated: false, interleaved: false }
    }
}

pub struct Attention<B: Backend> {
    pub(super) q: Linear<B>,
    pub(super) k: Linear<B>,
    pub(super) v: Linear<B>,
    /// For queries and for keys.
    pub(super) norms: Option<[Normalization<B>; 2]>,
    pub(super) output: Linear<B>,
    pub(super) heads: HeadShape,
    pub(super) rope: Option<Rope>,
    pub(super) scale: f32,
    pub(super) gated: bool,
}

impl<B: Backend> Attention<B> {
    pub fn new(mut build: Builder<B>, config: &AttentionConfig) -> Result<Self> {
        let HeadShape { heads, kv_heads, head_dim } = config.heads;
        let width = build.outline.width;
        let query_rows = heads * if config.gated { 2 * head_dim } else { head_dim };
        let reads = build.table.stage_input();
        let writes = build.last_input();
        build.table.memories.push(Memory::Cache { heads: config.heads, window: config.window });

        let first = build.table.specs.len();
        let q = build.linear("attn_q", "q_proj", [query_rows, width], reads)?;
        let k = build.linear("attn_k", "k_proj", [kv_heads * head_dim, width], reads)?;
        for spec in &mut build.table.specs[first..] {
            if config.interleaved {
                spec.origin = Origin::InterleavedHeads { head_dim };
            }
            if spec.role == reads.role {
                spec.probes = Some(ProbeKind::Directions);
                spec.rows_per_head = if spec.name == q.name { query_rows / heads } else { head_dim };
            }
        }
        let values = build.table.specs.len();
        let v = build.linear("attn_v", "v_proj", [kv_heads * head_dim, width], reads)?;
        // The probe cuts the input into heads.
        build.table.specs[values].probes = width.is_multiple_of(head_dim).then_some(ProbeKind::Averages);
        build.may_fuse("attn_qkv", &[&q, &k, &v]);
        let mut norms = None;
        if config.head_norms {
            debug_assert!(!config.interleaved, "the norms' weights would have to be reordered too");
            norms = Some([
                build.norm_of_runs("attn_q_norm", "q_norm", heads, head_dim)?,
                build.norm_of_runs("attn_k_norm", "k_norm", kv_heads, head_dim)?,
            ]);
        }
        let output = build.linear("attn_output", "o_proj", [width, heads * head_dim], writes)?;
        let rope = config.rope.as_ref().map(|rope| build.rope(rope)).transpose()?;
        let attention = Self {
            q,
            k,
            v,
            norms,
            output,
            heads: config.heads,
            rope,
            scale: config.scale,
            gated: config.gated,
        };
        build.table.orders.push(attention.order_of_heads());
        build.table.channels.extend(attention.key_channels());
        // A gate for each value would not turn with them.
        build.table.value_heads.extend(attention.inner_channels().filter(|_| !config.gated));
        Ok(attention)
    }

    fn order_of_heads(&self) -> Order {
        let HeadShape { heads, kv_heads, .. } = self.heads;
        Order::new(heads, heads / kv_heads)
            .of_units(Side::Rows, &[&self.q.name])
            .of_units(Side::Columns, &[&self.output.name])
            .of_groups(Side::Rows, &[&self.k.name, &self.v.name])
    }

    /// Scores stay the same if a channel grows in the queries as it shrinks in the keys.
    fn key_channels(&self) -> Option<Channels> {
        let HeadShape { heads, kv_heads, head_dim } = self.heads;
        let channels = match &self.norms {
            Some([q_norm, k_norm]) => Channels::new(&k_norm.name, &[&q_norm.name]),
            None if self.gated => return None,
            None => Channels {
                row_readers: vec![self.q.name.clone()],
                repeats: heads / kv_heads,
                ..Channels::new(&self.k.name, &[])
            },
        };
        let pairs = self.rope.as_ref().map(Rope::pairs).unwrap_or_default();
        Some(Channels { run: head_dim, pairs, ..channels.unsmoothed() })
    }

    /// Queries and keys as they are before they are rotated, from their layers' outputs.
    fn unrotated(&self, backend: &B, mut q: B::Buf, k: B::Buf) -> Result<[B::Buf; 2]> {
        if self.gated {
            q = backend.select_columns(&q, 0..self.heads.head_dim, 2 * self.heads.head_dim)?;
        }
        match &self.norms {
            Some([q_norm, k_norm]) => Ok([q_norm.apply(backend, &q)?, k_norm.apply(backend, &k)?]),
            None => Ok([q, k]),
        }
    }
}

impl<B: Backend> LoadedLayer<B> for Attention<B> {
    fn inner_channels(&self) -> Option<Channels> {
        let HeadShape { heads, kv_heads, head_dim } = self.heads;
        Some(Channels {
            run: head_dim,
            repeats: heads / kv_heads,
            ..Channels::new(&self.v.name, &[&self.output.name])
        })
    }

    fn probes(&self, backend: &B, batch: &Batch, x: &B::Buf) -> Result<Vec<Probes>> {
        let [q, k] = Pass::new(backend, batch).multiply(x, [&self.q, &self.k])?;
        let [q, k] = self.unrotated(backend, q, k)?;
        let averages = self.averages(backend, batch, x, [&q, &k])?;
        let mut probes = self.directions(backend, batch, q, k)?;
        probes.extend(averages);
        Ok(probes)
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let Pass { backend, batch, .. } = *pass;
        let [q, k, v] = pass.project(x, [&self.q, &self.k, &self.v])?;
        let size = self.heads.head_dim;
        let gates = self.gated.then(|| backend.select_columns(&q, size..2 * size, 2 * size)).transpose()?;
        let [mut q, mut k] = self.unrotated(backend, q, k)?;
        if let Some(rope) = &self.rope {
            backend.rope(&mut q, rope, batch)?;
            backend.rope(&mut k, rope, batch)?;
        }
        let mut mixed = backend.attention([&q, &k, &v], self.scale, batch, &mut caches_of(states))?;
        if let Some(gates) = gates {
            backend.gate(&mut mixed, &gates, Gate::Sigmoid)?;
        }
        Ok(Update::Projection { input: mixed, output: &self.output })
    }
}

pub fn caches_of<'a, B: Backend>(states: &'a mut [&mut State<B>]) -> Few<&'a mut B::KvCache> {
    states.iter_mut().filter_map(|state| state.kv.as_mut()).collect()
}
