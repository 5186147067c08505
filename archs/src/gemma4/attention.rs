//! Gemma 4's attention. Queries, keys and values are all normalised, and scores are not scaled.

use denforge_formats::Result;
use denforge_kernels::{Backend, HeadShape, Rope};

use super::{Gemma4, Kind, stream};
use crate::blocks::{Linear, Normalization, attend, cache};
use crate::loader::Loader;
use crate::{Flow, Pass, Stage, State};

pub struct Attention<B: Backend> {
    width: usize,
    heads: HeadShape,
    window: Option<usize>,
    rope: Rope,
    norm: Normalization<B>,
    q: Linear<B>,
    q_norm: Normalization<B>,
    keys: Keys<B>,
    /// Whether later layers take this one's keys and values.
    lends: bool,
    output: Linear<B>,
    output_norm: Normalization<B>,
}

enum Keys<B: Backend> {
    /// With no `v`, `k` gives the values too.
    Own { k: Linear<B>, k_norm: Normalization<B>, v: Option<Linear<B>> },
    /// They start at this column of the stream. The layer still caches them itself.
    Borrowed { first: usize },
}

impl<B: Backend> Attention<B> {
    pub fn load(model: &Gemma4, load: &Loader<B>, layer: usize) -> Result<Self> {
        let (&Kind { heads, ref rope, window, keys_are_values }, epsilon) =
            (model.kind(layer), model.epsilon);
        let keys = match model.lender(layer).filter(|_| layer >= model.first_sharer) {
            Some(lender) => Keys::Borrowed { first: stream::width_before(model, lender) },
            None => Keys::Own {
                k: load.linear("attn_k")?,
                k_norm: load.repeated_norm("attn_k_norm", heads.kv_heads, epsilon)?,
                v: (!keys_are_values).then(|| load.linear("attn_v")).transpose()?,
            },
        };
        Ok(Self {
            width: model.width,
            heads,
            window,
            rope: rope.load(load.source)?,
            norm: load.rms_norm("attn_norm", epsilon)?,
            q: load.linear("attn_q")?,
            q_norm: load.repeated_norm("attn_q_norm", heads.heads, epsilon)?,
            keys,
            lends: stream::lends(model, layer),
            output: load.linear("attn_output")?,
            output_norm: load.rms_norm("post_attention_norm", epsilon)?,
        })
    }

    /// Queries as projected, and keys and values ready for the cache.
    fn project(&self, pass: &mut Pass<B>, stream: &B::Buf, x: &B::Buf) -> Flow<[B::Buf; 3]> {
        let backend = pass.backend;
        match &self.keys {
            &Keys::Borrowed { first } => {
                let width = self.heads.kv_heads * self.heads.head_dim;
                let [k, v] =
                    [first, first + width].map(|first| stream::read(backend, stream, first..first + width));
                let [q] = pass.project(x, [&self.q])?;
                Ok([q, k?, v?])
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
    fn state(&self, backend: &B, planned: usize) -> Result<State<B>> {
        cache(backend, self.heads, self.window, planned)
    }

    fn forward(&self, pass: &mut Pass<B>, stream: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        let mut x = stream::read(backend, &stream, 0..self.width)?;
        let [q, k, v] = self.project(pass, &stream, &self.norm.apply(backend, &x)?)?;
        let mut q = self.q_norm.apply(backend, &q)?;
        backend.rope(&mut q, &self.rope, pass.batch)?;
        let mixed = attend(pass, [&q, &k, &v], 1.0, states)?;
        let [update] = pass.project(&mixed, [&self.output])?;
        backend.add(&mut x, &self.output_norm.apply(backend, &update)?, 1.0)?;
        let lent = [&k, &v];
        Ok(stream::updated(backend, &stream, x, if self.lends { &lent } else { &[] })?)
    }
}
