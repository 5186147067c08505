//! The Mamba-2 mixer: a short convolution and a selective scan. Its state has the same size at every length.

use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, Convolution, Scan};

use super::{Builder, Channels, LoadedLayer, Normalization, Update};
use crate::config::MAX_SIZE;
use crate::pass::{Flow, Linear, Memory, Pass, State};
use crate::tensors::Origin;

#[derive(Clone, Copy)]
pub struct MambaConfig {
    pub taps: usize,
    pub inner: usize,
    pub state_size: usize,
    pub heads: usize,
    pub groups: usize,
    /// The least and the greatest time step.
    pub step_limits: [f32; 2],
    /// A checkpoint without one gets zeros.
    pub convolution_bias: bool,
}

impl MambaConfig {
    pub fn checked(self) -> Result<Self> {
        let Self { inner, heads, groups, step_limits: [low, high], .. } = self;
        ensure!(inner <= MAX_SIZE, "the inner size {inner} is impossibly large; correct it");
        ensure!(
            inner.is_multiple_of(heads),
            "the inner size {inner} does not divide into {heads} heads; correct it"
        );
        ensure!(
            heads.is_multiple_of(groups),
            "{heads} heads cannot share {groups} groups evenly; correct n_groups"
        );
        ensure!(low <= high, "time_step_limit is [{low}, {high}], which is no range; correct it");
        Ok(self)
    }
}

pub struct MambaMixer<B: Backend> {
    input: Linear<B>,
    output: Linear<B>,
    convolution: Convolution<B::Buf>,
    scan: Scan<B::Buf>,
    gated_norm: Normalization<B>,
}

impl<B: Backend> MambaMixer<B> {
    pub fn new(mut build: Builder<B>, config: MambaConfig) -> Result<Self> {
        let MambaConfig { taps, inner, state_size, heads, groups, step_limits, .. } = config;
        let width = build.outline.width;
        let head_dim = inner / heads;
        // `v`, `B` and `C` go through the convolution.
        let channels = inner + 2 * groups * state_size;
        let bias_origin = if config.convolution_bias { Origin::Copied } else { Origin::Zeros };
        let norm_origin = Origin::Reshaped(vec![inner]);
        let reads = build.table.stage_input();
        let writes = build.last_input();
        build.table.memories.push(Memory::Recent { rows: taps, columns: channels });
        build.table.memories.push(Memory::Recent { rows: heads, columns: state_size * head_dim });
        Ok(Self {
            input: build.linear("ssm_in", "in_proj", [inner + channels + heads, width], reads)?,
            output: build.linear("ssm_out", "out_proj", [width, inner], writes)?,
            convolution: Convolution {
                first_column: inner,
                taps: build.taps(channels, taps)?,
                bias: build.vector("ssm_conv1d.bias", "conv1d.bias", &[channels], bias_origin)?,
            },
            scan: Scan {
                heads,
                head_dim,
                groups,
                state_size,
                step_limits,
                step_bias: build.vector("ssm_dt.bias", "dt_bias", &[heads], Origin::Copied)?,
                decay: build.vector("ssm_a", "A_log", &[heads, 1], Origin::NegatedExp)?,
                skip: build.vector("ssm_d", "D", &[heads, 1], Origin::Reshaped(vec![heads]))?,
            },
            gated_norm: Normalization {
                name: build.scope.name("ssm_norm.weight"),
                weight: build.vector(
                    "ssm_norm.weight",
                    "norm.weight",
                    &[groups, inner / groups],
                    norm_origin,
                )?,
                norm: build.norm_over(inner / groups),
            },
        })
    }
}

impl<B: Backend> LoadedLayer<B> for MambaMixer<B> {
    fn inner_channels(&self) -> Option<Channels> {
        Some(Channels::new(&self.gated_norm.name, &[&self.output.name]))
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let Pass { backend, batch, .. } = *pass;
        let [projected] = pass.project(x, [&self.input])?;
        let convolved =
            backend.convolve(&projected, &self.convolution, batch, &mut State::recent_of(states, 0))?;
        let y =
            backend.scan([&projected, &convolved], &self.scan, batch, &mut State::recent_of(states, 1))?;
        Ok(Update::Projection { input: self.gated_norm.apply(backend, &y)?, output: &self.output })
    }
}
