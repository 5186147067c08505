//! The hyperparameters that architectures share. Each adds its own defaults, and any other spellings.

use denforge_formats::{Result, Value};
use denforge_kernels::Gating;

use super::keys::Keys;
use super::param::{Param, count, flag, positive, size};

pub const LAYERS: Param<usize> = size("block_count").config(&["num_hidden_layers"]);
pub const DRAFT_LAYERS: Param<usize> =
    count("nextn_predict_layers").config(&["num_nextn_predict_layers"]).or(0);
pub const CONTEXT: Param<usize> = size("context_length").config(&["max_position_embeddings"]);
pub const WIDTH: Param<usize> = size("embedding_length").config(&["hidden_size"]);
pub const FEED_FORWARD: Param<usize> = size("feed_forward_length").config(&["intermediate_size"]);
pub const VOCABULARY: Param<usize> = size("vocab_size").config(&["vocab_size"]);
pub const EPSILON: Param<f32> = positive("attention.layer_norm_rms_epsilon").config(&["rms_norm_eps"]);
/// Zero means no cap, even in a file.
pub const LOGIT_CAP: Param<f32> = positive("final_logit_softcapping")
    .config(&["final_logit_softcapping"])
    .read_from_file_by(|keys, key| Ok(keys.positive(key)?.or(keys.get(key)?)));

pub const HEADS: Param<usize> = size("attention.head_count").config(&["num_attention_heads"]);
pub const KV_HEADS: Param<usize> = size("attention.head_count_kv")
    .config(&["num_key_value_heads"])
    .read_from_file_by(|keys, key| keys.common_size(key));
pub const HEAD_DIM: Param<usize> = size("attention.key_length").config(&["head_dim"]);
pub const VALUE_DIM: Param<usize> = size("attention.value_length");
pub const WINDOW: Param<usize> = size("attention.sliding_window").config(&["sliding_window"]);
/// A list that says which layers slide.
pub const WINDOW_PATTERN_KEY: &str = "attention.sliding_window_pattern";

pub const ROPE_DIM: Param<usize> = size("rope.dimension_count");
pub const ROPE_BASE: Param<f32> = positive("rope.freq_base").config(&["rope_theta"]).or(10_000.0);
pub const SLIDING_ROPE_BASE: Param<f32> = positive("rope.freq_base_swa").or(10_000.0);

pub const DENSE_LAYERS: Param<usize> =
    count("leading_dense_block_count").config(&["first_k_dense_replace"]).or(0);
pub const EXPERTS: Param<usize> = size("expert_count").config(&["num_experts", "num_local_experts"]);
pub const EXPERTS_USED: Param<usize> = size("expert_used_count").config(&["num_experts_per_tok"]);
pub const EXPERT_WIDTH: Param<usize> = size("expert_feed_forward_length").config(&["moe_intermediate_size"]);
pub const GATING: Param<Gating> = Param::new("expert_gating_func", read_gating, gating_number);
pub const NORMALISED: Param<bool> = flag("expert_weights_norm").config(&["norm_topk_prob"]);
pub const ROUTED_SCALE: Param<f32> = positive("expert_weights_scale");
pub const SHARED_EXPERTS: Param<usize> = size("expert_shared_count");
pub const SHARED_WIDTH: Param<usize> = size("expert_shared_feed_forward_length");

pub const QUERY_RANK: Param<usize> = size("attention.q_lora_rank").config(&["q_lora_rank"]);
pub const INDEX_HEADS: Param<usize> =
    size("attention.indexer.head_count").config(&["index_n_heads"]).default(64);
pub const INDEX_HEAD_DIM: Param<usize> =
    size("attention.indexer.key_length").config(&["index_head_dim"]).default(128);
pub const INDEX_TOP_K: Param<usize> = size("attention.indexer.top_k").config(&["index_topk"]);

// Mamba-2 and the delta net store their shapes under the same keys.
pub const SSM_TAPS: Param<usize> = size("ssm.conv_kernel").default(4);
pub const SSM_INNER: Param<usize> = size("ssm.inner_size");
pub const SSM_STATE: Param<usize> = size("ssm.state_size").default(128);
pub const SSM_HEADS: Param<usize> = size("ssm.time_step_rank");
pub const SSM_GROUPS: Param<usize> = size("ssm.group_count");

fn gating_number(gating: Gating) -> Value {
    let number: u32 = match gating {
        Gating::Softmax => 1,
        Gating::Sigmoid => 2,
        Gating::SqrtSoftplus => 4,
    };
    number.into()
}

fn read_gating(keys: Keys, key: &str) -> Result<Option<Gating>> {
    match keys.size(key)? {
        None => Ok(None),
        Some(1) => Ok(Some(Gating::Softmax)),
        Some(2) => Ok(Some(Gating::Sigmoid)),
        Some(4) => Ok(Some(Gating::SqrtSoftplus)),
        Some(other) => Err(keys.not_implemented(key, other)),
    }
}
