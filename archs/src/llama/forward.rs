//! Llama's forward pass. Each block is two stages, so that calibration replays little.

use denforge_formats::{Result, Source};
use denforge_kernels::{Backend, HeadShape, Rope};

use super::Llama;
use crate::blocks::{Embedding, Head, Linear, Loader, RmsNorm};
use crate::{Flow, Pass, Stage, State};

pub fn stage<B: Backend>(
    llama: &Llama,
    index: usize,
    backend: &B,
    source: &dyn Source,
) -> Result<Box<dyn Stage<B>>> {
    let layer = index.checked_sub(1).map(|half| half / 2).filter(|&layer| layer < llama.layers);
    let load =
        Loader { backend, source, prefix: layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default() };
    let linear = |stem| load.linear(stem, llama.biased.contains(&stem));
    Ok(match layer {
        None if index == 0 => Box::new(Embedding(linear("token_embd")?)),
        Some(_) if index % 2 == 1 => Box::new(Attention {
            norm: load.rms_norm("attn_norm", llama.epsilon)?,
            q: linear("attn_q")?,
            k: linear("attn_k")?,
            v: linear("attn_v")?,
            output: linear("attn_output")?,
            heads: llama.heads,
            rope: llama.rope.load(source)?,
        }),
        Some(_) => Box::new(FeedForward {
            norm: load.rms_norm("ffn_norm", llama.epsilon)?,
            gate: linear("ffn_gate")?,
            up: linear("ffn_up")?,
            down: linear("ffn_down")?,
        }),
        None => Box::new(Head {
            norm: load.rms_norm("output_norm", llama.epsilon)?,
            output: linear(if llama.tied { "token_embd" } else { "output" })?,
        }),
    })
}

struct Attention<B: Backend> {
    norm: RmsNorm<B>,
    q: Linear<B>,
    k: Linear<B>,
    v: Linear<B>,
    output: Linear<B>,
    heads: HeadShape,
    rope: Rope,
}

impl<B: Backend> Stage<B> for Attention<B> {
    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (backend, batch) = (pass.backend, pass.batch);
        let [mut q, mut k, v] = pass.project(&self.norm.apply(backend, &x)?, [&self.q, &self.k, &self.v])?;
        backend.rope(&mut q, &self.rope, &batch.positions)?;
        backend.rope(&mut k, &self.rope, &batch.positions)?;

        let caches =
            states.iter_mut().map(|state| state.kv.get_or_insert_with(|| backend.kv_cache(self.heads)));
        let mut sequences: Vec<_> = batch.lengths.iter().copied().zip(caches).collect();
        let mixed =
            backend.attention([&q, &k, &v], &mut sequences, 1.0 / (self.heads.head_dim as f32).sqrt())?;
        pass.project_into(x, &mixed, &self.output)
    }
}

struct FeedForward<B: Backend> {
    norm: RmsNorm<B>,
    gate: Linear<B>,
    up: Linear<B>,
    down: Linear<B>,
}

impl<B: Backend> Stage<B> for FeedForward<B> {
    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let [mut gate, up] = pass.project(&self.norm.apply(pass.backend, &x)?, [&self.gate, &self.up])?;
        pass.backend.swiglu(&mut gate, &up)?;
        pass.project_into(x, &gate, &self.down)
    }
}
