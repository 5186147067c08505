//! Grouped-query attention over a cache of keys and values.

mod config;
mod indexer;
mod probes;
mod rotation;
mod symmetries;

use denforge_formats::{Result, invalid};
use denforge_kernels::{Backend, Batch, Gate, HeadShape, Norm, Rope, Softmax};

use super::{Builder, Channels, LoadedLayer, Normalization, Update};
use crate::pass::{Few, Flow, KeysAndValues, Linear, Memory, Pass, Probes, State};
use crate::tensors::{Origin, SourceRows};
pub use config::{AttentionConfig, KeySource, OutputGates, QkNorms};
use indexer::BlockIndexer;
pub use indexer::BlockIndexerConfig;
use rotation::Rotation;

const SINKS: &str = "attn_sinks.weight";

pub struct Attention<B: Backend> {
    q: HeadProjection<B>,
    k: Option<HeadProjection<B>>,
    v: Option<Linear<B>>,
    gate: Option<Linear<B>>,
    output: Linear<B>,
    keys: KeySource,
    value_norm: Option<Norm>,
    heads: HeadShape,
    scale: f32,
    gates: OutputGates,
    sinks: Option<B::Buf>,
    indexer: Option<BlockIndexer<B>>,
}

/// Gives queries or keys.
struct HeadProjection<B: Backend> {
    linear: Linear<B>,
    norm: Option<Normalization<B>>,
    rotation: Option<Rotation>,
}

impl<B: Backend> HeadProjection<B> {
    /// Takes the linear layer's output.
    fn normalised(&self, backend: &B, heads: B::Buf) -> Result<B::Buf> {
        let Some(norm) = &self.norm else { return Ok(heads) };
        norm.apply(backend, &heads)
    }

    fn rotated(&self, pass: &Pass<B>, heads: B::Buf, states: &[&mut State<B>]) -> Result<B::Buf> {
        let Some(rotation) = &self.rotation else { return Ok(heads) };
        rotation.apply(pass, heads, states)
    }

    fn rope(&self) -> Option<&Rope> {
        self.rotation.as_ref().map(|rotation| &rotation.rope)
    }
}

/// The GGUF stem and the checkpoint's, for queries, keys and values.
const PROJECTIONS: [[&str; 2]; 3] = [["attn_q", "q_proj"], ["attn_k", "k_proj"], ["attn_v", "v_proj"]];

/// The layer of queries, of keys or of values, by its place in [`PROJECTIONS`].
fn projection<B: Backend>(
    build: &mut Builder<B>,
    config: &AttentionConfig,
    part: usize,
) -> Result<Linear<B>> {
    let HeadShape { heads, kv_heads, head_dim } = config.heads;
    let query_heads = if config.gates == OutputGates::InQueries { 2 * heads } else { heads };
    let rows = [query_heads, kv_heads, kv_heads].map(|heads| heads * head_dim);
    let [stem, source] = PROJECTIONS[part];
    let source = if config.fused_in_source { "qkv_proj" } else { source };
    let reads = build.table.stage_input();
    let first = build.table.specs.len();
    let linear = build.linear(stem, source, [rows[part], build.outline.width], reads)?;
    for spec in &mut build.table.specs[first..] {
        if config.fused_in_source {
            spec.origin = Origin::Rows(SourceRows::of_part(&rows, part));
        } else if config.interleaved && stem != "attn_v" {
            spec.origin = Origin::InterleavedHeads { head_dim };
        }
    }
    Ok(linear)
}

fn head_norm<B: Backend>(
    build: &mut Builder<B>,
    config: &AttentionConfig,
    of_queries: bool,
) -> Result<Option<Normalization<B>>> {
    let head_dim = config.heads.head_dim;
    let heads = if of_queries { config.heads.heads } else { config.heads.kv_heads };
    let [stem, source] = if of_queries { ["attn_q_norm", "q_norm"] } else { ["attn_k_norm", "k_norm"] };
    let norm = match config.norms {
        QkNorms::None => return Ok(None),
        QkNorms::Whole => build.norm_of_runs(stem, source, 1, heads * head_dim)?,
        QkNorms::EachHead | QkNorms::Constant(_) => build.norm_of_runs(stem, source, heads, head_dim)?,
    };
    if let QkNorms::Constant(gain) = config.norms {
        build.table.last().origin = Origin::Computed(vec![if of_queries { gain } else { 1.0 }; head_dim]);
    }
    Ok(Some(norm))
}

