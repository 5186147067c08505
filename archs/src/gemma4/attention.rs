//! The first half of a Gemma 4 block: the shared attention, with keys and values that travel in the stream.

use std::ops::Range;

use denforge_formats::Result;
use denforge_kernels::Backend;

use super::{Gemma4, stream};
use crate::layers::{AttentionConfig, Builder, KeySource, Layer, QkNorms, Residual};
use crate::pass::{BoxedStage, Flow, KeysAndValues, Pass, Stage, State};

pub struct Mixer<B: Backend> {
    residual: BoxedStage<B>,
    width: usize,
    /// The stream's columns with the keys that it borrows. As many with the values follow them.
    borrowed: Option<Range<usize>>,
}

impl<B: Backend> Mixer<B> {
    pub fn new(build: &mut Builder<B>, model: &Gemma4, layer: usize) -> Result<Self> {
        let kind = model.kind(layer);
        let lender = model.lender(layer).filter(|_| layer >= model.first_sharer);
        let keys = match lender {
            Some(_) => KeySource::Borrowed,
            None => KeySource::NormalisedValues {
                keys_are_values: kind.keys_are_values,
                lends: stream::lends(model, layer),
            },
        };
        let attention = AttentionConfig {
            rope: Some(kind.rope.clone()),
            window: model.slides[layer].then_some(model.window),
            scale: 1.0,
            norms: QkNorms::EachHead,
            keys,
            ..AttentionConfig::new(kind.heads)
        };
        let residual = Residual::normed("attn_norm", "input_layernorm")
            .plus("self_attn", Layer::Attention(attention))
            .post_normed("post_attention_norm", "post_attention_layernorm")
            .load(build)?;
        // Its files have each norm right after the projection that it follows.
        build.move_after("attn_q_norm", "attn_q");
        build.move_after("attn_k_norm", "attn_k");
        let first = lender.map(|lender| stream::width_before(model, lender));
        Ok(Self {
            residual,
            width: model.width,
            borrowed: first.map(|first| first..first + kind.key_width()),
        })
    }
}

impl<B: Backend> Stage<B> for Mixer<B> {
    fn forward(&self, pass: &mut Pass<B>, stream: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        if let Some(columns) = &self.borrowed {
            let keys = stream::read(backend, &stream, columns.clone())?;
            let values = stream::read(backend, &stream, columns.end..columns.end + columns.len())?;
            pass.lent = Some(KeysAndValues { keys, values });
        }
        let x = self.residual.forward(pass, stream::read(backend, &stream, 0..self.width)?, states)?;
        Ok(match pass.lent.take() {
            Some(lent) => stream::updated(backend, &stream, x, &[&lent.keys, &lent.values])?,
            None => stream::updated(backend, &stream, x, &[])?,
        })
    }
}
