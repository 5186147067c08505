//! What the layers of one stage declare.

use denforge_formats::Result;
use denforge_kernels::{Backend, Batch};

use super::{Channels, Order, Stream};
use crate::params::{DIVISORS_TENSOR, RopeConfig};
use crate::pass::{BoxedStage, Flow, Memory, Pass, Probes, Stage, State};
use crate::tensors::{Origin, Place, Placed, Role, TensorSpec};

#[derive(Default)]
pub struct Table {
    pub specs: Vec<TensorSpec>,
    pub memories: Vec<Memory>,
    pub channels: Vec<Channels>,
    pub orders: Vec<Order>,
    pub value_heads: Vec<Channels>,
    pub stream: Stream,
    stage: usize,
    groups: usize,
    input_group: Option<usize>,
}

impl Table {
    pub fn new(stage: usize) -> Self {
        Self { stage, ..Self::default() }
    }

    pub(super) fn declare(
        &mut self,
        name: String,
        source: String,
        shape: &[usize],
        Placed { role, place }: Placed,
        origin: Origin,
    ) {
        let is_quantized = matches!(role, Role::Linear { .. } | Role::Experts { .. } | Role::Head);
        self.specs.push(TensorSpec {
            name,
            shape: shape.to_vec(),
            role,
            place,
            probes: None,
            source,
            origin,
            transposition: None,
            fused: None,
            factors: None,
            rows_per_head: 1,
            stage: self.stage,
            // llama.cpp skips draft blocks unless asked for them, and then fails on their scales.
            takes_scale: is_quantized && self.stage != TensorSpec::DRAFT,
        });
    }

    /// All layers share this tensor, so none of them declares it.
    pub fn declare_divisors(&mut self, rope: &RopeConfig) {
        if let Some(divisors) = &rope.divisors {
            let origin = Origin::Computed(divisors.clone());
            let shape = [rope.dimensions / 2];
            self.declare(DIVISORS_TENSOR.into(), String::new(), &shape, Role::Float.into(), origin);
        }
    }

    /// The tensor that was just declared, to say what is unusual about it.
    pub fn last(&mut self) -> &mut TensorSpec {
        self.specs.last_mut().expect("a tensor was just declared")
    }

    /// Lets a file hold these tensors as one, in the order in which they were declared, if all of them were.
    pub fn may_fuse(&mut self, fused: String, names: &[&str]) {
        let pieces = self.specs.iter_mut().filter(|spec| names.contains(&spec.name.as_str()));
        let pieces: Vec<&mut TensorSpec> = pieces.collect();
        if pieces.len() == names.len() {
            TensorSpec::may_fuse(pieces, &fused);
        }
    }

    /// A calibration group, which is quantized after those that were made before it.
    pub fn new_group(&mut self) -> usize {
        self.groups += 1;
        self.groups - 1
    }

    /// The role of linear layers that read a new input.
    pub fn new_input(&mut self) -> Role {
        Role::Linear { group: self.new_group() }
    }

    /// For linear layers that read the stage's normalised input, even from different layers.
    pub fn stage_input(&mut self) -> Placed {
        let group = self.input_group.unwrap_or_else(|| self.new_group());
        self.input_group = Some(group);
        Role::Linear { group }.at(Place::ReadsStream)
    }

    /// Gives a stage the state that its layers declared.
    pub fn finish<B: Backend>(&mut self, stage: BoxedStage<B>) -> BoxedStage<B> {
        self.input_group = None;
        Box::new(Stateful { stage, memories: std::mem::take(&mut self.memories) })
    }
}

struct Stateful<B: Backend> {
    stage: BoxedStage<B>,
    memories: Vec<Memory>,
}

impl<B: Backend> Stage<B> for Stateful<B> {
    fn state(&self, backend: &B, planned: usize) -> Result<State<B>> {
        State::new(backend, &self.memories, planned)
    }

    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        self.stage.forward(pass, x, states)
    }

    fn probes(&self, backend: &B, batch: &Batch, x: &B::Buf) -> Result<Vec<Probes>> {
        self.stage.probes(backend, batch, x)
    }
}
