//! Gemma 4's first and last stage.

use std::f32::consts::FRAC_1_SQRT_2;

use denforge_formats::Result;
use denforge_kernels::Backend;

use super::{Gemma4, stream};
use crate::layers::{Builder, Embedding, Head, Normalization};
use crate::params::Outline;
use crate::pass::{Flow, Linear, Pass, Stage, State};
use crate::tensors::Role;

pub struct Input<B: Backend> {
    embedding: Embedding<B>,
    per_layer: Option<PerLayer<B>>,
}

/// Each layer's own input: an embedding, and a projection of the shared one.
struct PerLayer<B: Backend> {
    table: Linear<B>,
    projection: Linear<B>,
    norm: Normalization<B>,
}

impl<B: Backend> Input<B> {
    pub fn new(build: &mut Builder<B>, model: &Gemma4) -> Result<Self> {
        let embedding = Embedding::new(build)?;
        if model.layer_input == 0 {
            return Ok(Self { embedding, per_layer: None });
        }
        let Outline { layers, width, vocabulary, .. } = *build.outline;
        let inputs = layers * model.layer_input;
        let mut build = build.within("model");
        let table = build.linear(
            "per_layer_token_embd",
            "embed_tokens_per_layer",
            [vocabulary, inputs],
            Role::Embedding,
        )?;
        let projection = build.linear(
            "per_layer_model_proj",
            "per_layer_model_projection",
            [inputs, width],
            Role::Precise,
        )?;
        let norm = build.norm_of_runs(
            "per_layer_proj_norm",
            "per_layer_projection_norm",
            layers,
            model.layer_input,
        )?;
        Ok(Self { embedding, per_layer: Some(PerLayer { table, projection, norm }) })
    }
}

impl<B: Backend> Stage<B> for Input<B> {
    fn forward(&self, pass: &mut Pass<B>, _: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let Pass { backend, batch, .. } = *pass;
        let x = self.embedding.apply(pass)?;
        let Some(PerLayer { table, projection, norm }) = &self.per_layer else { return Ok(x) };
        let [mut projected] = pass.project(&x, [projection])?;
        backend.scale(&mut projected, 1.0 / self.embedding.scale)?;
        let mut inputs = norm.apply(backend, &projected)?;
        let embedded = backend.embed(&table.weight, batch, 1)?;
        backend.add(&mut inputs, &embedded, (norm.norm.width as f32).sqrt())?;
        backend.scale(&mut inputs, FRAC_1_SQRT_2)?;
        Ok(backend.join_columns(&[&x, &inputs])?)
    }
}

pub struct Output<B: Backend> {
    head: Head<B>,
    width: usize,
}

impl<B: Backend> Output<B> {
    pub fn new(build: &mut Builder<B>) -> Result<Self> {
        Ok(Self { head: Head::new(build)?, width: build.outline.width })
    }
}

impl<B: Backend> Stage<B> for Output<B> {
    fn forward(&self, pass: &mut Pass<B>, stream: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let x = stream::read(pass.backend, &stream, 0..self.width)?;
        self.head.forward(pass, x, states)
    }
}
