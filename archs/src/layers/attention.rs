//! Grouped-query attention over a cache of keys and values.

use denforge_formats::{Result, invalid};
use denforge_kernels::{Backend, Batch, Gate, HeadShape, Norm, Rope, Softmax};

use super::{Builder, Channels, LoadedLayer, Normalization, Order, Side, Table, Update};
use crate::params::RopeConfig;
use crate::pass::{Few, Flow, KeysAndValues, Linear, Memory, Pass, Probes, State};
use crate::tensors::{Origin, ProbeKind};

const SINKS: &str = "attn_sinks.weight";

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
    /// Whether each head has a learned score that takes part of its attention and adds nothing.
    pub sinks: bool,
    /// Whether the checkpoint rotates halves and llama.cpp adjacent pairs, so that rows must be reordered.
    pub interleaved: bool,
    pub keys: KeySource,
}

/// Where keys and values come from. Probes, and symmetries within the layer, are known only for `Projected`.
#[derive(Clone, Copy, PartialEq)]
pub enum KeySource {
    Projected,
    /// Each head of values is normalised, with no weight.
    NormalisedValues {
        /// Whether the keys' projection gives the values too.
        keys_are_values: bool,
        /// Whether it leaves both in [`Pass::lent`], for later layers.
        lends: bool,
    },
    /// It takes them from [`Pass::lent`], and still caches them itself.
    Borrowed,
}

impl AttentionConfig {
    /// With none of the options.
    pub fn new(heads: HeadShape) -> Self {
        let scale = 1.0 / (heads.head_dim as f32).sqrt();
        Self {
            heads,
            rope: None,
            window: None,
            scale,
            head_norms: false,
            gated: false,
            sinks: false,
            interleaved: false,
            keys: KeySource::Projected,
        }
    }
}

pub struct Attention<B: Backend> {
    pub(super) q: HeadProjection<B>,
    pub(super) k: Option<HeadProjection<B>>,
    pub(super) v: Option<Linear<B>>,
    pub(super) output: Linear<B>,
    pub(super) keys: KeySource,
    pub(super) value_norm: Option<Norm>,
    pub(super) heads: HeadShape,
    pub(super) rope: Option<Rope>,
    pub(super) scale: f32,
    pub(super) gated: bool,
    pub(super) sinks: Option<B::Buf>,
}

/// Gives queries or keys.
pub struct HeadProjection<B: Backend> {
    pub(super) linear: Linear<B>,
    pub(super) norm: Option<Normalization<B>>,
}

impl<B: Backend> HeadProjection<B> {
    /// Takes the linear layer's output.
    fn normalised(&self, backend: &B, heads: B::Buf) -> Result<B::Buf> {
        let Some(norm) = &self.norm else { return Ok(heads) };
        norm.apply(backend, &heads)
    }
}

