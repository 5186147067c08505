//! DeepSeek V4's shared and routed experts. In its first layers, the token's id picks the routed ones.

use denforge_formats::{Context, Result};
use denforge_kernels::{Backend, Swiglu};

use super::DeepSeek4;
use crate::layers::{Activation, Builder, Experts, ExpertsConfig, FeedForward, LoadedLayer, Routing, Update};
use crate::pass::{Flow, Pass, State};
use crate::tensors::{Role, check_expert_numbers};

pub struct AllExperts<B: Backend> {
    shared: FeedForward<B>,
    routed: Experts<B>,
}

impl<B: Backend> AllExperts<B> {
    pub fn new(mut build: Builder<B>, model: &DeepSeek4, layer: usize) -> Result<Self> {
        let ExpertsConfig { count, used, width, .. } = model.experts;
        let is_hashed = layer < model.hash_layers;
        let choice_bias = (!is_hashed).then_some("gate.bias");
        let mut routing = Routing::new(&mut build, ExpertsConfig { choice_bias, ..model.experts })?;
        if is_hashed {
            let shape = [build.outline.vocabulary, used];
            let role = Role::Lookup { experts: count };
            let lookup = build.matrix("ffn_gate_tid2eid.weight", "gate.tid2eid", shape, role)?;
            if !build.is_listing() {
                check_expert_numbers(&build.tensor(&lookup.name)?, count).within(&lookup.name)?;
            }
            routing.lookup = Some(lookup.weight);
        }
        let shared = FeedForward::shared(build.within("shared_experts"), model.shared_experts * width)?;
        let routed = Experts::routed_by(&mut build, routing)?;
        let block = &model.blocks[layer];
        Ok(Self {
            shared: shared.with_activation(Activation::Swiglu(Swiglu::clamped(block.shared_limit))),
            routed: routed.with_activation(Activation::Swiglu(Swiglu::clamped(block.routed_limit))),
        })
    }
}

impl<B: Backend> LoadedLayer<B> for AllExperts<B> {
    fn is_smoothed(&self) -> bool {
        false
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let shared = self.shared.forward(pass, x, states)?.values(pass)?;
        let routed = self.routed.apply(pass, x, x)?;
        Update::Values(routed).add_to(pass, shared, 1.0).map(Update::Values)
    }
}
