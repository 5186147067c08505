//! DeepSeek V4's attention: a window of recent keys, and compressed entries for what lies before.

use denforge_formats::Result;
use denforge_kernels::{Backend, Compressor, Indexer, Norm, Rope, SharedAttention, SharedCache, padded};

use super::{DeepSeek4, SPARSE_RATIO};
use crate::blocks::{Linear, Normalization, Stack};
use crate::loader::Loader;
use crate::rope::RopeConfig;
use crate::{Few, Flow, Pass, Stage, State};

/// A compressor's place among a state's entries. Its ring follows the window's among the recent rows.
const MAIN: usize = 0;
const INDEX: usize = 1;

struct Compression<B: Backend> {
    values: Linear<B>,
    gates: Linear<B>,
    compressor: Compressor<B::Buf>,
}

impl<B: Backend> Compression<B> {
    fn load(model: &DeepSeek4, load: &Loader<B>, stem: &str, ratio: usize, rope: Rope) -> Result<Self> {
        let bias = load.values(&format!("{stem}_ape.weight"))?;
        Ok(Self {
            values: load.linear(&format!("{stem}_kv"))?,
            gates: load.linear(&format!("{stem}_gate"))?,
            compressor: Compressor {
                ratio,
                overlaps: ratio == SPARSE_RATIO,
                position_bias: load.backend.upload(&bias, bias.len() / ratio)?,
                norm: load.vector(&format!("{stem}_norm.weight"))?,
                epsilon: model.epsilon,
                rope,
            },
        })
    }

    fn absorb(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>], place: usize) -> Flow<()> {
        let (backend, batch) = (pass.backend, pass.batch);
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
    /// The paper scales the scores by a constant, which cannot change their order.
    fn select(
        &self,
        pass: &mut Pass<B>,
        x: &B::Buf,
        latent: &B::Buf,
        states: &mut [&mut State<B>],
    ) -> Flow<B::Buf> {
        self.compression.absorb(pass, x, states, INDEX)?;
        let ([mut queries], [weights]) =
            (pass.project(latent, [&self.queries])?, pass.project(x, [&self.head_weights])?);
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
    rope: Rope,
    /// Values are the rotated keys, so the output is rotated back.
    reverse_rope: Rope,
    compression: Option<Compression<B>>,
    selector: Option<Selector<B>>,
    attention: SharedAttention<B::Buf>,
    output_down: Stack<B>,
    output_up: Linear<B>,
}

impl<B: Backend> Attention<B> {
    pub fn load(model: &DeepSeek4, load: &Loader<B>, ratio: usize) -> Result<Self> {
        let (base, yarn) =
            if ratio == 0 { (model.rope_base, None) } else { (model.compressed_rope_base, model.yarn) };
        let yarn = yarn.map(|yarn| (yarn.factor, yarn.original_context, yarn.ramp));
        let rope = RopeConfig::trailing(model.head_dim, model.rope_dim, base, yarn);
        let selector = || -> Result<_> {
            let rope = Rope { head_dim: model.index_head_dim, ..rope.clone() };
            Ok(Selector {
                compression: Compression::load(model, load, "indexer_compressor", ratio, rope)?,
                queries: load.linear("indexer.attn_q_b")?,
                head_weights: load.linear("indexer.proj")?,
                indexer: Indexer { ratio, top_k: model.index_top_k },
            })
        };
        Ok(Self {
            query_down: load.linear("attn_q_a")?,
            query_norm: load.rms_norm("attn_q_a_norm", model.epsilon)?,
            query_up: load.linear("attn_q_b")?,
            key: load.linear("attn_kv")?,
            key_norm: load.rms_norm("attn_kv_a_norm", model.epsilon)?,
            compression: (ratio > 0)
                .then(|| Compression::load(model, load, "attn_compressor", ratio, rope.clone()))
                .transpose()?,
            selector: (ratio == SPARSE_RATIO).then(selector).transpose()?,
            reverse_rope: rope.reversed(),
            rope,
            attention: SharedAttention {
                window: model.window,
                ratio,
                scale: 1.0 / (model.head_dim as f32).sqrt(),
                sinks: load.vector("attn_sinks.weight")?,
            },
            output_down: load.grouped("attn_output_a", model.output_groups)?,
            output_up: load.linear("attn_output_b")?,
        })
    }
}

impl<B: Backend> Stage<B> for Attention<B> {
    fn state(&self, backend: &B, planned: usize) -> Result<State<B>> {
        let mut state = State::default();
        state.recent.push(backend.zeros(self.attention.window, padded(self.rope.head_dim))?);
        for Compression { compressor, .. } in
            self.compression.iter().chain(self.selector.iter().map(|selector| &selector.compression))
        {
            let (rows, columns) = compressor.ring_shape();
            state.recent.push(backend.zeros(rows, columns)?);
            state.entries.push(
                backend.reserved((planned / compressor.ratio).max(1), padded(compressor.rope.head_dim))?,
            );
        }
        Ok(state)
    }

    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (backend, batch) = (pass.backend, pass.batch);
        let [latent, key] = pass.project(&x, [&self.query_down, &self.key])?;
        let (latent, mut key) =
            (self.query_norm.apply(backend, &latent)?, self.key_norm.apply(backend, &key)?);
        let head_norm: Norm = self.key_norm.norm;
        let mut queries = pass
            .project(&latent, [&self.query_up])
            .and_then(|[queries]| Ok(backend.norm(&queries, None, head_norm)?))?;
        backend.rope(&mut queries, &self.rope, batch)?;
        backend.rope(&mut key, &self.rope, batch)?;

        if let Some(compression) = &self.compression {
            compression.absorb(pass, &x, states, MAIN)?;
        }
        let selected =
            self.selector.as_ref().map(|selector| selector.select(pass, &x, &latent, states)).transpose()?;
        let mut caches: Few<_> = states
            .iter_mut()
            .map(|state| SharedCache { recent: &mut state.recent[0], entries: state.entries.get(MAIN) })
            .collect();
        let mut mixed = backend.shared_attention(
            [&queries, &key],
            &self.attention,
            selected.as_ref(),
            batch,
            &mut caches,
        )?;
        backend.rope(&mut mixed, &self.reverse_rope, batch)?;

        let ranks = pass.project_grouped(&mixed, &self.output_down)?;
        pass.project(&ranks, [&self.output_up]).map(|[y]| y)
    }
}
