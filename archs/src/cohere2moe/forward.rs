//! Cohere2-MoE's forward pass.

use denforge_formats::{Result, Source};
use denforge_kernels::{Backend, Router};

use super::Cohere2Moe;
use crate::blocks::{Attention, Embedding, FeedForward, Head, Mixture, Normalization};
use crate::loader::Loader;
use crate::{Flow, Pass, Stage, State};

pub fn stage<B: Backend>(
    model: &Cohere2Moe,
    index: usize,
    backend: &B,
    source: &dyn Source,
) -> Result<Box<dyn Stage<B>>> {
    let layer = index.checked_sub(1).filter(|&layer| layer < model.layers());
    let load = Loader::new(backend, source, layer);
    let norm = |stem| -> Result<Normalization<B>> {
        let mut layer = load.rms_norm(stem, model.epsilon)?;
        layer.norm.centred = model.centred;
        Ok(layer)
    };
    let Some(layer) = layer else {
        return Ok(if index == 0 {
            Box::new(Embedding { table: load.linear("token_embd")?, copies: 1 })
        } else {
            let output = load.linear(if model.tied { "token_embd" } else { "output" })?;
            Box::new(Head { norm: norm("output_norm")?, output, scale: model.logit_scale })
        });
    };
    let (sliding, dense) = (model.sliding[layer], layer < model.dense_layers);
    let attention = Attention {
        rope: (sliding || (dense && model.dense_rope)).then(|| model.rope.load(source)).transpose()?,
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
    Ok(Box::new(Block { norm: norm("attn_norm")?, attention, branch }))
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
