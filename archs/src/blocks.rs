//! Layers and stages that architectures share.

use denforge_formats::Result;
use denforge_kernels::{Backend, HeadShape, Norm, Rope, Router};

use crate::{Few, Flow, Pass, Stage, State};

pub struct Linear<B: Backend> {
    pub name: String,
    pub weight: B::Matrix,
    pub bias: Option<B::Buf>,
}

pub struct Stack<B: Backend> {
    pub name: String,
    pub weights: B::Stack,
}

pub struct Normalization<B: Backend> {
    pub weight: B::Buf,
    pub norm: Norm,
}

impl<B: Backend> Normalization<B> {
    pub fn apply(&self, backend: &B, x: &B::Buf) -> Result<B::Buf> {
        backend.norm(x, Some(&self.weight), self.norm)
    }
}

/// Grouped-query attention over a cache of keys and values.
pub struct Attention<B: Backend> {
    pub q: Linear<B>,
    pub k: Linear<B>,
    pub v: Linear<B>,
    pub output: Linear<B>,
    pub heads: HeadShape,
    pub rope: Option<Rope>,
    pub window: Option<usize>,
}

impl<B: Backend> Attention<B> {
    pub fn state(&self, backend: &B, planned: usize) -> Result<State<B>> {
        let kv = Some(backend.kv_cache(self.heads, self.window, planned)?);
        Ok(State { kv, windowed: self.window.is_some(), ..State::default() })
    }

    pub fn add_to(
        &self,
        stream: B::Buf,
        pass: &mut Pass<B>,
        x: &B::Buf,
        states: &mut [&mut State<B>],
    ) -> Flow<B::Buf> {
        let (backend, batch) = (pass.backend, pass.batch);
        let [mut q, mut k, v] = pass.project(x, [&self.q, &self.k, &self.v])?;
        if let Some(rope) = &self.rope {
            backend.rope(&mut q, rope, batch)?;
            backend.rope(&mut k, rope, batch)?;
        }
        let mut caches: Few<_> = states.iter_mut().filter_map(|state| state.kv.as_mut()).collect();
        let mixed =
            backend.attention([&q, &k, &v], 1.0 / (self.heads.head_dim as f32).sqrt(), batch, &mut caches)?;
        pass.project_into(stream, &mixed, &self.output)
    }
}

pub struct FeedForward<B: Backend> {
    pub gate: Linear<B>,
    pub up: Linear<B>,
    pub down: Linear<B>,
    /// Clamps both inputs of the activation; may be infinite.
    pub limit: f32,
}

impl<B: Backend> FeedForward<B> {
    fn hidden(&self, pass: &mut Pass<B>, x: &B::Buf) -> Flow<B::Buf> {
        let [mut gate, up] = pass.project(x, [&self.gate, &self.up])?;
        pass.backend.swiglu(&mut gate, &up, self.limit)?;
        Ok(gate)
    }

    pub fn apply(&self, pass: &mut Pass<B>, x: &B::Buf) -> Flow<B::Buf> {
        let hidden = self.hidden(pass, x)?;
        pass.project(&hidden, [&self.down]).map(|[out]| out)
    }

    pub fn add_to(&self, stream: B::Buf, pass: &mut Pass<B>, x: &B::Buf) -> Flow<B::Buf> {
        let hidden = self.hidden(pass, x)?;
        pass.project_into(stream, &hidden, &self.down)
    }
}

/// Routed experts.
pub struct Mixture<B: Backend> {
    pub scorer: Linear<B>,
    pub router: Router<B::Buf>,
    /// Each token id's experts, where the scores only weight them.
    pub lookup: Option<B::Matrix>,
    pub gate: Stack<B>,
    pub up: Stack<B>,
    pub down: Stack<B>,
    pub limit: f32,
}

impl<B: Backend> Mixture<B> {
    pub fn apply(&self, pass: &mut Pass<B>, x: &B::Buf) -> Flow<B::Buf> {
        let backend = pass.backend;
        let [logits] = pass.project(x, [&self.scorer])?;
        let fixed = self.lookup.as_ref().map(|table| backend.embed(table, pass.batch, 1)).transpose()?;
        let routes = backend.route(&logits, &self.router, fixed)?;
        let [mut gate, up] = pass.project_routed(x, &routes, [&self.gate, &self.up])?;
        backend.swiglu(&mut gate, &up, self.limit)?;
        let [slots] = pass.project_routed(&gate, &routes, [&self.down])?;
        Ok(backend.join_slots(&slots, &routes)?)
    }
}

pub struct Embedding<B: Backend> {
    pub table: Linear<B>,
    /// The residual's streams, each of which starts as the embedding.
    pub copies: usize,
}

impl<B: Backend> Stage<B> for Embedding<B> {
    fn forward(&self, pass: &mut Pass<B>, _: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        Ok(pass.backend.embed(&self.table.weight, pass.batch, self.copies)?)
    }
}

/// Treats rows one by one, so callers may pass just those that they want logits for.
pub struct Head<B: Backend> {
    pub norm: Normalization<B>,
    pub output: Linear<B>,
    pub scale: f32,
}

impl<B: Backend> Stage<B> for Head<B> {
    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let [mut logits] = pass.project(&self.norm.apply(pass.backend, &x)?, [&self.output])?;
        if self.scale != 1.0 {
            pass.backend.scale(&mut logits, self.scale)?;
        }
        Ok(logits)
    }
}
