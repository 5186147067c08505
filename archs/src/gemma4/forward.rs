//! Gemma 4's stages, and the two at its ends.

use std::f32::consts::FRAC_1_SQRT_2;

use denforge_formats::{Result, Source};
use denforge_kernels::Backend;

use super::attention::Attention;
use super::network::Network;
use super::{Gemma4, stream};
use crate::blocks::{Head, Linear, Normalization};
use crate::loader::{Loader, output_stem};
use crate::registry::half_block;
use crate::{Flow, Pass, Stage, State};

pub fn stage<B: Backend>(
    model: &Gemma4,
    index: usize,
    backend: &B,
    source: &dyn Source,
) -> Result<Box<dyn Stage<B>>> {
    let place = half_block(index, model.layers.len());
    let load = Loader::new(backend, source, place.map(|(layer, _)| layer));
    Ok(match place {
        None if index == 0 => Box::new(Input {
            table: load.linear("token_embd")?,
            per_layer: (model.layer_input > 0).then(|| PerLayer::load(model, &load)).transpose()?,
        }),
        Some((layer, true)) => Box::new(Attention::load(model, &load, layer)?),
        Some((layer, false)) => Box::new(Network::load(model, &load, layer)?),
        None => {
            let output = load.linear(output_stem(model.tied))?;
            let head = Head { norm: load.rms_norm("output_norm", model.epsilon)?, output, scale: 1.0 };
            Box::new(Output { head, cap: model.logit_cap })
        }
    })
}

struct Input<B: Backend> {
    table: Linear<B>,
    per_layer: Option<PerLayer<B>>,
}

/// Each layer's own input: an embedding, and a projection of the shared one.
struct PerLayer<B: Backend> {
    table: Linear<B>,
    projection: Linear<B>,
    norm: Normalization<B>,
}

impl<B: Backend> PerLayer<B> {
    fn load(model: &Gemma4, load: &Loader<B>) -> Result<Self> {
        Ok(Self {
            table: load.linear("per_layer_token_embd")?,
            projection: load.linear("per_layer_model_proj")?,
            norm: load.repeated_norm("per_layer_proj_norm", model.layers.len(), model.epsilon)?,
        })
    }
}

impl<B: Backend> Stage<B> for Input<B> {
    fn forward(&self, pass: &mut Pass<B>, _: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (backend, batch) = (pass.backend, pass.batch);
        let mut x = backend.embed(&self.table.weight, batch, 1)?;
        let gain = (backend.shape(&x).1 as f32).sqrt();
        backend.scale(&mut x, gain)?;
        let Some(PerLayer { table, projection, norm }) = &self.per_layer else { return Ok(x) };
        let [mut projected] = pass.project(&x, [projection])?;
        backend.scale(&mut projected, 1.0 / gain)?;
        let mut inputs = norm.apply(backend, &projected)?;
        backend.add(
            &mut inputs,
            &backend.embed(&table.weight, batch, 1)?,
            (norm.norm.width as f32).sqrt(),
        )?;
        backend.scale(&mut inputs, FRAC_1_SQRT_2)?;
        Ok(backend.join_columns(&[&x, &inputs])?)
    }
}

struct Output<B: Backend> {
    head: Head<B>,
    cap: Option<f32>,
}

impl<B: Backend> Stage<B> for Output<B> {
    fn forward(&self, pass: &mut Pass<B>, stream: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let x = stream::read(pass.backend, &stream, 0..self.head.norm.norm.width)?;
        let mut logits = self.head.forward(pass, x, states)?;
        if let Some(cap) = self.cap {
            pass.backend.soft_cap(&mut logits, cap)?;
        }
        Ok(logits)
    }
}
