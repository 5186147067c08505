//! The second half of a Gemma 4 block: a dense network, any experts beside it, and the layer's own input.

use std::ops::Range;

use denforge_formats::Result;
use denforge_kernels::{Backend, Gate};

use super::{Gemma4, stream};
use crate::layers::{
    Activation, Builder, Experts, ExpertsConfig, FeedForward, LoadedLayer, Normalization, Routing,
};
use crate::pass::{Flow, Linear, Pass, Stage, State};
use crate::tensors::Origin;

pub struct Network<B: Backend> {
    norm: Normalization<B>,
    dense: FeedForward<B>,
    sparse: Option<Sparse<B>>,
    output_norm: Normalization<B>,
    layer_input: Option<LayerInput<B>>,
    /// Multiplies the whole residual.
    scale: f32,
}

impl<B: Backend> Network<B> {
    pub fn new(build: &mut Builder<B>, model: &Gemma4, layer: usize) -> Result<Self> {
        let own_columns = stream::layer_input(model, layer);
        let norm = build.norm("ffn_norm", "pre_feedforward_layernorm")?;
        let dense = FeedForward::new(build.within("mlp"), model.ffn_widths[layer])?;
        let dense = dense.with_activation(Activation::Geglu);
        build.table.declare_channels(&norm.name, &[&dense]);
        Ok(Self {
            norm,
            dense,
            sparse: model.experts.map(|experts| Sparse::new(build, experts)).transpose()?,
            output_norm: build.norm("post_ffw_norm", "post_feedforward_layernorm")?,
            layer_input: (model.layer_input > 0).then(|| LayerInput::new(build, own_columns)).transpose()?,
            scale: build
                .values("layer_output_scale.weight", "layer_scalar", &[1], Origin::Copied)?
                .pop()
                .unwrap_or(1.0),
        })
    }
}

impl<B: Backend> Stage<B> for Network<B> {
    fn forward(&self, pass: &mut Pass<B>, stream: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        let mut x = stream::read(backend, &stream, 0..self.norm.norm.width)?;
        let mut update = self.dense.forward(pass, &self.norm.apply(backend, &x)?, states)?.values(pass)?;
        if let Some(sparse) = &self.sparse {
            update = sparse.join(pass, &x, &update)?;
        }
        backend.add(&mut x, &self.output_norm.apply(backend, &update)?, 1.0)?;
        if let Some(LayerInput { columns, gate, output, norm }) = &self.layer_input {
            let mut input = stream::read(backend, &stream, columns.clone())?;
            let [gates] = pass.project(&x, [gate])?;
            backend.gate(&mut input, &gates, Gate::Gelu)?;
            let [update] = pass.project(&input, [output])?;
            backend.add(&mut x, &norm.apply(backend, &update)?, 1.0)?;
        }
        backend.scale(&mut x, self.scale)?;
        Ok(stream::updated(backend, &stream, x, &[])?)
    }
}

struct Sparse<B: Backend> {
    dense_norm: Normalization<B>,
    input_norm: Normalization<B>,
    router_norm: Normalization<B>,
    routed: Experts<B>,
    output_norm: Normalization<B>,
}

impl<B: Backend> Sparse<B> {
    fn new(build: &mut Builder<B>, experts: ExpertsConfig) -> Result<Self> {
        let width = build.outline.width;
        let dense_norm = build.norm("post_ffw_norm_1", "post_feedforward_layernorm_1")?;
        let input_norm = build.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2")?;
        // Despite its name, this is the weight of the router's norm.
        let mut gains = build.values("ffn_gate_inp.scale", "router.scale", &[width], Origin::Copied)?;
        gains.iter_mut().for_each(|gain| *gain *= 1.0 / (width as f32).sqrt());
        let router_norm = Normalization {
            name: build.scope.name("ffn_gate_inp.scale"),
            weight: build.upload(&gains, width)?,
            norm: build.norm_over(width),
        };
        let routing = Routing::new(build, ExpertsConfig { router: "router.proj", ..experts })?;
        let routed = Experts::routed_by(build, routing)?.with_activation(Activation::Geglu);
        build.table.last().factors = Some(build.scope.source("router.per_expert_scale"));
        build.table.channels.extend(routed.channels_after(&input_norm.name, &router_norm.name));
        let output_norm = build.norm("post_ffw_norm_2", "post_feedforward_layernorm_2")?;
        Ok(Self { dense_norm, input_norm, router_norm, routed, output_norm })
    }

    /// What the dense network gave for `x`, plus what the experts do.
    fn join(&self, pass: &mut Pass<B>, x: &B::Buf, dense: &B::Buf) -> Flow<B::Buf> {
        let backend = pass.backend;
        let scored = self.router_norm.apply(backend, x)?;
        let input = self.input_norm.apply(backend, x)?;
        let routed = self.routed.apply(pass, &scored, &input)?;
        let mut sum = self.dense_norm.apply(backend, dense)?;
        backend.add(&mut sum, &self.output_norm.apply(backend, &routed)?, 1.0)?;
        Ok(sum)
    }
}

struct LayerInput<B: Backend> {
    columns: Range<usize>,
    gate: Linear<B>,
    output: Linear<B>,
    norm: Normalization<B>,
}

impl<B: Backend> LayerInput<B> {
    fn new(build: &mut Builder<B>, columns: Range<usize>) -> Result<Self> {
        let width = build.outline.width;
        let reads = build.table.new_input();
        let writes = build.last_input();
        // llama.cpp applies no tensor scale to these two.
        let gate = build.linear("inp_gate", "per_layer_input_gate", [columns.len(), width], reads)?;
        build.table.last().takes_scale = false;
        let output = build.linear("proj", "per_layer_projection", [width, columns.len()], writes)?;
        build.table.last().takes_scale = false;
        Ok(Self { columns, gate, output, norm: build.norm("post_norm", "post_per_layer_input_norm")? })
    }
}
