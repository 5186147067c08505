//! Multi-head latent attention. The cache holds one latent row for each token, which serves every head as
//! both key and value: a head's key matrix is applied to its query, and its value matrix to its output.

use denforge_formats::Result;
use denforge_kernels::{Backend, Rope, SharedAttention, SharedCache};

use super::heads::join_heads;
use super::indexer::{IndexerConfig, TokenIndexer};
use super::{Builder, Channels, LoadedLayer, Normalization, Update};
use crate::pass::{Few, Flow, Linear, Memory, Pass, Stack, State};
use crate::tensors::HeadRows;

#[derive(Clone)]
pub struct LatentConfig {
    pub heads: usize,
    /// Without one, the queries come straight from the input.
    pub query_rank: Option<usize>,
    pub latent_rank: usize,
    /// The values of a head's query and key that are not rotated.
    pub plain_dim: usize,
    pub value_dim: usize,
    /// Its head is a whole row of the cache: the latent, and then the rotated values.
    pub rope: Rope,
    /// Multiplies the scores.
    pub scale: f32,
    pub selection: Selection,
    /// Whether llama.cpp applies a tensor scale to its last matrix.
    pub output_takes_scale: bool,
}

/// The positions that a token attends to.
#[derive(Clone, Copy)]
pub enum Selection {
    All,
    /// Only with a query rank.
    Own(IndexerConfig),
    /// Those that the last layer with an indexer chose.
    Borrowed,
}

pub struct LatentAttention<B: Backend> {
    config: LatentConfig,
    query_down: Option<(Linear<B>, Normalization<B>)>,
    query: Linear<B>,
    latent: Linear<B>,
    latent_norm: Normalization<B>,
    indexer: Option<TokenIndexer<B>>,
    keys: Stack<B>,
    values: Stack<B>,
    output: Linear<B>,
    attention: SharedAttention<B::Buf>,
}

impl<B: Backend> LatentAttention<B> {
    pub fn new(mut build: Builder<B>, config: &LatentConfig) -> Result<Self> {
        let LatentConfig { heads, latent_rank, plain_dim, value_dim, ref rope, scale, .. } = *config;
        let width = build.outline.width;
        let query_rows = heads * (plain_dim + rope.head_dim - latent_rank);
        let reads = build.table.stage_input();
        build.table.memories.push(Memory::Entries { ratio: 1, width: rope.head_dim });

        let mut query_down = None;
        let mut indexer = None;
        let query = match config.query_rank {
            None => build.unscaled("attn_q", "q_proj", [query_rows, width], reads)?,
            Some(rank) => {
                let down = build.unscaled("attn_q_a", "q_a_proj", [rank, width], reads)?;
                query_down = Some((down, build.norm_of_runs("attn_q_a_norm", "q_a_layernorm", 1, rank)?));
                let role = build.table.new_input();
                let query = build.unscaled("attn_q_b", "q_b_proj", [query_rows, rank], role)?;
                if let Selection::Own(config) = config.selection {
                    indexer = Some(TokenIndexer::new(build.within("indexer"), config, rope, rank, role)?);
                }
                query
            }
        };
        let latent = build.unscaled("attn_kv_a_mqa", "kv_a_proj_with_mqa", [rope.head_dim, width], reads)?;
        let latent_norm = build.norm_of_runs("attn_kv_a_norm", "kv_a_layernorm", 1, latent_rank)?;
        let per_head = plain_dim + value_dim;
        let key_rows = HeadRows { per_head, own: 0..plain_dim, is_transposed: true };
        let value_rows = HeadRows { per_head, own: plain_dim..per_head, is_transposed: false };
        let keys = build.head_stack("attn_k_b", "kv_b_proj", [heads, latent_rank, plain_dim], key_rows)?;
        let values =
            build.head_stack("attn_v_b", "kv_b_proj", [heads, value_dim, latent_rank], value_rows)?;
        let writes = build.last_input();
        let output = build.linear("attn_output", "o_proj", [width, heads * value_dim], writes)?;
        build.table.last().takes_scale &= config.output_takes_scale;
        // So low a sink takes no weight.
        let sinks = build.upload(&vec![-1e30; heads], heads)?;
        let attention = SharedAttention { window: 0, ratio: 1, scale, sinks };
        let config = config.clone();
        let layer =
            Self { config, query_down, query, latent, latent_norm, indexer, keys, values, output, attention };
        build.table.channels.extend(layer.latent_channels());
        Ok(layer)
    }