impl<B: Backend> Attention<B> {
    pub fn new(mut build: Builder<B>, config: &AttentionConfig) -> Result<Self> {
        let AttentionConfig { keys, scale, gates, norms, .. } = *config;
        let HeadShape { heads, head_dim, .. } = config.heads;
        debug_assert!(
            !config.interleaved || matches!(norms, QkNorms::None | QkNorms::Constant(_)),
            "the norms would have to be reordered too"
        );
        let width = build.outline.width;
        let has_keys = keys != KeySource::Borrowed;
        let has_values =
            has_keys && !matches!(keys, KeySource::NormalisedValues { keys_are_values: true, .. });
        let reads = build.table.stage_input();
        let writes = build.last_input();
        build.table.memories.push(Memory::Cache { heads: config.heads, window: config.window });

        let q = projection(&mut build, config, 0)?;
        let k = has_keys.then(|| projection(&mut build, config, 1)).transpose()?;
        let v = has_values.then(|| projection(&mut build, config, 2)).transpose()?;
        let q = HeadProjection {
            linear: q,
            norm: head_norm(&mut build, config, true)?,
            rotation: config.rope.as_ref().map(|rope| Rotation::of_queries(&build, rope)).transpose()?,
        };
        let of_keys = |linear| -> Result<_> {
            let rotation = config.rope.as_ref().map(|rope| Rotation::of_keys(&build, rope)).transpose()?;
            Ok(HeadProjection { linear, norm: head_norm(&mut build, config, false)?, rotation })
        };
        let k = k.map(of_keys).transpose()?;
        let gate = (gates == OutputGates::Projected)
            .then(|| build.linear("attn_gate", "gate_proj", [heads * head_dim, width], reads));
        let indexer =
            config.indexer.map(|indexer| BlockIndexer::new(build.within("indexer"), indexer, q.rope()));
        let attention = Self {
            q,
            k,
            v,
            gate: gate.transpose()?,
            output: build.linear("attn_output", "o_proj", [width, heads * head_dim], writes)?,
            keys,
            value_norm: matches!(keys, KeySource::NormalisedValues { .. }).then(|| build.norm_over(head_dim)),
            heads: config.heads,
            scale,
            gates,
            sinks: config
                .sinks
                .then(|| build.vector(SINKS, "sinks", &[heads], Origin::Copied))
                .transpose()?,
            indexer: indexer.transpose()?,
        };
        attention.declare_symmetries(&mut build, norms);
        Ok(attention)
    }

    /// The layers of keys and values, for [`KeySource::Projected`].
    fn projected(&self) -> Option<(&HeadProjection<B>, &Linear<B>)> {
        self.k.as_ref().zip(self.v.as_ref()).filter(|_| self.keys == KeySource::Projected)
    }

    /// Queries as they are before they are rotated, from their layer's output.
    fn unrotated_queries(&self, backend: &B, mut q: B::Buf) -> Result<B::Buf> {
        if self.gates == OutputGates::InQueries {
            q = backend.select_columns(&q, 0..self.heads.head_dim, 2 * self.heads.head_dim)?;
        }
        self.q.normalised(backend, q)
    }

    /// The output of the queries' layer, and the keys and values.
    fn project(
        &self,
        pass: &mut Pass<B>,
        x: &B::Buf,
        states: &[&mut State<B>],
    ) -> Flow<(B::Buf, KeysAndValues<B>)> {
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
        let keys = k.rotated(pass, k.normalised(backend, keys)?, states)?;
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
        let (q, own) = self.project(pass, x, states)?;
        let size = self.heads.head_dim;
        let gates = match (&self.gate, self.gates) {
            (Some(gate), _) => pass.project(x, [gate]).map(|[gates]| Some(gates))?,
            (None, OutputGates::InQueries) => Some(backend.select_columns(&q, size..2 * size, 2 * size)?),
            (None, _) => None,
        };
        let q = self.q.rotated(pass, self.unrotated_queries(backend, q)?, states)?;
        let selected = self.indexer.as_ref().map(|indexer| indexer.select(pass, x, states)).transpose()?;
        let mut caches: Few<_> = states.iter_mut().filter_map(|state| state.kv.as_mut()).collect();
        let softmax = Softmax { scale: self.scale, sinks: self.sinks.as_ref(), selected: selected.as_ref() };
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
