//! Gemma 4's attention. Queries, keys and values are all normalised, and scores are not scaled.

use std::ops::Range;

use denforge_formats::Result;
use denforge_kernels::{Backend, HeadShape, Rope};

use super::{Gemma4, stream};
use crate::layers::{Builder, Channels, Normalization, caches_of};
use crate::pass::{Flow, Linear, Memory, Pass, Stage, State};

pub struct Attention<B: Backend> {
    norm: Normalization<B>,
    q: Linear<B>,
    q_norm: Normalization<B>,
    keys: Keys<B>,
    output: Linear<B>,
    output_norm: Normalization<B>,
    rope: Rope,
    /// Whether later layers take this one's keys and values.
    lends: bool,
}

enum Keys<B: Backend> {
    /// With no `v`, `k` gives the values too.
    Own { k: Linear<B>, k_norm: Normalization<B>, v: Option<Linear<B>> },
    /// Columns of the stream. The layer still caches them itself.
    Borrowed { k: Range<usize>, v: Range<usize> },
}

impl<B: Backend> Keys<B> {
    fn new(mut build: Builder<B>, model: &Gemma4, layer: usize) -> Result<Self> {
        let kind = model.kind(layer);
        let rows = kind.key_width();
        if let Some(lender) = model.lender(layer).filter(|_| layer >= model.first_sharer) {
            let first = stream::width_before(model, lender);
            return Ok(Self::Borrowed { k: first..first + rows, v: first + rows..first + 2 * rows });
        }
        let shape = [rows, model.width];
        let reads = build.table.stage_input();
        Ok(Self::Own {
            k: build.linear("attn_k", "k_proj", shape, reads)?,
            k_norm: build.norm_of_runs("attn_k_norm", "k_norm", kind.heads.kv_heads, kind.heads.head_dim)?,
            v: (!kind.keys_are_values).then(|| build.linear("attn_v", "v_proj", shape, reads)).transpose()?,
        })
    }
}

impl<B: Backend> Attention<B> {
    pub fn new(build: &mut Builder<B>, model: &Gemma4, layer: usize) -> Result<Self> {
        let kind = model.kind(layer);
        let HeadShape { heads, head_dim, .. } = kind.heads;
        let width = model.width;
        let reads = build.table.stage_input();
        let writes = build.last_input();
        let window = model.slides[layer].then_some(model.window);
        build.table.memories.push(Memory::Cache { heads: kind.heads, window });
        let attention = Self {
            norm: build.norm("attn_norm", "input_layernorm")?,
            q: build.linear("attn_q", "self_attn.q_proj", [heads * head_dim, width], reads)?,
            q_norm: build.norm_of_runs("attn_q_norm", "self_attn.q_norm", heads, head_dim)?,
            keys: Keys::new(build.within("self_attn"), model, layer)?,
            output: build.linear("attn_output", "self_attn.o_proj", [width, heads * head_dim], writes)?,
            output_norm: build.norm("post_attention_norm", "post_attention_layernorm")?,
            rope: build.rope(&kind.rope)?,
            lends: stream::lends(model, layer),
        };
        build.table.channels.push(attention.channels());
        Ok(attention)
    }

    /// Values are normalised, so only the stage's input can be rescaled.
    fn channels(&self) -> Channels {
        let mut readers = vec![&*self.q.name];
        if let Keys::Own { k, v, .. } = &self.keys {
            readers.extend([k].into_iter().chain(v).map(|layer| &*layer.name));
        }
        Channels::new(&self.norm.name, &readers)
    }

    /// Queries as projected, and keys and values ready for the cache.
    fn project(&self, pass: &mut Pass<B>, stream: &B::Buf, x: &B::Buf) -> Flow<[B::Buf; 3]> {
        let backend = pass.backend;
        match &self.keys {
            Keys::Borrowed { k, v } => {
                let k = stream::read(backend, stream, k.clone())?;
                let v = stream::read(backend, stream, v.clone())?;
                let [q] = pass.project(x, [&self.q])?;
                Ok([q, k, v])
            }
            Keys::Own { k, k_norm, v } => {
                let (q, k, v) = match v {
                    Some(v) => pass.project(x, [&self.q, k, v]).map(|[q, k, v]| (q, k, Some(v)))?,
                    None => pass.project(x, [&self.q, k]).map(|[q, k]| (q, k, None))?,
                };
                let v = backend.norm(v.as_ref().unwrap_or(&k), None, k_norm.norm)?;
                let mut k = k_norm.apply(backend, &k)?;
                backend.rope(&mut k, &self.rope, pass.batch)?;
                Ok([q, k, v])
            }
        }
    }
}

impl<B: Backend> Stage<B> for Attention<B> {
    fn forward(&self, pass: &mut Pass<B>, stream: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let Pass { backend, batch, .. } = *pass;
        let mut x = stream::read(backend, &stream, 0..self.norm.norm.width)?;
        let [q, k, v] = self.project(pass, &stream, &self.norm.apply(backend, &x)?)?;
        let mut q = self.q_norm.apply(backend, &q)?;
        backend.rope(&mut q, &self.rope, batch)?;
        let mixed = backend.attention([&q, &k, &v], 1.0, batch, &mut caches_of(states))?;
        let [update] = pass.project(&mixed, [&self.output])?;
        backend.add(&mut x, &self.output_norm.apply(backend, &update)?, 1.0)?;
        let lent = [&k, &v];
        Ok(stream::updated(backend, &stream, x, if self.lends { &lent } else { &[] })?)
    }
}
