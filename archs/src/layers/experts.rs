//! Routed experts.

use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, Gating, Router};
use serde_json::json;

use super::{Activation, Builder, Channels, LoadedLayer, Update};
use crate::config::MAX_EXPERTS;
use crate::params::*;
use crate::pass::{Flow, Linear, Pass, Stack, State};
use crate::tensors::{Origin, Role};

#[derive(Clone, Copy)]
pub struct ExpertsConfig {
    pub count: usize,
    /// How many a token takes.
    pub used: usize,
    pub width: usize,
    pub gating: Gating,
    /// Whether the chosen experts' weights are scaled to sum to one.
    pub normalised: bool,
    pub scale: f32,
    /// The router's stem in a checkpoint.
    pub router: &'static str,
    /// The checkpoint's name for a bias that joins the scores in the choice, but not in the weights.
    pub choice_bias: Option<&'static str>,
}

impl ExpertsConfig {
    /// Chosen by a softmax, and normalised.
    pub fn new(count: usize, used: usize, width: usize) -> Result<Self> {
        ensure!(
            count <= MAX_EXPERTS,
            "{count} experts are over the limit of {MAX_EXPERTS}; correct their number"
        );
        ensure!(used <= count, "each token uses {used} experts, but there are only {count}; correct it");
        let gating = Gating::Softmax;
        Ok(Self {
            count,
            used,
            width,
            gating,
            normalised: true,
            scale: 1.0,
            router: "gate",
            choice_bias: None,
        })
    }

    /// Experts of that kind in every layer. `used` is the architecture's [`EXPERTS_USED`].
    pub fn read(params: &mut Params, used: Param<usize>) -> Result<Self> {
        Self::read_as(params, EXPERTS, used, EXPERT_WIDTH)
    }

    /// The same, for an architecture with keys or defaults of its own.
    pub fn read_as(
        params: &mut Params,
        count: Param<usize>,
        used: Param<usize>,
        width: Param<usize>,
    ) -> Result<Self> {
        params.config.only("mlp_only_layers", [json!([])])?;
        params.config.only("decoder_sparse_step", [1])?;
        params.keys.only(ROUTED_SCALE.key, 1.0)?;
        Self::new(params.get(count)?, params.get(used)?, params.get(width)?)
    }
}

/// Picks each token's experts.
pub struct Routing<B: Backend> {
    config: ExpertsConfig,
    scorer: Linear<B>,
    router: Router<B::Buf>,
    /// Each token id's experts, where the scores only weight them.
    pub lookup: Option<B::Matrix>,
}

impl<B: Backend> Routing<B> {
    pub fn new(build: &mut Builder<B>, config: ExpertsConfig) -> Result<Self> {
        let ExpertsConfig { count, used, gating, normalised, scale, .. } = config;
        let scorer =
            build.linear("ffn_gate_inp", config.router, [count, build.outline.width], Role::Float)?;
        let bias = config
            .choice_bias
            .map(|source| build.vector("exp_probs_b.bias", source, &[count], Origin::Copied));
        let router = Router { gating, top_k: used, normalised, scale, bias: bias.transpose()? };
        Ok(Self { config, scorer, router, lookup: None })
    }
}

pub struct Experts<B: Backend> {
    routing: Routing<B>,
    gate: Stack<B>,
    up: Stack<B>,
    down: Stack<B>,
    activation: Activation,
}

impl<B: Backend> Experts<B> {
    pub fn new(mut build: Builder<B>, config: ExpertsConfig) -> Result<Self> {
        let routing = Routing::new(&mut build, config)?;
        Self::routed_by(&mut build, routing)
    }

    pub fn routed_by(build: &mut Builder<B>, routing: Routing<B>) -> Result<Self> {
        let ExpertsConfig { count, width: hidden, .. } = routing.config;
        let width = build.outline.width;
        let sources = build.names.projections;
        let reads = build.table.new_group();
        let writes = build.table.new_group();
        let mut build = build.within("experts.*");
        let gate = build.experts("ffn_gate_exps", sources[0], [count, hidden, width], reads)?;
        let up = build.experts("ffn_up_exps", sources[1], [count, hidden, width], reads)?;
        build.may_fuse("ffn_gate_up_exps");
        let down = build.experts("ffn_down_exps", sources[2], [count, width, hidden], writes)?;
        Ok(Self { routing, gate, up, down, activation: Activation::SWIGLU })
    }

    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Those around the experts of [`Self::apply`], whose input this norm gives.
    pub fn channels_after(&self, norm: &str) -> impl Iterator<Item = Channels> {
        [Channels::new(norm, &[&self.gate.name, &self.up.name])].into_iter().chain(self.inner_channels())
    }

    /// The router reads `scored`, and the experts `x`.
    pub fn apply(&self, pass: &mut Pass<B>, scored: &B::Buf, x: &B::Buf) -> Flow<B::Buf> {
        self.update(pass, scored, x)?.values(pass)
    }

    fn update(&self, pass: &mut Pass<B>, scored: &B::Buf, x: &B::Buf) -> Flow<Update<'_, B>> {
        let Pass { backend, batch, .. } = *pass;
        let [logits] = pass.project(scored, [&self.routing.scorer])?;
        let fixed = self.routing.lookup.as_ref().map(|table| backend.embed(table, batch, 1)).transpose()?;
        let routes = backend.route(&logits, &self.routing.router, fixed)?;
        let [gate, up] = pass.project_routed(x, &routes, [&self.gate, &self.up], None)?;
        let hidden = self.activation.apply(backend, gate, up)?;
        Ok(Update::Routed { hidden, routes, down: &self.down })
    }
}

impl<B: Backend> LoadedLayer<B> for Experts<B> {
    fn readers(&self) -> Vec<&str> {
        vec![&self.gate.name, &self.up.name, &self.routing.scorer.name]
    }

    fn inner_channels(&self) -> Option<Channels> {
        self.activation.is_linear_in_up().then(|| Channels::new(&self.up.name, &[&self.down.name]))
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, _: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        self.update(pass, x, x)
    }
}
