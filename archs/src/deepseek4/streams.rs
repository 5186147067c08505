//! Hyper-connections: how a layer reads the four residual streams and writes to them.

use denforge_formats::Result;
use denforge_kernels::{Backend, HyperConnection, Norm, STREAM_WEIGHTS, STREAMS};

use super::DeepSeek4;
use crate::layers::{Builder, Head, LoadedLayer, Normalization};
use crate::pass::{Flow, Linear, Pass, Stage, State};
use crate::tensors::{Origin, Role};

/// Makes one input of the four streams.
pub struct Reader<B: Backend> {
    norm: Norm,
    mixer: Linear<B>,
    connection: HyperConnection<B::Buf>,
}

impl<B: Backend> Reader<B> {
    pub fn of_layer(build: &mut Builder<B>, model: &DeepSeek4, stem: &str) -> Result<Self> {
        Self::new(build, model, stem, stem, STREAM_WEIGHTS, 3)
    }

    /// The head writes nothing back, so it has only the weights for reading, and their one scale.
    pub fn of_head(build: &mut Builder<B>, model: &DeepSeek4) -> Result<Self> {
        Self::new(build, model, "output_hc", "hc_head", STREAMS, 1)
    }

    fn new(
        build: &mut Builder<B>,
        model: &DeepSeek4,
        stem: &str,
        source: &str,
        weights: usize,
        scales: usize,
    ) -> Result<Self> {
        let name = |part| format!("{stem}_{part}.weight");
        let source = |part| format!("{source}_{part}");
        let width = STREAMS * build.outline.width;
        let mixer = build.matrix(&name("fn"), &source("fn"), [weights, width], Role::Float)?;
        let base = build.vector(&name("base"), &source("base"), &[weights], Origin::Copied)?;
        let scales = build.values(&name("scale"), &source("scale"), &[scales], Origin::Copied)?;
        let connection = HyperConnection {
            scales: std::array::from_fn(|part| scales.get(part).copied().unwrap_or(0.0)),
            base,
            iterations: model.sinkhorn_iterations,
            epsilon: model.sinkhorn_epsilon,
        };
        Ok(Self { norm: build.norm_over(width), mixer, connection })
    }

    /// For reading the streams, and then for writing to them.
    pub fn weights(&self, pass: &mut Pass<B>, streams: &B::Buf) -> Flow<B::Buf> {
        let [mut weights] = pass.project(&pass.backend.norm(streams, None, self.norm)?, [&self.mixer])?;
        pass.backend.stream_weights(&mut weights, &self.connection)?;
        Ok(weights)
    }

    /// The input, and the weights for writing back.
    fn read(&self, pass: &mut Pass<B>, streams: &B::Buf) -> Flow<(B::Buf, B::Buf)> {
        let weights = self.weights(pass, streams)?;
        Ok((pass.backend.read_streams(streams, &weights)?, weights))
    }
}

pub struct Connected<B: Backend> {
    pub reader: Reader<B>,
    pub norm: Normalization<B>,
    pub layer: Box<dyn LoadedLayer<B>>,
}

impl<B: Backend> Stage<B> for Connected<B> {
    fn forward(&self, pass: &mut Pass<B>, streams: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (x, weights) = self.reader.read(pass, &streams)?;
        let normed = self.norm.apply(pass.backend, &x)?;
        let y = self.layer.forward(pass, &normed, states)?.values(pass)?;
        Ok(pass.backend.write_streams(&streams, &y, &weights)?)
    }
}

pub struct Output<B: Backend> {
    pub reader: Reader<B>,
    pub head: Head<B>,
}

impl<B: Backend> Stage<B> for Output<B> {
    fn forward(&self, pass: &mut Pass<B>, streams: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (x, _) = self.reader.read(pass, &streams)?;
        self.head.forward(pass, x, states)
    }
}
