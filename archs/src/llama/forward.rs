//! Llama's forward pass. Each block is two stages, so that calibration replays little.

use denforge_formats::{Result, Source};
use denforge_kernels::Backend;

use super::Decoder;
use crate::Stage;
use crate::blocks::{Activation, Attention, Embedding, FeedForward, Head, Normed};
use crate::loader::{Loader, output_stem};
use crate::registry::half_block;

pub fn stage<B: Backend>(
    model: &Decoder,
    index: usize,
    backend: &B,
    source: &dyn Source,
) -> Result<Box<dyn Stage<B>>> {
    let place = half_block(index, model.layers());
    let load = Loader::new(backend, source, place.map(|(layer, _)| layer));
    let linear = |stem| load.biased_linear(stem, model.biased.contains(&stem));
    Ok(match (place, model.experts) {
        (None, _) if index == 0 => Box::new(Embedding { table: linear("token_embd")?, copies: 1 }),
        (Some((layer, true)), _) => Box::new(Normed {
            norm: load.rms_norm("attn_norm", model.epsilon)?,
            layer: Attention {
                rope: Some(model.rope.load(source)?),
                window: model.windows[layer],
                norms: model.head_norms.then(|| load.head_norms(model.heads, model.epsilon)).transpose()?,
                ..load.attention(model.heads, &model.biased)?
            },
        }),
        (Some(_), None) => Box::new(Normed {
            norm: load.rms_norm("ffn_norm", model.epsilon)?,
            layer: FeedForward {
                gate: linear("ffn_gate")?,
                up: linear("ffn_up")?,
                down: linear("ffn_down")?,
                activation: Activation::Swiglu { limit: f32::INFINITY },
            },
        }),
        (Some(_), Some(experts)) => Box::new(Normed {
            norm: load.rms_norm("ffn_norm", model.epsilon)?,
            layer: load.mixture(experts.router(), f32::INFINITY)?,
        }),
        (None, _) => Box::new(Head {
            norm: load.rms_norm("output_norm", model.epsilon)?,
            output: linear(output_stem(model.tied))?,
            scale: 1.0,
        }),
    })
}