impl<B: Backend> Attention<B> {
    pub fn new(mut build: Builder<B>, config: &AttentionConfig) -> Result<Self> {
        let AttentionConfig { keys, scale, gated, .. } = *config;
        let HeadShape { heads, kv_heads, head_dim } = config.heads;
        debug_assert!(!(config.head_norms && config.interleaved), "the norms would have to be reordered too");
        let width = build.outline.width;
        let query_rows = heads * if gated { 2 * head_dim } else { head_dim };
        let key_shape = [kv_heads * head_dim, width];
        let has_keys = keys != KeySource::Borrowed;
        let has_values =
            has_keys && !matches!(keys, KeySource::NormalisedValues { keys_are_values: true, .. });
        let reads = build.table.stage_input();
        let writes = build.last_input();
        build.table.memories.push(Memory::Cache { heads: config.heads, window: config.window });

        let first = build.table.specs.len();
        let q = build.linear("attn_q", "q_proj", [query_rows, width], reads)?;
        let k = has_keys.then(|| build.linear("attn_k", "k_proj", key_shape, reads)).transpose()?;
        if config.interleaved {
            let origin = Origin::InterleavedHeads { head_dim };
            build.table.specs[first..].iter_mut().for_each(|spec| spec.origin = origin.clone());
        }
        let v = has_values.then(|| build.linear("attn_v", "v_proj", key_shape, reads)).transpose()?;
        let mut with_norm = |linear, stem, source, heads| -> Result<_> {
            let norm = config.head_norms.then(|| build.norm_of_runs(stem, source, heads, head_dim));
            Ok(HeadProjection { linear, norm: norm.transpose()? })
        };
        let attention = Self {
            q: with_norm(q, "attn_q_norm", "q_norm", heads)?,
            k: k.map(|k| with_norm(k, "attn_k_norm", "k_norm", kv_heads)).transpose()?,
            v,
            output: build.linear("attn_output", "o_proj", [width, heads * head_dim], writes)?,
            keys,
            value_norm: matches!(keys, KeySource::NormalisedValues { .. }).then(|| build.norm_over(head_dim)),
            heads: config.heads,
            rope: config.rope.as_ref().map(|rope| build.rope(rope)).transpose()?,
            scale,
            gated,
            sinks: config
                .sinks
                .then(|| build.vector(SINKS, "sinks", &[heads], Origin::Copied))
                .transpose()?,
        };
        if let Some((k, v)) = attention.projected() {
            attention.declare_probes(build.table, k, v);
            build
                .table
                .orders
                .push(attention.order_of_heads(k, v).of_units(Side::Columns, &[&build.scope.name(SINKS)]));
            build.table.channels.extend(attention.key_channels(k));
            // A gate for each value would not turn with them.
            build.table.value_heads.extend(attention.inner_channels().filter(|_| !gated));
        }
        Ok(attention)
    }

    /// The layers of keys and values, for [`KeySource::Projected`].
    fn projected(&self) -> Option<(&HeadProjection<B>, &Linear<B>)> {
        self.k.as_ref().zip(self.v.as_ref()).filter(|_| self.keys == KeySource::Projected)
    }

    fn declare_probes(&self, table: &mut Table, k: &HeadProjection<B>, v: &Linear<B>) {
        let HeadShape { heads, kv_heads, head_dim } = self.heads;
        for spec in &mut table.specs {
            if spec.name == v.name {
                // The probe cuts the input into heads.
                spec.probes = spec.shape[1].is_multiple_of(head_dim).then_some(ProbeKind::Averages);
            } else if spec.name == self.q.linear.name || spec.name == k.linear.name {
                spec.probes = Some(ProbeKind::Directions);
                spec.rows_per_head =
                    spec.shape[0] / if spec.name == k.linear.name { kv_heads } else { heads };
            }
        }
    }

    fn order_of_heads(&self, k: &HeadProjection<B>, v: &Linear<B>) -> Order {
        let HeadShape { heads, kv_heads, .. } = self.heads;
        Order::new(heads, heads / kv_heads)
            .of_units(Side::Rows, &[&self.q.linear.name])
            .of_units(Side::Columns, &[&self.output.name])
            .of_groups(Side::Rows, &[&k.linear.name, &v.name])
    }

    /// Scores stay the same if a channel grows in the queries as it shrinks in the keys.
    fn key_channels(&self, k: &HeadProjection<B>) -> Option<Channels> {
        let HeadShape { heads, kv_heads, head_dim } = self.heads;
        let channels = match self.q.norm.as_ref().zip(k.norm.as_ref()) {
            Some((q_norm, k_norm)) => Channels::new(&k_norm.name, &[&q_norm.name]),
            None if self.gated => return None,
            None => Channels {
                row_readers: vec![self.q.linear.name.clone()],
                repeats: heads / kv_heads,
                ..Channels::new(&k.linear.name, &[])
            },
        };
        let pairs = self.rope.as_ref().map(Rope::pairs).unwrap_or_default();
        Some(Channels { run: head_dim, pairs, ..channels.unsmoothed() })
    }

