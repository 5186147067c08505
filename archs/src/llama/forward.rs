//! Llama's forward pass. Each block is two stages, so that calibration replays little.

use denforge_formats::{Result, Source};
use denforge_kernels::Backend;

use super::Llama;
use crate::Stage;
use crate::blocks::{Activation, Attention, Embedding, FeedForward, Head, Normed};
use crate::loader::Loader;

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
                norms: None,
                gated: false,
            },
        }),
        Some(_) => Box::new(Normed {
            norm: load.rms_norm("ffn_norm", llama.epsilon)?,
            layer: FeedForward {
                gate: linear("ffn_gate")?,
                up: linear("ffn_up")?,
                down: linear("ffn_down")?,
                activation: Activation::Swiglu { limit: f32::INFINITY },
            },
        }),
        None => Box::new(Head {
            norm: load.rms_norm("output_norm", llama.epsilon)?,
            output: linear(if llama.tied { "token_embd" } else { "output" })?,
            scale: 1.0,
        }),
    })
}