    /// Those of the latent keys and values, and of the latent queries.
    fn latent_channels(&self) -> impl Iterator<Item = Channels> {
        let row_readers = vec![self.keys.name.clone()];
        let cached = Channels { row_readers, ..Channels::new(&self.latent_norm.name, &[&self.values.name]) };
        let mut readers = vec![&*self.query.name];
        readers.extend(self.indexer.as_ref().map(TokenIndexer::latent_reader));
        let queries = self.query_down.as_ref().map(|(_, norm)| Channels::new(&norm.name, &readers));
        [cached].into_iter().chain(queries).map(Channels::unsmoothed)
    }

    /// Takes the output of the latent projection.
    fn cache_row(&self, pass: &Pass<B>, projected: &B::Buf) -> Result<B::Buf> {
        let LatentConfig { latent_rank, ref rope, .. } = self.config;
        let backend = pass.backend;
        if rope.frequencies.is_empty() {
            return self.latent_norm.apply(backend, projected);
        }
        let latent = backend.select_columns(projected, 0..latent_rank, rope.head_dim)?;
        let rotated = backend.select_columns(projected, latent_rank..rope.head_dim, rope.head_dim)?;
        let mut row = backend.join_columns(&[&self.latent_norm.apply(backend, &latent)?, &rotated])?;
        backend.rope(&mut row, rope, pass.batch).map(|()| row)
    }

    /// Turns each head's query into one for the cache's rows.
    fn absorbed(&self, pass: &mut Pass<B>, queries: &B::Buf) -> Flow<B::Buf> {
        let LatentConfig { heads, plain_dim, ref rope, .. } = self.config;
        let backend = pass.backend;
        if rope.frequencies.is_empty() {
            return pass.project_grouped(queries, &self.keys);
        }
        let head_dim = backend.shape(queries).1 / heads;
        let plain = backend.select_columns(queries, 0..plain_dim, head_dim)?;
        let rotated = backend.select_columns(queries, plain_dim..head_dim, head_dim)?;
        let mut absorbed = join_heads(backend, pass.project_grouped(&plain, &self.keys)?, rotated, heads)?;
        backend.rope(&mut absorbed, rope, pass.batch)?;
        Ok(absorbed)
    }
}

impl<B: Backend> LoadedLayer<B> for LatentAttention<B> {
    fn is_smoothed(&self) -> bool {
        false
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let Pass { backend, batch, .. } = *pass;
        let first = self.query_down.as_ref().map_or(&self.query, |(down, _)| down);
        let [mut queries, projected] = pass.project(x, [first, &self.latent])?;
        if let Some((_, norm)) = &self.query_down {
            let latent = norm.apply(backend, &queries)?;
            [queries] = pass.project(&latent, [&self.query])?;
            if let Some(indexer) = &self.indexer {
                pass.selected = Some(indexer.select(pass, x, &latent, states)?);
            }
        }
        let queries = self.absorbed(pass, &queries)?;
        let row = self.cache_row(pass, &projected)?;
        State::store_entries(states, 0, 1, pass, &row)?;

        let mut caches: Few<_> =
            states.iter().map(|state| SharedCache { recent: None, entries: state.entries.first() }).collect();
        let mixed = backend.shared_attention(
            [&queries, &row],
            &self.attention,
            pass.selected.as_ref().filter(|_| !matches!(self.config.selection, Selection::All)),
            batch,
            &mut caches,
        )?;
        let latents =
            backend.select_columns(&mixed, 0..self.config.latent_rank, self.config.rope.head_dim)?;
        Ok(Update::Projection { input: pass.project_grouped(&latents, &self.values)?, output: &self.output })
    }
}
