//! DeepSeek V4's attention: a window of recent keys, and entries for what lies before.

use denforge_formats::Result;
use denforge_kernels::{Backend, Rope, SharedAttention, SharedCache, padded};

use super::DeepSeek4;
use super::sizes::AttentionSizes;
use crate::layers::{Builder, Channels, IndexQueries, Normalization, Update};
use crate::pass::{Few, Flow, Linear, Memory, Pass, Stack, State};
use crate::tensors::{Origin, Role};

/// `Past` makes the entries, which are the first of a state, and chooses among them.
pub struct Attention<B: Backend, Past> {
    query_down: Linear<B>,
    query_norm: Normalization<B>,
    query_up: Linear<B>,
    normalises_queries: bool,
    key: Linear<B>,
    key_norm: Normalization<B>,
    attention: SharedAttention<B::Buf>,
    pub past: Past,
    output_down: Stack<B>,
    output_up: Linear<B>,
    /// Values are the rotated keys, so the output is rotated back.
    reverse_rope: Rope,
    rope: Rope,
}

/// What the maker of the entries needs to know of its layer.
#[derive(Clone, Copy)]
pub struct PastInputs<'a> {
    pub sizes: AttentionSizes,
    pub ratio: usize,
    pub rope: &'a Rope,
    reads_latent: Role,
}

impl PastInputs<'_> {
    pub fn index_rope(&self) -> Rope {
        Rope { head_dim: self.sizes.index_head_dim, ..self.rope.clone() }
    }

    pub fn index_queries<B: Backend>(&self, build: &mut Builder<B>) -> Result<IndexQueries<B>> {
        let AttentionSizes { index_heads, index_head_dim, query_rank, .. } = self.sizes;
        IndexQueries::new(build, [index_heads, index_head_dim], query_rank, self.reads_latent)
    }
}

/// The tokens' latent queries, and their rotated queries and keys.
pub struct Asked<B: Backend> {
    pub latent: B::Buf,
    queries: B::Buf,
    key: B::Buf,
}

impl<B: Backend, Past> Attention<B, Past> {
    pub fn new(
        mut build: Builder<B>,
        model: &DeepSeek4,
        layer: usize,
        past: impl FnOnce(&mut Builder<B>, PastInputs) -> Result<Past>,
    ) -> Result<Self> {
        let sizes = model.attention;
        let ratio = model.blocks[layer].ratio;
        let AttentionSizes { heads, head_dim, query_rank, window, output_groups: groups, .. } = sizes;
        let width = build.outline.width;
        let ranks = groups * sizes.output_rank;
        let rope = model.rotations.of_layer(ratio > 0, head_dim, sizes.rope_dim);
        let first = build.table.specs.len();
        let reads = build.table.stage_input();
        let reads_latent = build.table.new_input();
        let reads_heads = build.table.new_group();
        let writes = build.last_input();
        build.table.memories.push(Memory::Recent { rows: window, columns: padded(head_dim) });
        let attention = Self {
            query_down: build.linear("attn_q_a", "wq_a", [query_rank, width], reads)?,
            query_norm: build.norm_of_runs("attn_q_a_norm", "q_norm", 1, query_rank)?,
            query_up: build.linear("attn_q_b", "wq_b", [heads * head_dim, query_rank], reads_latent)?,
            normalises_queries: model.version.normalises_queries,
            key: build.linear("attn_kv", "wkv", [head_dim, width], reads)?,
            key_norm: build.norm_of_runs("attn_kv_a_norm", "kv_norm", 1, head_dim)?,
            attention: SharedAttention {
                window,
                ratio,
                scale: 1.0 / (head_dim as f32).sqrt(),
                sinks: build.vector("attn_sinks.weight", "attn_sink", &[heads], Origin::Copied)?,
            },
            past: past(&mut build, PastInputs { sizes, ratio, rope: &rope, reads_latent })?,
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
        let own = &build.table.specs[first..];
        let of_latent: Vec<&str> =
            own.iter().filter(|spec| spec.role == reads_latent).map(|spec| &*spec.name).collect();
        let latent = Channels::new(&attention.query_norm.name, &of_latent).unsmoothed();
        build.table.channels.push(latent);
        Ok(attention)
    }

    pub fn ask(&self, pass: &mut Pass<B>, x: &B::Buf) -> Flow<Asked<B>> {
        let Pass { backend, batch, .. } = *pass;
        let [latent, key] = pass.project(x, [&self.query_down, &self.key])?;
        let latent = self.query_norm.apply(backend, &latent)?;
        let mut key = self.key_norm.apply(backend, &key)?;
        let [mut queries] = pass.project(&latent, [&self.query_up])?;
        if self.normalises_queries {
            queries = backend.norm(&queries, None, self.key_norm.norm)?;
        }
        backend.rope(&mut queries, &self.rope, batch)?;
        backend.rope(&mut key, &self.rope, batch)?;
        Ok(Asked { latent, queries, key })
    }

    /// The states must have the batch's entries by now.
    pub fn answer(
        &self,
        pass: &mut Pass<B>,
        asked: &Asked<B>,
        selected: Option<&B::Buf>,
        states: &mut [&mut State<B>],
    ) -> Flow<Update<'_, B>> {
        let Pass { backend, batch, .. } = *pass;
        let mut caches: Few<_> = states
            .iter_mut()
            .map(|state| SharedCache { recent: state.recent.first_mut(), entries: state.entries.first() })
            .collect();
        let inputs = [&asked.queries, &asked.key];
        let mut mixed = backend.shared_attention(inputs, &self.attention, selected, batch, &mut caches)?;
        backend.rope(&mut mixed, &self.reverse_rope, batch)?;
        Ok(Update::Projection {
            input: pass.project_grouped(&mixed, &self.output_down)?,
            output: &self.output_up,
        })
    }
}
