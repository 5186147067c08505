//! A model as a list of layers that add to the residual stream.

use denforge_formats::Result;
use denforge_kernels::{Backend, Batch};

use super::access::{Access, LoadedAccess, NormNames, Reading};
use super::attention::{Attention, AttentionConfig};
use super::carriage::Carriage;
use super::delta_net::{DeltaNet, DeltaNetConfig};
use super::ends::scaled;
use super::experts::{Experts, ExpertsConfig};
use super::feed_forward::FusedFeedForward;
use super::kimi_delta::{KimiDelta, KimiDeltaConfig};
use super::latent_attention::{LatentAttention, LatentConfig, Selection};
use super::mamba2::{MambaConfig, MambaMixer};
use super::ngrams::{NgramConfig, NgramLayer};
use super::{Builder, ConnectionConfig, FeedForward, LoadedLayer, Normalization, Update};
use crate::params::Outline;
use crate::pass::{BoxedStage, Flow, Halt, Pass, Probes, Stage, State};

/// A layer with its hyperparameters. A number is the width of a network's hidden layer.
pub enum Layer {
    Attention(AttentionConfig),
    LatentAttention(LatentConfig),
    Mamba(MambaConfig),
    DeltaNet(DeltaNetConfig),
    KimiDelta(KimiDeltaConfig),
    FeedForward(usize),
    FusedFeedForward(usize),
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
            Self::KimiDelta(config) => Box::new(KimiDelta::new(build, *config)?),
            Self::FusedFeedForward(hidden) => Box::new(FusedFeedForward::new(build, *hidden)?),
            Self::FeedForward(hidden) => Box::new(FeedForward::new(build, *hidden)?),
            Self::Experts(config) => Box::new(Experts::new(build, *config)?),
            Self::SharedExperts(hidden) => Box::new(FeedForward::shared(build, *hidden)?),
            Self::GatedSharedExpert(hidden) => Box::new(FeedForward::gated_shared(build, *hidden)?),
        })
    }
}

/// One stage, `x + a(norm(x)) + b(norm(x)) + ...`, for any number of layers. Each may have a norm after it.
pub struct Residual {
    /// Adds to the streams before they are read.
    ngrams: Option<NgramConfig>,
    access: Access,
    terms: Vec<Term>,
    /// Whether an indexer's choice comes in with the residual, and whether it goes on.
    carries: [bool; 2],
}

/// One stage for each of the family's parts.
pub type Block = Vec<Residual>;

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
        Self::new(Access::Normed(NormNames { stem, source }))
    }

    /// With a low-rank mixer in place of the norm. Takes its name in GGUF and in a checkpoint.
    pub fn mixed(stem: &'static str, module: &'static str, rank: usize) -> Self {
        Self::new(Access::Mixed { stem, module, rank })
    }

    fn new(access: Access) -> Self {
        Self { ngrams: None, access, terms: Vec::new(), carries: [false; 2] }
    }

    /// Puts a hyper-connection of this name before its norm.
    pub fn connected(self, stem: &'static str, config: ConnectionConfig) -> Self {
        let Access::Normed(norm) = self.access else { return self };
        Self { access: Access::Connected { stem, config, norm }, ..self }
    }

    pub fn after_ngrams(self, ngrams: Option<NgramConfig>) -> Self {
        Self { ngrams, ..self }
    }

    fn selection(&self) -> Option<Selection> {
        self.terms.iter().find_map(|term| match &term.layer {
            Layer::LatentAttention(config) => Some(config.selection),
            _ => None,
        })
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
        let ngrams =
            self.ngrams.as_ref().map(|config| NgramLayer::new(build.within("ple"), config)).transpose()?;
        let access = self.access.load(build)?;
        let has_one_stream = matches!(self.access, Access::Normed(_));
        let terms =
            self.terms.iter().map(|term| term.load(build, has_one_stream)).collect::<Result<Vec<_>>>()?;
        let layers = Vec::from_iter(terms.iter().map(|term| &*term.layer));
        match access.norm() {
            Some(norm) => build.table.declare_channels(&norm.name, &layers),
            None => build.table.channels.extend(layers.iter().filter_map(|layer| layer.inner_channels())),
        }
        let stage = Box::new(LoadedResidual { ngrams, access, readers: build.table.input_readers(), terms });
        if self.carries == [false; 2] {
            return Ok(stage);
        }
        build.table.blocks_rotation = true;
        let width = build.outline.streams * build.outline.width;
        Ok(Box::new(Carriage { stage, width, continues: self.carries[1] }))
    }
}

