//! Llama's forward pass. Each block is two stages, so that calibration replays little.

use denforge_formats::{Result, Source};
use denforge_kernels::Backend;

use super::Llama;
use crate::blocks::{Attention, Embedding, FeedForward, Head, Normalization};
use crate::loader::Loader;
use crate::{Flow, Pass, Stage, State};

pub fn stage<B: Backend>(
    llama: &Llama,
    index: usize,
    backend: &B,
    source: &dyn Source,
) -> Result<Box<dyn Stage<B>>> {
    let layer = index.checked_sub(1).map(|half| half / 2).filter(|&layer| layer < llama.layers);
    let load = Loader::new(backend, source, layer);
    let linear = |stem| load.biased_linear(stem, llama.biased.contains(&stem));
    Ok(match layer {
        None if index == 0 => Box::new(Embedding { table: linear("token_embd")?, copies: 1 }),
        Some(_) if index % 2 == 1 => Box::new(Normed {
            norm: load.rms_norm("attn_norm", llama.epsilon)?,
            layer: Attention {
                q: linear("attn_q")?,
                k: linear("attn_k")?,
                v: linear("attn_v")?,
                output: linear("attn_output")?,
                heads: llama.heads,
                rope: Some(llama.rope.load(source)?),
                window: None,
            },
        }),
        Some(_) => Box::new(Normed {
            norm: load.rms_norm("ffn_norm", llama.epsilon)?,
            layer: FeedForward {
                gate: linear("ffn_gate")?,
                up: linear("ffn_up")?,
                down: linear("ffn_down")?,
                limit: f32::INFINITY,
            },
        }),
        None => Box::new(Head {
            norm: load.rms_norm("output_norm", llama.epsilon)?,
            output: linear(if llama.tied { "token_embd" } else { "output" })?,
            scale: 1.0,
        }),
    })
}

/// `x + layer(norm(x))`.
struct Normed<B: Backend, L> {
    norm: Normalization<B>,
    layer: L,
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
