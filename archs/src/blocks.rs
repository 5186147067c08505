//! Layers and stages that architectures share.

use denforge_formats::Result;
use denforge_kernels::{Backend, Gate, HeadShape, Norm, Rope, Router};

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
    /// For each head's query and key, before they are rotated.
    pub norms: Option<[Normalization<B>; 2]>,
    /// Whether each head's query is followed by gates for its output.
    pub gated: bool,
}

/// The state of a layer that attends.
pub fn cache<B: Backend>(
    backend: &B,
    heads: HeadShape,
    window: Option<usize>,
    planned: usize,
) -> Result<State<B>> {
    let kv = Some(backend.kv_cache(heads, window, planned)?);
    Ok(State { kv, windowed: window.is_some() || backend.placement().kv.packs(None), ..State::default() })
}

pub fn attend<B: Backend>(
    pass: &Pass<B>,
    qkv: [&B::Buf; 3],
    scale: f32,
    states: &mut [&mut State<B>],
) -> Result<B::Buf> {
    let mut caches: Few<_> = states.iter_mut().filter_map(|state| state.kv.as_mut()).collect();
    pass.backend.attention(qkv, scale, pass.batch, &mut caches)
}

impl<B: Backend> Attention<B> {
    pub fn state(&self, backend: &B, planned: usize) -> Result<State<B>> {
        cache(backend, self.heads, self.window, planned)
    }

    /// Queries and keys as they are before they are rotated, from their layers' outputs.
    fn unrotated(&self, backend: &B, [mut q, k]: [B::Buf; 2]) -> Result<[B::Buf; 2]> {
        if self.gated {
            q = backend.select_columns(&q, 0..self.heads.head_dim, 2 * self.heads.head_dim)?;
        }
        match &self.norms {
            Some([q_norm, k_norm]) => Ok([q_norm.apply(backend, &q)?, k_norm.apply(backend, &k)?]),
            None => Ok([q, k]),
        }
    }

    pub fn add_to(
        &self,
        stream: B::Buf,
        pass: &mut Pass<B>,
        x: &B::Buf,
        states: &mut [&mut State<B>],
    ) -> Flow<B::Buf> {
        let (backend, batch, size) = (pass.backend, pass.batch, self.heads.head_dim);
        if pass.wants_probes(&[&self.q.name, &self.k.name]) {
            let outputs = self.unrotated(backend, pass.multiply(x, [&self.q, &self.k])?)?;
            pass.probes = Some(self.probes(backend, batch, outputs)?);
        }
        let [q, k, v] = pass.project(x, [&self.q, &self.k, &self.v])?;
        let gates = self.gated.then(|| backend.select_columns(&q, size..2 * size, 2 * size)).transpose()?;
        let [mut q, mut k] = self.unrotated(backend, [q, k])?;
        if let Some(rope) = &self.rope {
            backend.rope(&mut q, rope, batch)?;
            backend.rope(&mut k, rope, batch)?;
        }
        let mut mixed = attend(pass, [&q, &k, &v], 1.0 / (size as f32).sqrt(), states)?;
        if let Some(gates) = gates {
            backend.gate(&mut mixed, &gates, Gate::Sigmoid)?;
        }
        pass.project_into(stream, &mixed, &self.output)
    }
}

#[derive(Clone, Copy)]
pub enum Activation {
    /// The limit clamps both inputs; it may be infinite.
    Swiglu {
        limit: f32,
    },
    Geglu,
}

impl Activation {
    fn apply<B: Backend>(self, backend: &B, [mut gate, mut up]: [B::Buf; 2]) -> Result<B::Buf> {
        match self {
            Self::Swiglu { limit } => backend.swiglu(&mut gate, &up, limit).map(|()| gate),
            Self::Geglu => backend.gate(&mut up, &gate, Gate::Gelu).map(|()| up),
        }
    }
}

pub struct FeedForward<B: Backend> {
    pub gate: Linear<B>,
    pub up: Linear<B>,
    pub down: Linear<B>,
    pub activation: Activation,
}

impl<B: Backend> FeedForward<B> {
    pub fn hidden(&self, pass: &mut Pass<B>, x: &B::Buf) -> Flow<B::Buf> {
        Ok(self.activation.apply(pass.backend, pass.project(x, [&self.gate, &self.up])?)?)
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
    pub activation: Activation,
}

impl<B: Backend> Mixture<B> {
    pub fn apply(&self, pass: &mut Pass<B>, x: &B::Buf) -> Flow<B::Buf> {
        self.apply_routed_by(pass, x, x)
    }

    /// The router reads `scored`, and the experts `x`.
    pub fn apply_routed_by(&self, pass: &mut Pass<B>, scored: &B::Buf, x: &B::Buf) -> Flow<B::Buf> {
        let backend = pass.backend;
        let [logits] = pass.project(scored, [&self.scorer])?;
        let fixed = self.lookup.as_ref().map(|table| backend.embed(table, pass.batch, 1)).transpose()?;
        let routes = backend.route(&logits, &self.router, fixed)?;
        let hidden =
            self.activation.apply(backend, pass.project_routed(x, &routes, [&self.gate, &self.up])?)?;
        let [slots] = pass.project_routed(&hidden, &routes, [&self.down])?;
        Ok(backend.join_slots(&slots, &routes)?)
    }
}

/// `x + layer(norm(x))`.
pub struct Normed<B: Backend, L> {
    pub norm: Normalization<B>,
    pub layer: L,
}

impl<B: Backend> Stage<B> for Normed<B, Attention<B>> {
    fn state(&self, backend: &B, planned: usize) -> Result<State<B>> {
        self.layer.state(backend, planned)
    }

    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let normed = self.norm.apply(pass.backend, &x)?;
        self.layer.add_to(x, pass, &normed, states)
    }
}

impl<B: Backend> Stage<B> for Normed<B, FeedForward<B>> {
    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let normed = self.norm.apply(pass.backend, &x)?;
        self.layer.add_to(x, pass, &normed)
    }
}

impl<B: Backend> Stage<B> for Normed<B, Mixture<B>> {
    fn forward(&self, pass: &mut Pass<B>, mut x: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let update = self.layer.apply(pass, &self.norm.apply(pass.backend, &x)?)?;
        pass.backend.add(&mut x, &update, 1.0)?;
        Ok(x)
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
