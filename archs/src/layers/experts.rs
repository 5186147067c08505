//! Routed experts.

use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, ExpertGroups, Gating, Router};
use serde_json::json;

use super::{Activation, Builder, Channels, LoadedLayer, Order, Side, Update};
use crate::config::MAX_EXPERTS;
use crate::params::*;
use crate::pass::{Flow, Linear, Pass, Stack, State};
use crate::tensors::{Origin, Place, Role};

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
    pub groups: Option<ExpertGroups>,
    /// The experts' own width of input and output, if projections lead to it and back.
    pub latent: Option<usize>,
    /// Whether each of an expert's projections has a bias.
    pub biased: bool,
}

const CHOICE_BIAS: &str = "exp_probs_b.bias";
const GROUPS: Param<usize> = size("expert_group_count").config(&["n_group"]).file_default(1);
const GROUPS_USED: Param<usize> = size("expert_group_used_count").config(&["topk_group"]).file_default(1);

/// What transformers takes where a config says nothing of DeepSeek V3's router.
#[derive(Clone, Copy)]
pub struct RouterDefaults {
    pub groups: ExpertGroups,
    pub scale: f32,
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
            groups: None,
            latent: None,
            biased: false,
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

    /// With DeepSeek V3's router: sigmoids, a bias for the choice, and perhaps groups.
    pub fn with_biased_router(self, params: &mut Params, defaults: RouterDefaults) -> Result<Self> {
        params.config.only("scoring_func", ["sigmoid"])?;
        params.config.only("topk_method", ["noaux_tc"])?;
        let count = params.require(GROUPS.default(defaults.groups.count))?;
        let used = params.require(GROUPS_USED.default(defaults.groups.used))?;
        // Keeping every group is having none, which is the only way that llama.cpp takes it.
        let groups = (used < count).then_some(ExpertGroups { count, used });
        let size = self.count / count;
        ensure!(
            groups.is_none() || (self.count.is_multiple_of(count) && size >= 2 && used * size >= self.used),
            "{} of {} experts cannot be chosen from {used} of {count} groups; correct n_group and topk_group",
            self.used,
            self.count
        );
        params.set(GROUPS, groups.map_or(1, |groups| groups.count));
        params.set(GROUPS_USED, groups.map_or(1, |groups| groups.used));
        let scale = ROUTED_SCALE.config(&["routed_scaling_factor"]).default(defaults.scale).file_default(1.0);
        Ok(Self {
            gating: Gating::Sigmoid,
            normalised: params.get(NORMALISED.default(true).file_default(false))?,
            scale: params.get(scale)?,
            choice_bias: Some("gate.e_score_correction_bias"),
            groups,
            ..self
        })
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
        let ExpertsConfig { count, used, gating, normalised, scale, groups, .. } = config;
        let reads = Role::Float.at(Place::ReadsStream);
        let scorer = build.linear("ffn_gate_inp", config.router, [count, build.outline.width], reads)?;
        let bias =
            config.choice_bias.map(|source| build.vector(CHOICE_BIAS, source, &[count], Origin::Copied));
        let router = Router { gating, top_k: used, normalised, scale, bias: bias.transpose()?, groups };
        Ok(Self { config, scorer, router, lookup: None })
    }
}

