//! What the layers of one stage declare.

use std::mem::discriminant;

use denforge_formats::Result;
use denforge_kernels::{Backend, Batch};

use super::{Channels, Order, Stream};
use crate::params::RopeConfig;
use crate::pass::{BoxedStage, Flow, Memory, Pass, Probes, Stage, State};
use crate::tensors::{Fusion, Origin, Place, Placed, Role, TensorSpec};

#[derive(Default)]
pub struct Table {
    pub specs: Vec<TensorSpec>,
    pub memories: Vec<Memory>,
    pub channels: Vec<Channels>,
    pub orders: Vec<Order>,
    pub value_heads: Vec<Channels>,
    pub stream: Stream,
    /// Whether it does something to the stream that no rotation can pass.
    pub blocks_rotation: bool,
    stage: usize,
    groups: usize,
    input_group: Option<usize>,
}

impl Table {
    pub fn new(stage: usize) -> Self {
        Self { stage, ..Self::default() }
    }

    pub fn is_of_draft(&self) -> bool {
        self.stage == TensorSpec::DRAFT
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
            takes_scale: is_quantized && !self.is_of_draft(),
        });
    }

    /// All layers share these tensors, so none of them declares them.
    pub fn declare_divisors(&mut self, rope: &RopeConfig) {
        for (name, divisors) in rope.tensors() {
            let origin = Origin::Computed(divisors.to_vec());
            self.declare(name.into(), String::new(), &[rope.dimensions / 2], Role::Float.into(), origin);
        }
    }

    /// Gives its place among a state's memories of the same kind.
    pub fn remember(&mut self, memory: Memory) -> usize {
        let place =
            self.memories.iter().filter(|other| discriminant(*other) == discriminant(&memory)).count();
        self.memories.push(memory);
        place
    }

    /// The tensor that was just declared, to say what is unusual about it.
    pub fn last(&mut self) -> &mut TensorSpec {
        self.specs.last_mut().expect("a tensor was just declared")
    }

    pub(super) fn position(&self, name: &str) -> Option<usize> {
        self.specs.iter().position(|spec| spec.name == name)
    }

    /// Lets a file hold a fusion's weights as one tensor, and likewise its biases, if the stage has them all.
    pub fn allow_fusions(&mut self, fusions: &[Fusion]) {
        let Some(block) = self.specs.iter().find_map(TensorSpec::block) else { return };
        for fusion in fusions {
            for leaf in ["weight", "bias"] {
                let name = |stem: &str| format!("blk.{block}.{stem}.{leaf}");
                let parts: Vec<String> = fusion.parts.iter().map(|part| name(part)).collect();
                let pieces = Vec::from_iter(self.specs.iter_mut().filter(|spec| parts.contains(&spec.name)));
                if pieces.len() == parts.len() {
                    TensorSpec::may_fuse(pieces, &name(fusion.stem));
                }
            }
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

    /// The weights that were declared with [`Self::stage_input`].
    pub(super) fn input_readers(&self) -> Vec<String> {
        let role = self.input_group.map(|group| Role::Linear { group });
        self.specs.iter().filter(|spec| Some(spec.role) == role).map(|spec| spec.name.clone()).collect()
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

    fn probes(&self, backend: &B, batch: &Batch, x: &B::Buf) -> Result<Vec<Probes<B::Buf>>> {
        self.stage.probes(backend, batch, x)
    }
}
