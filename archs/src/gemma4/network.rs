//! The second half of a Gemma 4 block: a dense network, any experts beside it, and the layer's own input.

use std::ops::Range;

use denforge_formats::Result;
use denforge_kernels::{Backend, Gate, Norm};

use super::{Gemma4, stream};
use crate::blocks::{Activation, FeedForward, Linear, Mixture, Normalization};
use crate::experts::Experts;
use crate::loader::Loader;
use crate::{Flow, Pass, Stage, State};

pub struct Network<B: Backend> {
    norm: Normalization<B>,
    dense: FeedForward<B>,
    sparse: Option<Sparse<B>>,
    output_norm: Normalization<B>,
    layer_input: Option<LayerInput<B>>,
    /// Multiplies the whole residual.
    scale: f32,
}

struct Sparse<B: Backend> {
    dense_norm: Normalization<B>,
    router_norm: Normalization<B>,
    input_norm: Normalization<B>,
    routed: Mixture<B>,
    output_norm: Normalization<B>,
}

struct LayerInput<B: Backend> {
    columns: Range<usize>,
    gate: Linear<B>,
    output: Linear<B>,
    norm: Normalization<B>,
}

impl<B: Backend> Sparse<B> {
    fn load(&Gemma4 { width, epsilon, .. }: &Gemma4, load: &Loader<B>, experts: Experts) -> Result<Self> {
        let mut weight = load.vector("ffn_gate_inp.scale")?;
        load.backend.scale(&mut weight, 1.0 / (width as f32).sqrt())?;
        Ok(Self {
            dense_norm: load.rms_norm("post_ffw_norm_1", epsilon)?,
            router_norm: Normalization { weight, norm: Norm { width, epsilon, centred: false } },
            input_norm: load.rms_norm("pre_ffw_norm_2", epsilon)?,
            routed: Mixture {
                activation: Activation::Geglu,
                ..load.mixture(experts.router(), f32::INFINITY)?
            },
            output_norm: load.rms_norm("post_ffw_norm_2", epsilon)?,
        })
    }

    /// What the dense network gave for `x`, plus what the experts do.
    fn join(&self, pass: &mut Pass<B>, x: &B::Buf, dense: &B::Buf) -> Flow<B::Buf> {
        let backend = pass.backend;
        let (scored, input) = (self.router_norm.apply(backend, x)?, self.input_norm.apply(backend, x)?);
        let routed = self.routed.apply_routed_by(pass, &scored, &input)?;
        let mut sum = self.dense_norm.apply(backend, dense)?;
        backend.add(&mut sum, &self.output_norm.apply(backend, &routed)?, 1.0)?;
        Ok(sum)
    }
}

impl<B: Backend> Network<B> {
    pub fn load(model: &Gemma4, load: &Loader<B>, layer: usize) -> Result<Self> {
        let layer_input = || -> Result<_> {
            Ok(LayerInput {
                columns: stream::layer_input(model, layer),
                gate: load.linear("inp_gate")?,
                output: load.linear("proj")?,
                norm: load.rms_norm("post_norm", model.epsilon)?,
            })
        };
        Ok(Self {
            norm: load.rms_norm("ffn_norm", model.epsilon)?,
            dense: FeedForward { activation: Activation::Geglu, ..load.feed_forward("", f32::INFINITY)? },
            sparse: model.experts.map(|experts| Sparse::load(model, load, experts)).transpose()?,
            output_norm: load.rms_norm("post_ffw_norm", model.epsilon)?,
            layer_input: (model.layer_input > 0).then(layer_input).transpose()?,
            scale: load.values("layer_output_scale.weight")?[0],
        })
    }
}

impl<B: Backend> Stage<B> for Network<B> {
    fn forward(&self, pass: &mut Pass<B>, stream: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        let mut x = stream::read(backend, &stream, 0..self.norm.norm.width)?;
        let mut update = self.dense.apply(pass, &self.norm.apply(backend, &x)?)?;
        if let Some(sparse) = &self.sparse {
            update = sparse.join(pass, &x, &update)?;
        }
        backend.add(&mut x, &self.output_norm.apply(backend, &update)?, 1.0)?;
        if let Some(LayerInput { columns, gate, output, norm }) = &self.layer_input {
            let (mut input, [gates]) =
                (stream::read(backend, &stream, columns.clone())?, pass.project(&x, [gate])?);
            backend.gate(&mut input, &gates, Gate::Gelu)?;
            let [update] = pass.project(&input, [output])?;
            backend.add(&mut x, &norm.apply(backend, &update)?, 1.0)?;
        }
        backend.scale(&mut x, self.scale)?;
        Ok(stream::updated(backend, &stream, x, &[])?)
    }
}
