//! The feed-forward network, as a dense layer or as shared experts.

use denforge_formats::Result;
use denforge_kernels::{Backend, Gate, Swiglu};

use super::{Builder, Channels, LoadedLayer, Order, Update};
use crate::pass::{Flow, Linear, Pass, State};
use crate::tensors::{Place, Role};

#[derive(Clone, Copy)]
pub enum Activation {
    Swiglu(Swiglu),
    Geglu,
    /// Of `up` alone, in a network with no gate.
    SquaredRelu,
}

impl Default for Activation {
    fn default() -> Self {
        Self::Swiglu(Swiglu::PLAIN)
    }
}

impl Activation {
    pub(super) fn has_gate(self) -> bool {
        !matches!(self, Self::SquaredRelu)
    }

    pub(super) fn is_linear_in_up(self) -> bool {
        self.has_gate()
            && !matches!(self, Self::Swiglu(swiglu) if swiglu.limit.is_finite() || swiglu.offset != 0.0)
    }

    /// Without a gate, `up` is its own.
    pub fn apply<B: Backend>(self, backend: &B, gate: Option<B::Buf>, mut up: B::Buf) -> Result<B::Buf> {
        let mut gate = gate.map_or_else(|| backend.copy(&up), Ok)?;
        match self {
            Self::Swiglu(swiglu) => backend.swiglu(&mut gate, &up, swiglu).map(|()| gate),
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

/// A network whose gate and up projections are one matrix, with the gate's rows first.
pub struct FusedFeedForward<B: Backend> {
    gate_and_up: Linear<B>,
    down: Linear<B>,
    activation: Activation,
}

impl<B: Backend> FusedFeedForward<B> {
    pub fn new(mut build: Builder<B>, hidden: usize) -> Result<Self> {
        let width = build.outline.width;
        let reads = build.table.stage_input();
        let writes = build.last_input();
        Ok(Self {
            gate_and_up: build.linear("ffn_up", "gate_up_proj", [2 * hidden, width], reads)?,
            down: build.linear("ffn_down", "down_proj", [width, hidden], writes)?,
            activation: build.outline.activation,
        })
    }
}

impl<B: Backend> LoadedLayer<B> for FusedFeedForward<B> {
    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, _: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let backend = pass.backend;
        let [both] = pass.project(x, [&self.gate_and_up])?;
        let hidden = backend.shape(&both).1 / 2;
        let gate = backend.select_columns(&both, 0..hidden, 2 * hidden)?;
        let up = backend.select_columns(&both, hidden..2 * hidden, 2 * hidden)?;
        Ok(Update::Projection { input: self.activation.apply(backend, Some(gate), up)?, output: &self.down })
    }
}
