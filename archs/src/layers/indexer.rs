//! The lightning indexer, which picks the entries that each token attends to.

use denforge_formats::Result;
use denforge_kernels::{Backend, Compressor, Indexer, Norm, Pairing, Rope};

use super::Builder;
use super::heads::join_heads;
use super::pool::{Pool, PoolShape};
use crate::pass::{Few, Flow, Linear, Memory, Pass, State};
use crate::tensors::{Origin, Place, Role};

#[derive(Clone, Copy)]
pub struct IndexerConfig {
    pub heads: usize,
    pub head_dim: usize,
    pub top_k: usize,
    /// Of the values that start each head.
    pub pairing: Pairing,
    /// Set if it pools its keys, and so keeps whole blocks.
    pub pool: Option<PoolShape>,
}

impl IndexerConfig {
    /// The width of a token's row of positions.
    pub fn most_positions(self) -> usize {
        self.top_k + self.pool.map_or(0, |pool| pool.block - 1)
    }
}

/// A query and a weight for each head. The papers scale the scores by a constant, which cannot change their order.
pub struct IndexQueries<B: Backend> {
    queries: Linear<B>,
    head_weights: Linear<B>,
}

impl<B: Backend> IndexQueries<B> {
    /// The queries come from attention's latent query, which has this rank and this role.
    pub fn new(
        build: &mut Builder<B>,
        [heads, head_dim]: [usize; 2],
        rank: usize,
        role: Role,
    ) -> Result<Self> {
        let width = build.outline.width;
        Ok(Self {
            queries: build.unscaled("indexer.attn_q_b", "wq_b", [heads * head_dim, rank], role)?,
            head_weights: build.linear(
                "indexer.proj",
                "weights_proj",
                [heads, width],
                Role::Precise.at(Place::ReadsStream),
            )?,
        })
    }

    /// The queries, not yet rotated, and the weights.
    pub fn project(&self, pass: &mut Pass<B>, x: &B::Buf, latent: &B::Buf) -> Flow<[B::Buf; 2]> {
        let [queries] = pass.project(latent, [&self.queries])?;
        let [weights] = pass.project(x, [&self.head_weights])?;
        Ok([queries, weights])
    }
}

/// DeepSeek V3.2's, which makes a key of every token.
pub(super) struct TokenIndexer<B: Backend> {
    queries: IndexQueries<B>,
    key: Linear<B>,
    norm_weight: B::Buf,
    norm_bias: B::Buf,
    rope: Rope,
    keys: Keys<B>,
}

enum Keys<B: Backend> {
    /// With their place among a state's entries.
    Apart { indexer: Indexer, place: usize },
    /// Each channel is pooled under a softmax of the gates.
    Pooled { gates: Linear<B>, pool: Pool<B> },
}

impl<B: Backend> Keys<B> {
    fn new(build: &mut Builder<B>, config: IndexerConfig) -> Result<Self> {
        let IndexerConfig { head_dim, top_k, .. } = config;
        let Some(shape) = config.pool else {
            let place = build.table.remember(Memory::Entries { ratio: 1, width: head_dim });
            return Ok(Self::Apart { indexer: Indexer { ratio: 1, top_k, run: None }, place });
        };
        let reads = Role::Float.at(Place::ReadsStream);
        let rows = [head_dim, build.outline.width];
        let gates =
            build.matrix("indexer_compressor_gate.weight", "index_kpool_compress_gate", rows, reads)?;
        let biases = [shape.block, head_dim];
        let biases = build.values(
            "indexer_compressor_ape.weight",
            "index_kpool_compress_ape",
            &biases,
            Origin::Copied,
        )?;
        let compressor = Compressor {
            ratio: shape.block,
            overlaps: false,
            position_bias: Some(build.upload(&biases, head_dim)?),
            norm: None,
            epsilon: 0.0,
            rope: Rope::none(head_dim),
        };
        Ok(Self::Pooled { gates, pool: Pool::new(build.table, compressor, shape) })
    }
}

impl<B: Backend> TokenIndexer<B> {
    pub fn new(
        mut build: Builder<B>,
        config: IndexerConfig,
        rope: &Rope,
        rank: usize,
        role: Role,
    ) -> Result<Self> {
        let IndexerConfig { heads, head_dim, pairing, .. } = config;
        let width = build.outline.width;
        Ok(Self {
            queries: IndexQueries::new(&mut build, [heads, head_dim], rank, role)?,
            key: build.linear(
                "indexer.attn_k",
                "wk",
                [head_dim, width],
                Role::Precise.at(Place::ReadsStream),
            )?,
            norm_weight: build.vector(
                "indexer.k_norm.weight",
                "k_norm.weight",
                &[head_dim],
                Origin::Copied,
            )?,
            norm_bias: build.vector("indexer.k_norm.bias", "k_norm.bias", &[head_dim], Origin::Copied)?,
            rope: Rope { head_dim, pairing, ..rope.clone() },
            keys: Keys::new(&mut build, config)?,
        })
    }

    /// The weight that reads attention's latent query.
    pub fn latent_reader(&self) -> &str {
        &self.queries.queries.name
    }

    fn rotated(&self, pass: &Pass<B>, mut x: B::Buf) -> Result<B::Buf> {
        let Rope { head_dim, pairing, ref frequencies, .. } = self.rope;
        let backend = pass.backend;
        let rotated = 2 * frequencies.len();
        if rotated == 0 {
            return Ok(x);
        }
        // Adjacent pairs turn at a head's end. Moving them there in queries and keys alike changes no score.
        if pairing == Pairing::Adjacent && rotated < head_dim {
            let front = backend.select_columns(&x, 0..rotated, head_dim)?;
            let back = backend.select_columns(&x, rotated..head_dim, head_dim)?;
            x = join_heads(backend, back, front, backend.shape(&x).1 / head_dim)?;
        }
        backend.rope(&mut x, &self.rope, pass.batch).map(|()| x)
    }

    pub fn select(
        &self,
        pass: &mut Pass<B>,
        x: &B::Buf,
        latent: &B::Buf,
        states: &mut [&mut State<B>],
    ) -> Flow<B::Buf> {
        let Pass { backend, batch, .. } = *pass;
        let [key] = pass.project(x, [&self.key])?;
        let norm = Norm { width: self.rope.head_dim, epsilon: 1e-6, centred: true };
        let mut key = backend.norm(&key, Some(&self.norm_weight), norm)?;
        backend.add(&mut key, &self.norm_bias, 1.0)?;
        let key = self.rotated(pass, key)?;
        let [queries, weights] = self.queries.project(pass, x, latent)?;
        let queries = self.rotated(pass, queries)?;
        match &self.keys {
            Keys::Apart { indexer, place } => {
                State::store_entries(states, *place, 1, pass, &key)?;
                let keys: Few<_> = states.iter().map(|state| &state.entries[*place]).collect();
                Ok(backend.select_entries([&queries, &weights], *indexer, None, batch, &keys)?)
            }
            Keys::Pooled { gates, pool } => {
                let [gates] = pass.project(x, [gates])?;
                pool.absorb(pass, [&key, &gates], states)?;
                Ok(pool.select(pass, [&queries, &weights], states)?)
            }
        }
    }
}
