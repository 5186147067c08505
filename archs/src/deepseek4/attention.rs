//! DeepSeek V4's attention: a window of recent keys, and compressed entries for what lies before.

use denforge_formats::Result;
use denforge_kernels::{Backend, Compressor, Indexer, Rope, SharedAttention, SharedCache, padded};

use super::DeepSeek4;
use super::blocks::SPARSE_RATIO;
use super::sizes::AttentionSizes;
use crate::layers::{Builder, LoadedLayer, Normalization, Update};
use crate::pass::{Few, Flow, Linear, Memory, Pass, Stack, State};
use crate::tensors::{Origin, Role};

/// A compressor's place among a state's entries. Its ring follows the window's among the recent rows.
const MAIN: usize = 0;
const INDEX: usize = 1;

struct Compression<B: Backend> {
    values: Linear<B>,
    gates: Linear<B>,
    compressor: Compressor<B::Buf>,
}

impl<B: Backend> Compression<B> {
    /// An entry is as wide as the heads of `rope`.
    fn new(mut build: Builder<B>, stem: &str, ratio: usize, rope: Rope) -> Result<Self> {
        let overlaps = ratio == SPARSE_RATIO;
        let groups = if overlaps { 2 } else { 1 };
        let entry = rope.head_dim;
        let rows = groups * entry;
        let shape = [rows, build.outline.width];
        build.table.memories.push(Memory::Compressed { ratio, groups, width: entry });
        let values = build.linear(&format!("{stem}_kv"), "wkv", shape, Role::Precise)?;
        let gates = build.linear(&format!("{stem}_gate"), "wgate", shape, Role::Precise)?;
        let biases = build.values(&format!("{stem}_ape.weight"), "ape", &[ratio, rows], Origin::Copied)?;
        let position_bias = build.upload(&biases, rows)?;
        let norm = build.norm_of_runs(&format!("{stem}_norm"), "norm", 1, entry)?.weight;
        let epsilon = build.outline.epsilon;
        Ok(Self {
            values,
            gates,
            compressor: Compressor { ratio, overlaps, position_bias, norm, epsilon, rope },
        })
    }

    fn absorb(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>], place: usize) -> Flow<()> {
        let Pass { backend, batch, .. } = *pass;
        for (run, state) in batch.runs().zip(states.iter_mut()) {
            backend.grow(&mut state.entries[place], (run.positions.end / self.compressor.ratio).max(1))?;
        }
        let [values, gates] = pass.project(x, [&self.values, &self.gates])?;
        let mut memories: Few<_> = states
            .iter_mut()
            .map(|state| [&mut state.recent[1 + place], &mut state.entries[place]])
            .collect();
        Ok(backend.compress([&values, &gates], &self.compressor, batch, &mut memories)?)
    }
}

/// Picks the entries that each token attends to.
struct Selector<B: Backend> {
    compression: Compression<B>,
    queries: Linear<B>,
    head_weights: Linear<B>,
    indexer: Indexer,
}

impl<B: Backend> Selector<B> {
    fn new(mut build: Builder<B>, sizes: AttentionSizes, rope: &Rope, reads_latent: Role) -> Result<Self> {
        let AttentionSizes { index_heads: heads, index_head_dim: head_dim, query_rank, .. } = sizes;
        let width = build.outline.width;
        let rope = Rope { head_dim, ..rope.clone() };
        Ok(Self {
            compression: Compression::new(
                build.within("compressor"),
                "indexer_compressor",
                SPARSE_RATIO,
                rope,
            )?,
            queries: build.linear(
                "indexer.attn_q_b",
                "wq_b",
                [heads * head_dim, query_rank],
                reads_latent,
            )?,
            head_weights: build.linear("indexer.proj", "weights_proj", [heads, width], Role::Precise)?,
            indexer: Indexer { ratio: SPARSE_RATIO, top_k: sizes.index_top_k },
        })
    }

    /// The paper scales the scores by a constant, which cannot change their order.
    fn select(
        &self,
        pass: &mut Pass<B>,
        x: &B::Buf,
        latent: &B::Buf,
        states: &mut [&mut State<B>],
    ) -> Flow<B::Buf> {
        self.compression.absorb(pass, x, states, INDEX)?;
        let [mut queries] = pass.project(latent, [&self.queries])?;
        let [weights] = pass.project(x, [&self.head_weights])?;
        pass.backend.rope(&mut queries, &self.compression.compressor.rope, pass.batch)?;
        let entries: Few<_> = states.iter().map(|state| &state.entries[INDEX]).collect();
        Ok(pass.backend.select_entries([&queries, &weights], self.indexer, pass.batch, &entries)?)
    }
}

