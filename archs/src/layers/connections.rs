//! Hyper-connections: how a layer reads the four residual streams and writes to them.

use denforge_formats::Result;
use denforge_kernels::{Backend, HyperConnection, Norm, STREAM_WEIGHTS, STREAMS};

use super::Builder;
use crate::params::*;
use crate::pass::{Flow, Linear, Pass};
use crate::tensors::{Origin, Role};

pub const STREAM_COUNT: Param<usize> = size("hyper_connection.count");
const ITERATIONS: Param<usize> =
    size("hyper_connection.sinkhorn_iterations").config(&["hc_sinkhorn_iters"]).default(20);
const SINKHORN_EPSILON: Param<f32> = positive("hyper_connection.epsilon")
    .config(&["hc_eps"])
    .parsed_by(|config, key| Ok(config.number(key)?.map(|number| number as f32)))
    .default(1e-6)
    .file_default(0.0);

/// Of Sinkhorn's normalisation.
#[derive(Clone, Copy)]
pub struct ConnectionConfig {
    iterations: usize,
    epsilon: f32,
}

impl ConnectionConfig {
    pub fn read(params: &mut Params) -> Result<Self> {
        params.outline.streams = params.fixed(STREAM_COUNT.config(&["hc_mult"]), STREAMS)?;
        let iterations = params.get(ITERATIONS)?;
        check_limit("the number of Sinkhorn iterations", iterations, 1000)?;
        Ok(Self { iterations, epsilon: params.require(SINKHORN_EPSILON)? })
    }

    /// Apart from the other keys, since DeepSeek V4's files have it later.
    pub fn write_epsilon(self, params: &mut Params) {
        params.set(SINKHORN_EPSILON, self.epsilon);
    }
}

/// Makes one input of the four streams.
pub struct Reader<B: Backend> {
    norm: Norm,
    mixer: Linear<B>,
    connection: HyperConnection<B::Buf>,
}

impl<B: Backend> Reader<B> {
    pub fn of_layer(build: &mut Builder<B>, config: ConnectionConfig, stem: &str) -> Result<Self> {
        Self::new(build, config, stem, stem, STREAM_WEIGHTS, 3)
    }

    /// The head writes nothing back, so it has only the weights for reading, and their one scale.
    pub fn of_head(build: &mut Builder<B>, config: ConnectionConfig) -> Result<Self> {
        Self::new(build, config, "output_hc", "hc_head", STREAMS, 1)
    }

    fn new(
        build: &mut Builder<B>,
        config: ConnectionConfig,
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
            iterations: config.iterations,
            epsilon: config.epsilon,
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
    pub fn read(&self, pass: &mut Pass<B>, streams: &B::Buf) -> Flow<(B::Buf, B::Buf)> {
        let weights = self.weights(pass, streams)?;
        Ok((pass.backend.read_streams(streams, &weights)?, weights))
    }
}
