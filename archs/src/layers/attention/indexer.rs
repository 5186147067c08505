//! Qwen 4's indexer, which averages the keys of each block of tokens and picks the blocks that a token attends to.

use denforge_formats::Result;
use denforge_kernels::{Backend, Compressor, Rope};

use crate::layers::pool::{Pool, PoolShape};
use crate::layers::{Builder, Normalization};
use crate::pass::{Flow, Linear, Pass, State};
use crate::tensors::{Origin, Place, Role, SourceRows};

#[derive(Clone, Copy)]
pub struct BlockIndexerConfig {
    pub heads: usize,
    pub head_dim: usize,
    pub shape: PoolShape,
}

pub struct BlockIndexer<B: Backend> {
    queries: Linear<B>,
    key: Linear<B>,
    query_norm: Normalization<B>,
    rope: Rope,
    /// One row: all heads count alike.
    head_weights: B::Buf,
    pool: Pool<B>,
}

impl<B: Backend> BlockIndexer<B> {
    /// It rotates as attention's `rope` does.
    pub fn new(mut build: Builder<B>, config: BlockIndexerConfig, rope: Option<&Rope>) -> Result<Self> {
        let BlockIndexerConfig { heads, head_dim, shape } = config;
        let rows = [heads * head_dim, head_dim];
        let mut projection = |stem: &str, part: usize| -> Result<_> {
            let shape = [rows[part], build.outline.width];
            let linear = build.linear(stem, "index_qk_proj", shape, Role::Precise.at(Place::ReadsStream))?;
            build.table.last().origin = Origin::Rows(SourceRows::of_part(&rows, part));
            Ok(linear)
        };
        let queries = projection("indexer.q_proj", 0)?;
        let key = projection("indexer.k_proj", 1)?;
        let query_norm = build.norm_of_runs("indexer.q_norm", "q_layernorm", heads, head_dim)?;
        let key_norm = build.norm_of_runs("indexer.k_norm", "k_layernorm", 1, head_dim)?;
        let rope = rope.map_or(Rope::none(head_dim), |rope| Rope { head_dim, ..rope.clone() });
        let compressor = Compressor {
            ratio: shape.block,
            overlaps: false,
            position_bias: None,
            norm: Some(key_norm.weight),
            epsilon: build.outline.epsilon,
            rope: rope.clone(),
        };
        let pool = Pool::new(build.table, compressor, shape);
        Ok(Self {
            queries,
            key,
            query_norm,
            rope,
            head_weights: build.upload(&vec![1.0; heads], heads)?,
            pool,
        })
    }

    /// The positions that each token sees.
    pub fn select(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let Pass { backend, batch, .. } = *pass;
        let [queries, key] = pass.project(x, [&self.queries, &self.key])?;
        let mut queries = self.query_norm.apply(backend, &queries)?;
        backend.rope(&mut queries, &self.rope, batch)?;
        let mut weights = backend.zeros(batch.tokens.len(), backend.shape(&self.head_weights).1)?;
        backend.add(&mut weights, &self.head_weights, 1.0)?;
        self.pool.absorb(pass, [&key, &key], states)?;
        Ok(self.pool.select(pass, [&queries, &weights], states)?)
    }
}