pub struct Attention<B: Backend> {
    query_down: Linear<B>,
    query_norm: Normalization<B>,
    query_up: Linear<B>,
    key: Linear<B>,
    key_norm: Normalization<B>,
    attention: SharedAttention<B::Buf>,
    compression: Option<Compression<B>>,
    selector: Option<Selector<B>>,
    output_down: Stack<B>,
    output_up: Linear<B>,
    /// Values are the rotated keys, so the output is rotated back.
    reverse_rope: Rope,
    rope: Rope,
}

impl<B: Backend> Attention<B> {
    pub fn new(mut build: Builder<B>, model: &DeepSeek4, ratio: usize) -> Result<Self> {
        let sizes = model.attention;
        let AttentionSizes { heads, head_dim, query_rank, window, output_groups: groups, .. } = sizes;
        let width = build.outline.width;
        let ranks = groups * sizes.output_rank;
        let rope = model.rotations.of_layer(ratio > 0, head_dim, sizes.rope_dim);
        let first = build.table.specs.len();
        let reads = build.table.stage_input();
        let reads_latent = build.table.new_input();
        let reads_heads = build.table.new_group();
        let writes = build.table.new_input();
        build.table.memories.push(Memory::Recent { rows: window, columns: padded(head_dim) });
        let attention = Self {
            query_down: build.linear("attn_q_a", "wq_a", [query_rank, width], reads)?,
            query_norm: build.norm_of_runs("attn_q_a_norm", "q_norm", 1, query_rank)?,
            query_up: build.linear("attn_q_b", "wq_b", [heads * head_dim, query_rank], reads_latent)?,
            key: build.linear("attn_kv", "wkv", [head_dim, width], reads)?,
            key_norm: build.norm_of_runs("attn_kv_a_norm", "kv_norm", 1, head_dim)?,
            attention: SharedAttention {
                window,
                ratio,
                scale: 1.0 / (head_dim as f32).sqrt(),
                sinks: build.vector("attn_sinks.weight", "attn_sink", &[heads], Origin::Copied)?,
            },
            compression: (ratio > 0)
                .then(|| Compression::new(build.within("compressor"), "attn_compressor", ratio, rope.clone()))
                .transpose()?,
            selector: (ratio == SPARSE_RATIO)
                .then(|| Selector::new(build.within("indexer"), sizes, &rope, reads_latent))
                .transpose()?,
            output_down: build.grouped(
                "attn_output_a",
                "wo_a",
                [ranks, heads * head_dim / groups],
                groups,
                reads_heads,
            )?,
            output_up: build.linear("attn_output_b", "wo_b", [width, ranks], writes)?,
            reverse_rope: rope.reversed(),
            rope,
        };
        // llama.cpp fails to load a file in which any of these has a tensor scale.
        build.table.specs[first..].iter_mut().for_each(|spec| spec.takes_scale = false);
        Ok(attention)
    }
}

impl<B: Backend> LoadedLayer<B> for Attention<B> {
    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let Pass { backend, batch, .. } = *pass;
        let [latent, key] = pass.project(x, [&self.query_down, &self.key])?;
        let latent = self.query_norm.apply(backend, &latent)?;
        let mut key = self.key_norm.apply(backend, &key)?;
        let [mut queries] = pass.project(&latent, [&self.query_up])?;
        queries = backend.norm(&queries, None, self.key_norm.norm)?;
        backend.rope(&mut queries, &self.rope, batch)?;
        backend.rope(&mut key, &self.rope, batch)?;

        if let Some(compression) = &self.compression {
            compression.absorb(pass, x, states, MAIN)?;
        }
        let selected =
            self.selector.as_ref().map(|selector| selector.select(pass, x, &latent, states)).transpose()?;
        let mut caches: Few<_> = states
            .iter_mut()
            .map(|state| SharedCache { recent: &mut state.recent[0], entries: state.entries.get(MAIN) })
            .collect();
        let inputs = [&queries, &key];
        let mut mixed =
            backend.shared_attention(inputs, &self.attention, selected.as_ref(), batch, &mut caches)?;
        backend.rope(&mut mixed, &self.reverse_rope, batch)?;
        Ok(Update::Projection {
            input: pass.project_grouped(&mixed, &self.output_down)?,
            output: &self.output_up,
        })
    }
}
