//! How a stage gets its layers' input from the residual streams, and how it writes their output back.

use denforge_formats::Result;
use denforge_kernels::Backend;

use super::{Builder, ConnectionConfig, Mixer, Normalization, Reader};
use crate::params::Outline;
use crate::pass::{Flow, Linear, Pass};
use crate::tensors::Role;

/// A norm's stem in GGUF, and in a checkpoint.
#[derive(Clone, Copy)]
pub struct NormNames {
    pub stem: &'static str,
    pub source: &'static str,
}

#[derive(Clone, Copy)]
pub enum Access {
    /// One stream, to which the layers add.
    Normed(NormNames),
    /// A hyper-connection, and then a norm.
    Connected { stem: &'static str, config: ConnectionConfig, norm: NormNames },
    /// A low-rank mixer, which a checkpoint keeps in this module.
    Mixed { stem: &'static str, module: &'static str, rank: usize },
}

pub enum LoadedAccess<B: Backend> {
    Normed(Normalization<B>),
    Connected { reader: Reader<B>, norm: Normalization<B> },
    Mixed { mixer: Mixer<B>, injection: Linear<B> },
}

pub struct Reading<B: Backend> {
    pub input: B::Buf,
    /// For writing back to several streams.
    pub weights: Option<B::Buf>,
}

impl Access {
    pub fn load<B: Backend>(self, build: &mut Builder<B>) -> Result<LoadedAccess<B>> {
        Ok(match self {
            Self::Normed(norm) => LoadedAccess::Normed(build.norm(norm.stem, norm.source)?),
            Self::Connected { stem, config, norm } => {
                build.table.blocks_rotation = true;
                let reader = Reader::of_layer(build, config, stem)?;
                LoadedAccess::Connected { reader, norm: build.norm(norm.stem, norm.source)? }
            }
            Self::Mixed { stem, module, rank } => {
                let Outline { streams, width, .. } = *build.outline;
                let mixer = Mixer::of_block(build.within(module), stem, rank)?;
                let source = format!("{module}.block_inject_weight");
                let shape = [streams, streams * width];
                let injection = build.linear(&format!("{stem}_inject"), &source, shape, Role::Precise)?;
                LoadedAccess::Mixed { mixer, injection }
            }
        })
    }
}

impl<B: Backend> LoadedAccess<B> {
    /// The norm whose output is the layers' input.
    pub fn norm(&self) -> Option<&Normalization<B>> {
        match self {
            Self::Normed(norm) | Self::Connected { norm, .. } => Some(norm),
            Self::Mixed { .. } => None,
        }
    }

    pub fn read(&self, pass: &mut Pass<B>, streams: &B::Buf) -> Flow<Reading<B>> {
        let backend = pass.backend;
        Ok(match self {
            Self::Normed(norm) => Reading { input: norm.apply(backend, streams)?, weights: None },
            Self::Connected { reader, norm } => {
                let (x, weights) = reader.read(pass, streams)?;
                Reading { input: norm.apply(backend, &x)?, weights: Some(weights) }
            }
            Self::Mixed { mixer, injection } => {
                let normed = mixer.normalised(backend, streams)?;
                let input = mixer.mix(pass, &normed)?;
                let [logits] = pass.project(&normed, [injection])?;
                Reading { input, weights: Some(logits) }
            }
        })
    }

    /// For a reading that has weights.
    pub fn write(&self, backend: &B, mut streams: B::Buf, y: &B::Buf, weights: &B::Buf) -> Result<B::Buf> {
        match self {
            Self::Mixed { .. } => backend.inject(&mut streams, y, weights).map(|()| streams),
            _ => backend.write_streams(&streams, y, weights),
        }
    }
}
