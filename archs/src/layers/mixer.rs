//! Qwen 4's low-rank mixer, which makes one input of several streams in place of a norm.

use denforge_formats::Result;
use denforge_kernels::{Backend, Gate};

use super::{Builder, Normalization};
use crate::params::Outline;
use crate::pass::{Flow, Linear, Pass};
use crate::tensors::Role;

pub struct Mixer<B: Backend> {
    streams: usize,
    norm: Normalization<B>,
    down: Linear<B>,
    up: Linear<B>,
}

impl<B: Backend> Mixer<B> {
    /// A block's, whose matrices may be quantized. `stem` starts its GGUF names.
    pub fn of_block(build: Builder<B>, stem: &str, rank: usize) -> Result<Self> {
        let roles = [build.table.new_input(), build.table.new_input()];
        Self::new(build, stem, rank, roles)
    }

    /// The one before a head.
    pub fn of_head(build: Builder<B>, stem: &str, rank: usize) -> Result<Self> {
        Self::new(build, stem, rank, [Role::Precise; 2])
    }

    fn new(mut build: Builder<B>, stem: &str, rank: usize, roles: [Role; 2]) -> Result<Self> {
        let Outline { streams, width, .. } = *build.outline;
        let all = streams * width;
        build.table.blocks_rotation = true;
        Ok(Self {
            streams,
            norm: build.norm_of_streams(&format!("{stem}_norm"), "hc_norm")?,
            down: build.unscaled(&format!("{stem}_down"), "input_mix_weight_down", [rank, all], roles[0])?,
            up: build.unscaled(&format!("{stem}_up"), "input_mix_weight_up", [all, rank], roles[1])?,
        })
    }

    pub fn normalised(&self, backend: &B, streams: &B::Buf) -> Result<B::Buf> {
        self.norm.apply(backend, streams)
    }

    /// Takes the normalised streams.
    pub fn mix(&self, pass: &mut Pass<B>, normed: &B::Buf) -> Flow<B::Buf> {
        let backend = pass.backend;
        let [mut hidden] = pass.project(normed, [&self.down])?;
        backend.scale(&mut hidden, 1.0 / self.streams as f32)?;
        let gates = backend.copy(&hidden)?;
        backend.gate(&mut hidden, &gates, Gate::Sigmoid)?;
        let [gates] = pass.project(&hidden, [&self.up])?;
        Ok(backend.average_streams(normed, Some(&gates), self.streams)?)
    }
}