    /// Queries as they are before they are rotated, from their layer's output.
    fn unrotated_queries(&self, backend: &B, mut q: B::Buf) -> Result<B::Buf> {
        if self.gated {
            q = backend.select_columns(&q, 0..self.heads.head_dim, 2 * self.heads.head_dim)?;
        }
        self.q.normalised(backend, q)
    }

    fn rotated(&self, pass: &Pass<B>, mut heads: B::Buf) -> Result<B::Buf> {
        if let Some(rope) = &self.rope {
            pass.backend.rope(&mut heads, rope, pass.batch)?;
        }
        Ok(heads)
    }

    /// The output of the queries' layer, and the keys and values.
    fn project(&self, pass: &mut Pass<B>, x: &B::Buf) -> Flow<(B::Buf, KeysAndValues<B>)> {
        let backend = pass.backend;
        let Some(k) = &self.k else {
            let lent = pass.lent.take().ok_or_else(|| invalid!("no layer lends its keys and values"))?;
            let [q] = pass.project(x, [&self.q.linear])?;
            return Ok((q, lent));
        };
        let [q, keys, mut values] = match &self.v {
            Some(v) => pass.project(x, [&self.q.linear, &k.linear, v])?,
            None => {
                let [q, keys] = pass.project(x, [&self.q.linear, &k.linear])?;
                let values = backend.copy(&keys)?;
                [q, keys, values]
            }
        };
        if let Some(norm) = self.value_norm {
            values = backend.norm(&values, None, norm)?;
        }
        let keys = self.rotated(pass, k.normalised(backend, keys)?)?;
        Ok((q, KeysAndValues { keys, values }))
    }
}

impl<B: Backend> LoadedLayer<B> for Attention<B> {
    fn inner_channels(&self) -> Option<Channels> {
        let HeadShape { heads, kv_heads, head_dim } = self.heads;
        let (_, v) = self.projected()?;
        Some(Channels {
            run: head_dim,
            repeats: heads / kv_heads,
            ..Channels::new(&v.name, &[&self.output.name])
        })
    }

    fn probes(&self, backend: &B, batch: &Batch, x: &B::Buf) -> Result<Vec<Probes<B::Buf>>> {
        let Some((k, v)) = self.projected() else { return Ok(Vec::new()) };
        let [queries, keys] = Pass::new(backend, batch).multiply(x, [&self.q.linear, &k.linear])?;
        let queries = self.unrotated_queries(backend, queries)?;
        let keys = k.normalised(backend, keys)?;
        let averages = self.averages(backend, batch, x, [&queries, &keys])?;
        let mut probes = self.directions(backend, batch, k, [queries, keys])?;
        probes.extend(averages.map(|heads| Probes::Averages { weight: v.name.clone(), heads }));
        Ok(probes)
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let Pass { backend, batch, .. } = *pass;
        let (q, own) = self.project(pass, x)?;
        let size = self.heads.head_dim;
        let gates = self.gated.then(|| backend.select_columns(&q, size..2 * size, 2 * size)).transpose()?;
        let q = self.rotated(pass, self.unrotated_queries(backend, q)?)?;
        let mut caches: Few<_> = states.iter_mut().filter_map(|state| state.kv.as_mut()).collect();
        let softmax = Softmax { scale: self.scale, sinks: self.sinks.as_ref() };
        let mut mixed = backend.attention([&q, &own.keys, &own.values], &softmax, batch, &mut caches)?;
        if let Some(gates) = gates {
            backend.gate(&mut mixed, &gates, Gate::Sigmoid)?;
        }
        if matches!(self.keys, KeySource::NormalisedValues { lends: true, .. }) {
            pass.lent = Some(own);
        }
        Ok(Update::Projection { input: mixed, output: &self.output })
    }
}
