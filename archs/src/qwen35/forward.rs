//! Qwen3.5's forward pass. Each block is two stages: one mixes tokens, and the other is its network.

use denforge_formats::{Result, Source};
use denforge_kernels::{Backend, Gate, Norm};

use super::Qwen35;
use super::delta_net::DeltaNet;
use crate::blocks::{Attention, Embedding, FeedForward, Head, Linear, Mixture, Normed};
use crate::draft::Surround;
use crate::loader::{Loader, output_stem};
use crate::registry::half_block;
use crate::{DraftHead, Flow, Pass, Stage, State};

pub fn stage<B: Backend>(
    model: &Qwen35,
    index: usize,
    backend: &B,
    source: &dyn Source,
) -> Result<Box<dyn Stage<B>>> {
    let place = half_block(index, model.layers());
    let load = Loader::new(backend, source, place.map(|(layer, _)| layer));
    match place {
        None if index == 0 => Ok(Box::new(Embedding { table: load.linear("token_embd")?, copies: 1 })),
        Some((layer, true)) => mixer(model, &load, model.recurrent[layer]),
        Some((_, false)) => network(model, &load),
        None => Ok(Box::new(Head {
            norm: load.rms_norm("output_norm", model.epsilon)?,
            output: load.linear(output_stem(model.tied))?,
            scale: 1.0,
        })),
    }
}

pub fn draft_head<B: Backend>(model: &Qwen35, backend: &B, source: &dyn Source) -> Result<DraftHead<B>> {
    let load = Loader::new(backend, source, Some(model.layers()));
    let block = vec![mixer(model, &load, false)?, network(model, &load)?];
    let norm = Norm { width: model.width, epsilon: model.epsilon, centred: false };
    Surround { load, norm, output: output_stem(model.tied) }.around(block, 1.0)
}

fn mixer<B: Backend>(model: &Qwen35, load: &Loader<B>, recurrent: bool) -> Result<Box<dyn Stage<B>>> {
    let norm = load.rms_norm("attn_norm", model.epsilon)?;
    if recurrent {
        return Ok(Box::new(Normed { norm, layer: DeltaNet::load(model, load)? }));
    }
    let layer = Attention {
        rope: Some(model.rope.load(load.source)?),
        norms: Some(load.head_norms(model.heads, model.epsilon)?),
        gated: true,
        ..load.attention(model.heads, &[])?
    };
    Ok(Box::new(Normed { norm, layer }))
}

fn network<B: Backend>(model: &Qwen35, load: &Loader<B>) -> Result<Box<dyn Stage<B>>> {
    let norm = load.rms_norm("post_attention_norm", model.epsilon)?;
    let Some(experts) = model.experts else {
        return Ok(Box::new(Normed { norm, layer: load.feed_forward("", f32::INFINITY)? }));
    };
    let layer = Sparse {
        routed: load.mixture(experts.router(), f32::INFINITY)?,
        shared: load.feed_forward("_shexp", f32::INFINITY)?,
        shared_gate: load.linear("ffn_gate_inp_shexp")?,
    };
    Ok(Box::new(Normed { norm, layer }))
}

struct Sparse<B: Backend> {
    routed: Mixture<B>,
    shared: FeedForward<B>,
    shared_gate: Linear<B>,
}

impl<B: Backend> Stage<B> for Normed<B, Sparse<B>> {
    fn forward(&self, pass: &mut Pass<B>, mut x: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (backend, Sparse { routed, shared, shared_gate }) = (pass.backend, &self.layer);
        let normed = self.norm.apply(backend, &x)?;
        backend.add(&mut x, &routed.apply(pass, &normed)?, 1.0)?;
        let (mut hidden, [opening]) = (shared.hidden(pass, &normed)?, pass.project(&normed, [shared_gate])?);
        // Gating before the projection lets calibration weigh each token by its gate.
        backend.gate(&mut hidden, &opening, Gate::Sigmoid)?;
        pass.project_into(x, &hidden, &shared.down)
    }
}
