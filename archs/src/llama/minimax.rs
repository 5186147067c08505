//! MiniMax M2: Mixtral with a biased sigmoid router, norms across all heads, and heads that turn in part.

use denforge_formats::{Result, ensure};
use denforge_kernels::Gating;
use serde_json::json;

use super::decoder::{self, NORM_EPSILON, Sparsity, Variation};
use super::{MIXTRAL, MIXTRAL_EXPERTS, ORIGINAL};
use crate::family::Family;
use crate::layers::{Block, ExpertsConfig, QkNorms};
use crate::params::*;
use crate::vllm::VllmNeeds;

pub const FAMILY: Family = Family {
    gguf_name: "minimax-m2",
    config_names: &["MiniMaxM2ForCausalLM", "minimax_m2"],
    vllm: VllmNeeds {
        settings: |_| json!({ "scoring_func": "sigmoid", "use_routing_bias": true }),
        alias: Some(["block_sparse_moe", "mlp"]),
        ..VllmNeeds::NONE
    },
    ..MIXTRAL
};

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    let config = params.config;
    config.only("use_qk_norm", [true])?;
    config.only("qk_norm_type", ["per_layer"])?;
    config.only("use_routing_bias", [true])?;
    config.only("scoring_func", ["sigmoid"])?;
    config.only("shared_intermediate_size", [0])?;
    config.refuse("sliding_window")?;
    let experts =
        Sparsity { count: EXPERTS.default(256), used: EXPERTS_USED.default(8), router, ..MIXTRAL_EXPERTS };
    let variation = Variation {
        context: 196_608,
        head_dim: HEAD_DIM.default(128),
        epsilon: NORM_EPSILON,
        rope,
        norms: QkNorms::Whole,
        experts: Some(experts),
        ..ORIGINAL
    };
    let blocks = decoder::read(params, variation)?;
    params.read_head_of_its_own();
    Ok(blocks)
}

fn rope(params: &mut Params, head_dim: usize) -> Result<RopeConfig> {
    // Releases count the rotated values, where transformers saves their share.
    let share = params.config.size("rotary_dim")?.map_or(1.0, |rotated| rotated as f64 / head_dim as f64);
    let rotated = rotated_dimensions(params, head_dim, share)?;
    RopeConfig::read_scaled(params, rotated, RopeSettings::with_base(ROPE_BASE.default(5e6)))?
        .in_halves(head_dim)
}

fn router(params: &mut Params, experts: ExpertsConfig) -> Result<ExpertsConfig> {
    params.set(EXPERT_WIDTH, experts.width);
    let gating = params.get(GATING.default(Gating::Sigmoid))?;
    ensure!(
        gating == Gating::Sigmoid,
        "{} is not sigmoid; convert the model again",
        params.keys.full(GATING.key)
    );
    Ok(ExpertsConfig { gating, choice_bias: Some("e_score_correction_bias"), ..experts })
}
