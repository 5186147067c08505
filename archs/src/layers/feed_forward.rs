//! The feed-forward network, as a dense layer or as shared experts.

use denforge_formats::Result;
use denforge_kernels::{Backend, Gate};

use super::{Builder, Channels, LoadedLayer, Order, Update};
use crate::pass::{Flow, Linear, Pass, State};
use crate::tensors::{Place, Role};

#[derive(Clone, Copy)]
pub enum Activation {
    /// The limit clamps both inputs; it may be infinite.
    Swiglu {
        limit: f32,
    },
    Geglu,
    /// Of `up` alone, in a network with no gate.
    SquaredRelu,
}

impl Default for Activation {
    fn default() -> Self {
        Self::Swiglu { limit: f32::INFINITY }
    }
}

impl Activation {
    pub(super) fn has_gate(self) -> bool {
        !matches!(self, Self::SquaredRelu)
    }

    pub(super) fn is_linear_in_up(self) -> bool {
        self.has_gate() && !matches!(self, Self::Swiglu { limit } if limit.is_finite())
    }

    /// Without a gate, `up` is its own.
    pub fn apply<B: Backend>(self, backend: &B, gate: Option<B::Buf>, mut up: B::Buf) -> Result<B::Buf> {
        let mut gate = gate.map_or_else(|| backend.copy(&up), Ok)?;
        match self {
            Self::Swiglu { limit } => backend.swiglu(&mut gate, &up, limit).map(|()| gate),
            Self::Geglu => backend.gate(&mut up, &gate, Gate::Gelu).map(|()| up),
            Self::SquaredRelu => backend.gate(&mut up, &gate, Gate::Relu).map(|()| up),
        }
    }
}

pub struct FeedForward<B: Backend> {
    gate: Option<Linear<B>>,
    up: Linear<B>,
    down: Linear<B>,
    activation: Activation,
    /// Gives each token one gate for its whole output.
    output_gate: Option<Linear<B>>,
}

impl<B: Backend> FeedForward<B> {
    pub fn new(build: Builder<B>, hidden: usize) -> Result<Self> {
        Self::named(build, hidden, ["ffn_gate", "ffn_up", "ffn_down"])
    }

    /// Experts that every token goes through. Side by side, they are one network.
    pub fn shared(build: Builder<B>, hidden: usize) -> Result<Self> {
        Self::named(build, hidden, ["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"])
    }

    /// A shared expert with a gate, both within the builder's module.
    pub fn gated_shared(mut build: Builder<B>, hidden: usize) -> Result<Self> {
        let shape = [1, build.outline.width];
        let output_gate = Some(build.linear(
            "ffn_gate_inp_shexp",
            "shared_expert_gate",
            shape,
            Role::Float.at(Place::ReadsStream),
        )?);
        Ok(Self { output_gate, ..Self::shared(build.within("shared_expert"), hidden)? })
    }

    fn named(mut build: Builder<B>, hidden: usize, stems: [&str; 3]) -> Result<Self> {
        let width = build.outline.width;
        let sources = build.names.projections;
        let reads = build.table.stage_input();
        let writes = build.last_input();
        let activation = build.outline.activation;
        let gate = activation.has_gate().then(|| build.linear(stems[0], sources[0], [hidden, width], reads));
        let network = Self {
            gate: gate.transpose()?,
            up: build.linear(stems[1], sources[1], [hidden, width], reads)?,
            down: build.linear(stems[2], sources[2], [width, hidden], writes)?,
            activation,
            output_gate: None,
        };
        let firsts: Vec<&str> = network.gate.iter().chain([&network.up]).map(|layer| &*layer.name).collect();
        build.table.orders.push(Order::of_neurons(hidden, &firsts, &network.down.name));
        Ok(network)
    }

    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}

impl<B: Backend> LoadedLayer<B> for FeedForward<B> {
    fn inner_channels(&self) -> Option<Channels> {
        self.activation.is_linear_in_up().then(|| Channels::new(&self.up.name, &[&self.down.name]))
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, _: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let (gate, up) = match &self.gate {
            Some(gate) => pass.project(x, [gate, &self.up]).map(|[gate, up]| (Some(gate), up))?,
            None => pass.project(x, [&self.up]).map(|[up]| (None, up))?,
        };
        let input = self.activation.apply(pass.backend, gate, up)?;
        let Some(output_gate) = &self.output_gate else {
            return Ok(Update::Projection { input, output: &self.down });
        };
        let [gates] = pass.project(x, [output_gate])?;
        Ok(Update::Gated { input, gates, output: &self.down })
    }
}