pub struct Experts<B: Backend> {
    routing: Routing<B>,
    /// To the latent width, and back.
    latent: Option<[Linear<B>; 2]>,
    gate: Option<Stack<B>>,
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
        let ExpertsConfig { count, width: hidden, latent, .. } = routing.config;
        let Outline { width: outer, activation, .. } = *build.outline;
        let width = latent.unwrap_or(outer);
        let sources = build.names.projections;
        let enter = latent.map(|_| {
            let reads = build.table.stage_input();
            build.unscaled("ffn_latent_down", "fc1_latent_proj", [width, outer], reads)
        });
        let (first_place, last_place) = match latent {
            Some(_) => (Place::Inner, Place::Last),
            None => (Place::ReadsStream, build.last_place()),
        };
        let reads = Role::Experts { group: build.table.new_group() }.at(first_place);
        let writes = Role::Experts { group: build.table.new_group() }.at(last_place);
        let mut each = build.within("experts.*");
        let mut first = |stem, source| each.experts(stem, source, [count, hidden, width], reads);
        let gate = activation.has_gate().then(|| first("ffn_gate_exps", sources[0])).transpose()?;
        let up = first("ffn_up_exps", sources[1])?;
        let down = each.experts("ffn_down_exps", sources[2], [count, width, hidden], writes)?;
        let mut latent = None;
        if let Some(enter) = enter {
            let leaves = build.last_input();
            latent =
                Some([enter?, build.unscaled("ffn_latent_up", "fc2_latent_proj", [outer, width], leaves)?]);
        }
        let mut experts = Self { routing, latent, gate, up, down, activation };
        if experts.routing.config.biased {
            return experts.load_biases(build).map(|()| experts);
        }
        build.table.orders.extend(experts.order(&build.scope.name(CHOICE_BIAS)));
        build.table.orders.push(Order::of_neurons(hidden, &experts.firsts(), &experts.down.name));
        Ok(experts)
    }

    /// In a checkpoint, the gate's and the up's take turns. No order or rotation knows of them.
    fn load_biases(&mut self, build: &mut Builder<B>) -> Result<()> {
        let ExpertsConfig { count, width: hidden, .. } = self.routing.config;
        let width = build.outline.width;
        build.table.blocks_rotation = true;
        let mut load = |stem: &str, source: &str, columns: usize, origin: Origin| {
            let values = build.values(&format!("{stem}.bias"), source, &[count, columns], origin)?;
            build.upload(&values, columns).map(Some)
        };
        if let Some(gate) = &mut self.gate {
            gate.biases =
                load("ffn_gate_exps", "experts.gate_up_proj_bias", hidden, Origin::EveryOtherColumn(0))?;
        }
        self.up.biases =
            load("ffn_up_exps", "experts.gate_up_proj_bias", hidden, Origin::EveryOtherColumn(1))?;
        self.down.biases = load("ffn_down_exps", "experts.down_proj_bias", width, Origin::Copied)?;
        Ok(())
    }

    /// `None` where a table names each token's experts.
    fn order(&self, choice_bias: &str) -> Option<Order> {
        let ExpertsConfig { count, groups, .. } = self.routing.config;
        let order = Order::new(count, groups.map_or(count, |groups| count / groups.count))
            .of_units(Side::Rows, &[&self.routing.scorer.name])
            .of_units(Side::Columns, &[choice_bias])
            .of_units(Side::Parts, &self.firsts())
            .of_units(Side::Parts, &[&self.down.name]);
        self.routing.lookup.is_none().then_some(order)
    }

    /// The stacks that read the experts' input.
    fn firsts(&self) -> Vec<&str> {
        self.gate.iter().chain([&self.up]).map(|stack| &*stack.name).collect()
    }

    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Those around the experts of [`Self::apply`], whose input `norm` gives, and the router's.
    pub fn channels_after(&self, norm: &str, router_norm: &str) -> impl Iterator<Item = Channels> {
        let router = Channels::new(router_norm, &[&self.routing.scorer.name]).unsmoothed();
        [router, Channels::new(norm, &self.firsts())].into_iter().chain(self.inner_channels())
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
        let narrowed = self.latent.as_ref().map(|[enter, _]| pass.project(x, [enter])).transpose()?;
        let x = narrowed.as_ref().map_or(x, |[narrowed]| narrowed);
        let (gate, up) = match &self.gate {
            Some(gate) => {
                pass.project_routed(x, &routes, [gate, &self.up], None).map(|[gate, up]| (Some(gate), up))?
            }
            None => pass.project_routed(x, &routes, [&self.up], None).map(|[up]| (None, up))?,
        };
        let hidden = self.activation.apply(backend, gate, up)?;
        let routed = Update::Routed { hidden, routes, down: &self.down };
        let Some([_, leave]) = &self.latent else { return Ok(routed) };
        Ok(Update::Projection { input: routed.values(pass)?, output: leave })
    }
}

impl<B: Backend> LoadedLayer<B> for Experts<B> {
    fn inner_channels(&self) -> Option<Channels> {
        self.activation.is_linear_in_up().then(|| Channels::new(&self.up.name, &[&self.down.name]))
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, _: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        self.update(pass, x, x)
    }
}
