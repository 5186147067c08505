//! A model as a list of layers that add to the residual stream.

use denforge_formats::Result;
use denforge_kernels::{Backend, Batch};

use super::attention::{Attention, AttentionConfig};
use super::delta_net::{DeltaNet, DeltaNetConfig};
use super::experts::{Experts, ExpertsConfig};
use super::latent_attention::{LatentAttention, LatentConfig};
use super::mamba2::{MambaConfig, MambaMixer};
use super::{Builder, FeedForward, LoadedLayer, Normalization};
use crate::pass::{BoxedStage, Flow, Pass, Probes, Stage, State};

/// A layer with its hyperparameters. A number is the width of a network's hidden layer.
pub enum Layer {
    Attention(AttentionConfig),
    LatentAttention(LatentConfig),
    Mamba(MambaConfig),
    DeltaNet(DeltaNetConfig),
    FeedForward(usize),
    Experts(ExpertsConfig),
    SharedExperts(usize),
    GatedSharedExpert(usize),
}

impl Layer {
    fn load<B: Backend>(&self, build: Builder<B>) -> Result<Box<dyn LoadedLayer<B>>> {
        Ok(match self {
            Self::Attention(config) => Box::new(Attention::new(build, config)?),
            Self::LatentAttention(config) => Box::new(LatentAttention::new(build, config)?),
            Self::Mamba(config) => Box::new(MambaMixer::new(build, *config)?),
            Self::DeltaNet(config) => Box::new(DeltaNet::new(build, *config)?),
            Self::FeedForward(hidden) => Box::new(FeedForward::new(build, *hidden)?),
            Self::Experts(config) => Box::new(Experts::new(build, *config)?),
            Self::SharedExperts(hidden) => Box::new(FeedForward::shared(build, *hidden)?),
            Self::GatedSharedExpert(hidden) => Box::new(FeedForward::gated_shared(build, *hidden)?),
        })
    }
}

/// One stage, `x + a(norm(x)) + b(norm(x)) + ...`, for any number of layers.
pub struct Residual {
    norm_stem: &'static str,
    norm_source: &'static str,
    terms: Vec<Term>,
}

/// One stage for each of the family's parts.
pub type Block = Vec<Residual>;

struct Term {
    /// Where a checkpoint keeps the layer, within the block.
    module: &'static str,
    layer: Layer,
    scale: f32,
}

impl Residual {
    /// Takes the norm's name in GGUF and in a checkpoint.
    pub fn normed(norm_stem: &'static str, norm_source: &'static str) -> Self {
        Self { norm_stem, norm_source, terms: Vec::new() }
    }

    pub fn plus(self, module: &'static str, layer: Layer) -> Self {
        self.plus_scaled(module, layer, 1.0)
    }

    pub fn plus_scaled(mut self, module: &'static str, layer: Layer, scale: f32) -> Self {
        self.terms.push(Term { module, layer, scale });
        self
    }

    pub fn load<B: Backend>(&self, build: &mut Builder<B>) -> Result<BoxedStage<B>> {
        let norm = build.norm(self.norm_stem, self.norm_source)?;
        build.scope.writes_stream = true;
        let layers = self.terms.iter().map(|term| term.layer.load(build.within(term.module)));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        build.table.declare_channels(&norm.name, &Vec::from_iter(layers.iter().map(Box::as_ref)));
        let scales = self.terms.iter().map(|term| term.scale).collect();
        Ok(Box::new(LoadedResidual { norm, layers, scales }))
    }
}

struct LoadedResidual<B: Backend> {
    norm: Normalization<B>,
    layers: Vec<Box<dyn LoadedLayer<B>>>,
    scales: Vec<f32>,
}

impl<B: Backend> Stage<B> for LoadedResidual<B> {
    fn forward(&self, pass: &mut Pass<B>, mut x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let normed = self.norm.apply(pass.backend, &x)?;
        for (layer, &scale) in self.layers.iter().zip(&self.scales) {
            x = layer.forward(pass, &normed, states)?.add_to(pass, x, scale)?;
        }
        Ok(x)
    }

    fn probes(&self, backend: &B, batch: &Batch, x: &B::Buf) -> Result<Vec<Probes>> {
        let normed = self.norm.apply(backend, x)?;
        let mut probes = Vec::new();
        for layer in &self.layers {
            probes.extend(layer.probes(backend, batch, &normed)?);
        }
        Ok(probes)
    }
}