/// Has each choice of an indexer travel as far as the last layer that borrows it.
pub fn carry_selections(blocks: &mut [Block], outline: &mut Outline) {
    let mut is_needed = false;
    for stage in blocks[..outline.layers].iter_mut().flatten().rev() {
        let goes_on = is_needed;
        match stage.selection() {
            Some(Selection::Borrowed) => is_needed = true,
            Some(Selection::Own(indexer)) if is_needed => {
                outline.carried = outline.carried.max(indexer.most_positions());
                is_needed = false;
            }
            _ => {}
        }
        stage.carries = [is_needed, goes_on];
    }
}

impl Term {
    fn load<B: Backend>(&self, build: &mut Builder<B>, has_one_stream: bool) -> Result<LoadedTerm<B>> {
        let mut within = build.within(self.module);
        within.scope.writes_stream = has_one_stream && self.post_norm.is_none();
        let layer = self.layer.load(within)?;
        let mut post_norm = self.post_norm.map(|names| build.norm(names.stem, names.source)).transpose()?;
        if let Some(post_norm) = &mut post_norm {
            post_norm.norm.epsilon = build.outline.post_norm_epsilon.unwrap_or(post_norm.norm.epsilon);
            // No matrix follows a post-norm, so its weights cannot be folded out of a rotation's way.
            build.table.blocks_rotation = true;
        }
        Ok(LoadedTerm { layer, post_norm, scale: self.scale })
    }
}

struct LoadedResidual<B: Backend> {
    ngrams: Option<NgramLayer<B>>,
    access: LoadedAccess<B>,
    /// The dense weights that read the layers' input.
    readers: Vec<String>,
    terms: Vec<LoadedTerm<B>>,
}

struct LoadedTerm<B: Backend> {
    layer: Box<dyn LoadedLayer<B>>,
    post_norm: Option<Normalization<B>>,
    scale: f32,
}

impl<B: Backend> LoadedResidual<B> {
    /// With no `sum` to add to, it starts from the first term: a card cannot replay a step that makes zeros.
    fn add_terms(
        &self,
        pass: &mut Pass<B>,
        input: &B::Buf,
        mut sum: Option<B::Buf>,
        states: &mut [&mut State<B>],
    ) -> Flow<B::Buf> {
        for term in &self.terms {
            let mut update = term.layer.forward(pass, input, states)?;
            if let Some(norm) = &term.post_norm {
                let values = update.values(pass)?;
                update = Update::Values(norm.apply(pass.backend, &values)?);
            } else if !matches!(self.access, LoadedAccess::Normed(_)) {
                // The sum is not the stream, so a tap must not take it for that.
                update = Update::Values(update.values(pass)?);
            }
            sum = Some(match sum {
                Some(sum) => update.add_to(pass, sum, term.scale)?,
                None => scaled(pass.backend, update.values(pass)?, term.scale)?,
            });
        }
        Ok(sum.expect("a stage has a layer"))
    }
}

impl<B: Backend> Stage<B> for LoadedResidual<B> {
    fn forward(&self, pass: &mut Pass<B>, mut x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        if let Some(ngrams) = &self.ngrams {
            ngrams.add_to(pass, &mut x, states)?;
        }
        let Reading { input, weights } = self.access.read(pass, &x)?;
        pass.offer(&self.readers, &input)?;
        let Some(weights) = weights else { return self.add_terms(pass, &input, Some(x), states) };
        let y = self.add_terms(pass, &input, None, states)?;
        Ok(self.access.write(backend, x, &y, &weights)?)
    }

    /// The layers that have probes never come after n-grams.
    fn probes(&self, backend: &B, batch: &Batch, x: &B::Buf) -> Result<Vec<Probes<B::Buf>>> {
        let reading = self.access.read(&mut Pass::new(backend, batch), x).map_err(Halt::into_error)?;
        let mut probes = Vec::new();
        for term in &self.terms {
            probes.extend(term.layer.probes(backend, batch, &reading.input)?);
        }
        Ok(probes)
    }
}
