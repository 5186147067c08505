//! Cohere2-MoE's forward pass.

use denforge_formats::{Result, Source};
use denforge_kernels::{Backend, Norm, Router};

use super::Cohere2Moe;
use crate::blocks::{Attention, Embedding, FeedForward, Head, Mixture, Normalization};
use crate::draft::Surround;
use crate::loader::{Loader, output_stem};
use crate::{DraftHead, Flow, Pass, Stage, State};

fn norm<B: Backend>(model: &Cohere2Moe, load: &Loader<B>, stem: &str) -> Result<Normalization<B>> {
    let mut layer = load.rms_norm(stem, model.epsilon)?;
    layer.norm.centred = model.centred;
    Ok(layer)
}

pub fn stage<B: Backend>(
    model: &Cohere2Moe,
    index: usize,
    backend: &B,
    source: &dyn Source,
) -> Result<Box<dyn Stage<B>>> {
    let layer = index.checked_sub(1).filter(|&layer| layer < model.layers());
    let load = Loader::new(backend, source, layer);
    match layer {
        None if index == 0 => Ok(Box::new(Embedding { table: load.linear("token_embd")?, copies: 1 })),
        Some(layer) => block(model, &load, layer),
        None => {
            let (norm, output) = (norm(model, &load, "output_norm")?, load.linear(output_stem(model.tied))?);
            Ok(Box::new(Head { norm, output, scale: model.logit_scale }))
        }
    }
}

pub fn draft_head<B: Backend>(model: &Cohere2Moe, backend: &B, source: &dyn Source) -> Result<DraftHead<B>> {
    let load = Loader::new(backend, source, Some(model.layers()));
    let block = block(model, &load, model.layers())?;
    let norm = Norm { width: model.width, epsilon: model.epsilon, centred: model.centred };
    Surround { load, norm, output: output_stem(model.tied) }.around(vec![block], model.logit_scale)
}

fn block<B: Backend>(model: &Cohere2Moe, load: &Loader<B>, layer: usize) -> Result<Box<dyn Stage<B>>> {
    let (drafts, dense) = (layer >= model.layers(), layer < model.dense_layers);
    let sliding = !drafts && model.sliding[layer];
    let rotates = sliding || drafts || (dense && model.dense_rope);
    let attention = Attention {
        rope: rotates.then(|| model.rope.load(load.source)).transpose()?,
        window: sliding.then_some(model.window),
        ..load.attention(model.heads, &[])?
    };
    let branch = if dense {
        Branch::Dense(load.feed_forward("", f32::INFINITY)?)
    } else {
        let Cohere2Moe { gating, experts_used: top_k, normalised, routed_scale: scale, .. } = *model;
        let shared =
            (model.shared_experts > 0).then(|| load.feed_forward("_shexp", f32::INFINITY)).transpose()?;
        Branch::Sparse {
            routed: load.mixture(Router { gating, top_k, normalised, scale, bias: None }, f32::INFINITY)?,
            share: if shared.is_some() && model.averaged { 0.5 } else { 1.0 },
            shared,
        }
    };
    Ok(Box::new(Block { norm: norm(model, load, "attn_norm")?, attention, branch }))
}

enum Branch<B: Backend> {
    Dense(FeedForward<B>),
    Sparse { routed: Mixture<B>, shared: Option<FeedForward<B>>, share: f32 },
}

struct Block<B: Backend> {
    norm: Normalization<B>,
    attention: Attention<B>,
    branch: Branch<B>,
}

impl<B: Backend> Stage<B> for Block<B> {
    fn state(&self, backend: &B, planned: usize) -> Result<State<B>> {
        self.attention.state(backend, planned)
    }

    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let normed = self.norm.apply(pass.backend, &x)?;
        let mut x = self.attention.add_to(x, pass, &normed, states)?;
        match &self.branch {
            Branch::Dense(network) => network.add_to(x, pass, &normed),
            Branch::Sparse { routed, shared, share } => {
                pass.backend.add(&mut x, &routed.apply(pass, &normed)?, *share)?;
                if let Some(shared) = shared {
                    pass.backend.add(&mut x, &shared.apply(pass, &normed)?, *share)?;
                }
                Ok(x)
            }
        }
    }
}
