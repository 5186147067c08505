//! A model as a list of layers that add to the residual stream.

use denforge_formats::Result;
use denforge_kernels::{Backend, Batch};

use super::attention::{Attention, AttentionConfig};
use super::delta_net::{DeltaNet, DeltaNetConfig};
use super::experts::{Experts, ExpertsConfig};
use super::latent_attention::{LatentAttention, LatentConfig};
use super::mamba2::{MambaConfig, MambaMixer};
use super::{Builder, FeedForward, LoadedLayer, Normalization, Update};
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

/// One stage, `x + a(norm(x)) + b(norm(x)) + ...`, for any number of layers. Each may have a norm after it.
pub struct Residual {
    norm: NormNames,
    terms: Vec<Term>,
}

/// One stage for each of the family's parts.
pub type Block = Vec<Residual>;

/// A norm's stem in GGUF, and in a checkpoint.
#[derive(Clone, Copy)]
struct NormNames {
    stem: &'static str,
    source: &'static str,
}

struct Term {
    /// Where a checkpoint keeps the layer, within the block.
    module: &'static str,
    layer: Layer,
    post_norm: Option<NormNames>,
    scale: f32,
}

impl Residual {
    /// Takes the norm's name in GGUF and in a checkpoint.
    pub fn normed(stem: &'static str, source: &'static str) -> Self {
        Self { norm: NormNames { stem, source }, terms: Vec::new() }
    }

    pub fn plus(self, module: &'static str, layer: Layer) -> Self {
        self.plus_scaled(module, layer, 1.0)
    }

    pub fn plus_scaled(mut self, module: &'static str, layer: Layer, scale: f32) -> Self {
        self.terms.push(Term { module, layer, post_norm: None, scale });
        self
    }

    /// Normalises the output of the layer that was added last.
    pub fn post_normed(mut self, stem: &'static str, source: &'static str) -> Self {
        let term = self.terms.last_mut().expect("a layer was just added");
        term.post_norm = Some(NormNames { stem, source });
        self
    }

    pub fn load<B: Backend>(&self, build: &mut Builder<B>) -> Result<BoxedStage<B>> {
        let norm = build.norm(self.norm.stem, self.norm.source)?;
        let terms = self.terms.iter().map(|term| term.load(build)).collect::<Result<Vec<_>>>()?;
        build.table.declare_channels(&norm.name, &Vec::from_iter(terms.iter().map(|term| &*term.layer)));
        Ok(Box::new(LoadedResidual { norm, readers: build.table.input_readers(), terms }))
    }
}

impl Term {
    fn load<B: Backend>(&self, build: &mut Builder<B>) -> Result<LoadedTerm<B>> {
        let mut within = build.within(self.module);
        within.scope.writes_stream = self.post_norm.is_none();
        let layer = self.layer.load(within)?;
        let post_norm = self.post_norm.map(|names| build.norm(names.stem, names.source)).transpose()?;
        // No matrix follows a post-norm, so its weights cannot be folded out of a rotation's way.
        build.table.blocks_rotation |= post_norm.is_some();
        Ok(LoadedTerm { layer, post_norm, scale: self.scale })
    }
}

struct LoadedResidual<B: Backend> {
    norm: Normalization<B>,
    /// The dense weights that read the norm's output.
    readers: Vec<String>,
    terms: Vec<LoadedTerm<B>>,
}

struct LoadedTerm<B: Backend> {
    layer: Box<dyn LoadedLayer<B>>,
    post_norm: Option<Normalization<B>>,
    scale: f32,
}

impl<B: Backend> Stage<B> for LoadedResidual<B> {
    fn forward(&self, pass: &mut Pass<B>, mut x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let normed = self.norm.apply(pass.backend, &x)?;
        pass.offer(&self.readers, &normed)?;
        for term in &self.terms {
            let mut update = term.layer.forward(pass, &normed, states)?;
            if let Some(norm) = &term.post_norm {
                let values = update.values(pass)?;
                update = Update::Values(norm.apply(pass.backend, &values)?);
            }
            x = update.add_to(pass, x, term.scale)?;
        }
        Ok(x)
    }

    fn probes(&self, backend: &B, batch: &Batch, x: &B::Buf) -> Result<Vec<Probes<B::Buf>>> {
        let normed = self.norm.apply(backend, x)?;
        let mut probes = Vec::new();
        for term in &self.terms {
            probes.extend(term.layer.probes(backend, batch, &normed)?);
        }
        Ok(probes)
    }
}
