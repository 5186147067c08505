//! Dense networks in the first layers, and after them routed experts beside shared ones.

use denforge_formats::{Result, bail};
use denforge_kernels::Gating;

use crate::layers::{ExpertsConfig, Layer, Residual, RouterDefaults};
use crate::params::*;

/// What transformers takes where a config is silent.
#[derive(Clone, Copy)]
pub struct NetworkDefaults {
    pub dense_layers: usize,
    pub experts: usize,
    pub used: usize,
    pub router: RouterDefaults,
}

pub struct Networks {
    dense_layers: usize,
    dense_width: usize,
    experts: ExpertsConfig,
    shared: usize,
}

impl Networks {
    pub fn read(params: &mut Params, defaults: NetworkDefaults) -> Result<Self> {
        let layers = params.outline.layers;
        params.config.only("mlp_bias", [false])?;
        params.config.only("moe_layer_freq", [1])?;
        let dense_width = params.get(FEED_FORWARD)?;
        let dense_layers = params.derive(DENSE_LAYERS, |params| {
            let listed = params.config.leading_layers("mlp_layer_types", layers, "dense", "sparse")?;
            Ok(listed.unwrap_or(params.require(DENSE_LAYERS.default(defaults.dense_layers))?).min(layers))
        })?;
        let count = params
            .get(EXPERTS.config(&["n_routed_experts", "num_local_experts"]).default(defaults.experts))?;
        let experts = ExpertsConfig::new(
            count,
            params.get(EXPERTS_USED.default(defaults.used))?,
            params.get(EXPERT_WIDTH)?,
        )?;
        let experts = experts.with_biased_router(params, defaults.router)?;
        // In DeepSeek V2's files, which have the same architecture as V3's, an absent key means a softmax.
        let absent =
            if params.family.gguf_name == super::V3.gguf_name { Gating::Softmax } else { Gating::Sigmoid };
        if params.get(GATING.default(Gating::Sigmoid).file_default(absent))? != Gating::Sigmoid {
            bail!("{} is not sigmoid, as in DeepSeek V2; use V3 or later", params.keys.full(GATING.key));
        }
        let shared = params.get(SHARED_EXPERTS.config(&["n_shared_experts"]).default(1))?;
        Ok(Self { dense_layers, dense_width, experts, shared })
    }

    pub fn add_to(&self, stage: Residual, layer: usize) -> Residual {
        if layer < self.dense_layers {
            return stage.plus("mlp", Layer::FeedForward(self.dense_width));
        }
        let shared = Layer::SharedExperts(self.shared * self.experts.width);
        stage.plus("mlp", Layer::Experts(self.experts)).plus("mlp.shared_experts", shared)
    }
}
