//! Small random checkpoints of Qwen 4, GLM-5.3-Flash, gpt-oss, MiniMax M2 and Muse Glimmer.

use safetensors::Dtype;
use serde_json::{Value, json};

use super::{Builder, EXPERTS, WIDTH};

const ENDS: [&str; 3] = ["model.embed_tokens", "model.norm", "lm_head"];

fn extend(config: &mut Value, more: Value) {
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
}

impl Builder {
    fn mixer(&mut self, module: &str, injects: bool) {
        self.offsets(&[&format!("{module}.hc_norm")], 4 * WIDTH);
        self.weight(&format!("{module}.input_mix_weight_down"), &[32, 4 * WIDTH]);
        self.weight(&format!("{module}.input_mix_weight_up"), &[4 * WIDTH, 32]);
        if injects {
            self.weight(&format!("{module}.block_inject_weight"), &[4, 4 * WIDTH]);
        }
    }

    pub(super) fn qwen4(&mut self) -> Value {
        let mut config = self.qwen35(true);
        self.tensors
            .retain(|(name, ..)| !name.ends_with("layernorm.weight") && !name.ends_with("model.norm.weight"));
        self.prefix = "model.language_model.".to_owned();
        self.mixer("hyper_connection_mixer", false);
        for module in ["0.attn", "0.mlp", "1.attn", "1.mlp"] {
            self.mixer(&format!("layers.{module}_hyper_connection"), true);
        }
        self.prefix = "model.language_model.layers.1.self_attn.indexer.".to_owned();
        self.weight("index_qk_proj", &[(24 + 1) * 32, WIDTH]);
        self.offsets(&["q_layernorm", "k_layernorm"], 32);
        self.prefix = "model.language_model.layers.0.ple.".to_owned();
        for shard in 0..2 {
            self.around(&format!("ple_embedding.ngram_embedding.shard_{shard}.weight"), &[256, 32], 0.0, 1.0);
        }
        self.weight("key_proj", &[4 * WIDTH, WIDTH]);
        self.weight("value_proj", &[WIDTH, WIDTH]);
        self.weight("conv1d", &[4 * WIDTH, 1, 4]);
        self.offsets(&["norm_key", "norm_query", "norm_conv"], 4 * WIDTH);
        config["model_type"] = json!("qwen4_exp");
        let own = json!({
            "hc_lowrank": 32, "indexer_n_heads": 24, "indexer_head_dim": 32, "indexer_budget": 28,
            "output_gate_type": "sigmoid", "ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 100,
            "eos_token_id": 1,
        });
        extend(&mut config["text_config"], own);
        config
    }

    fn kimi_delta(&mut self) {
        for part in ["q", "k", "v"] {
            self.weight(&format!("{part}_proj"), &[64, WIDTH]);
            self.weight(&format!("{part}_conv1d"), &[64, 1, 4]);
        }
        for part in ["f", "g"] {
            self.weight(&format!("{part}_a_proj"), &[32, WIDTH]);
            self.weight(&format!("{part}_b_proj"), &[64, 32]);
        }
        self.weight("b_proj", &[2, WIDTH]);
        self.around("dt_bias", &[64], -2.0, 0.5);
        self.around("A_log", &[2], 0.0, 0.5);
        self.weight("o_norm", &[32]);
    }

    /// Its last layer shares the indexer of its first.
    pub(super) fn glm5_next(&mut self) -> Value {
        self.ends(ENDS);
        for layer in 0..3 {
            self.prefix = format!("model.layers.{layer}.");
            self.norms(&["input_layernorm", "post_attention_layernorm"], WIDTH);
            self.connection("hc_attn", 24, 3);
            self.connection("hc_ffn", 24, 3);
            if layer < 2 {
                self.network("mlp", 64);
            } else {
                self.biased_router("mlp");
                self.fused_experts("mlp.experts");
                self.network("mlp.shared_experts", 64);
            }
            self.prefix += "self_attn.";
            self.weight("o_proj", &[WIDTH, 64]);
            if layer == 1 {
                self.kimi_delta();
                continue;
            }
            self.norms(&["q_a_layernorm", "kv_a_layernorm"], 64);
            for (stem, shape) in [
                ("q_a_proj", [64, WIDTH]),
                ("q_b_proj", [64, 64]),
                ("kv_a_proj_with_mqa", [64, WIDTH]),
                ("kv_b_proj", [128, 64]),
            ] {
                self.weight(stem, &shape);
            }
        }
        self.prefix = "model.layers.0.self_attn.indexer.".to_owned();
        self.weight("wq_b", &[24 * 32, 64]);
        self.weight("wk", &[32, WIDTH]);
        self.weight("k_norm", &[32]);
        self.weight("weights_proj", &[24, WIDTH]);
        self.around("k_norm.bias", &[32], 0.0, 0.2);
        self.around("index_kpool_compress_gate", &[32, WIDTH], 0.0, 0.1);
        self.around("index_kpool_compress_ape", &[4, 32], 0.0, 1.0);
        let text = json!({
            "hidden_size": WIDTH, "num_hidden_layers": 3, "first_k_dense_replace": 2, "intermediate_size": 64,
            "layer_types": ["full_attention", "linear_attention", "full_attention"], "index_topk_pattern": "FFS",
            "num_attention_heads": 2, "q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32,
            "linear_num_heads": 2, "linear_head_dim": 32, "index_n_heads": 24, "index_head_dim": 32, "index_topk": 28,
            "index_kpool": 4, "n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
            "routed_scaling_factor": 1.0, "swiglu_limit": 2.0,
        });
        json!({ "model_type": "glm5_next", "text_config": text })
    }

    pub(super) fn gpt_oss(&mut self) -> Value {
        let mut config = self.sparse_llama("gpt_oss", |builder| {
            for (part, rows) in [("q", WIDTH), ("k", 64), ("v", 64), ("o", WIDTH)] {
                builder.around(&format!("self_attn.{part}_proj.bias"), &[rows], 0.0, 0.1);
            }
            builder.around("self_attn.sinks", &[4], 1.0, 1.0);
            builder.weight("mlp.router", &[EXPERTS, WIDTH]);
            builder.around("mlp.router.bias", &[EXPERTS], 0.0, 0.2);
            for (part, columns) in [("gate_up", WIDTH), ("down", 64)] {
                let stem = format!("mlp.experts.{part}_proj");
                let shape = [EXPERTS, 128, columns / 32, 16];
                builder.bytes(&format!("{stem}_blocks"), Dtype::U8, &shape, |random| random.u8(..));
                builder
                    .bytes(&format!("{stem}_scales"), Dtype::U8, &shape[..3], |random| random.u8(119..122));
                builder.around(&format!("{stem}_bias"), &shape[..2], 0.0, 0.1);
            }
        });
        extend(&mut config, json!({ "head_dim": 32, "sliding_window": 20 }));
        config
    }

    pub(super) fn minimax(&mut self) -> Value {
        let mut config = self.mixtral();
        for layer in 0..2 {
            self.prefix = format!("model.layers.{layer}.");
            self.weight("self_attn.q_norm", &[WIDTH]);
            self.weight("self_attn.k_norm", &[64]);
            self.around("block_sparse_moe.e_score_correction_bias", &[EXPERTS], 0.0, 0.1);
        }
        extend(&mut config, json!({ "model_type": "minimax_m2", "head_dim": 32, "rotary_dim": 16 }));
        config
    }

    pub(super) fn muse(&mut self) -> Value {
        self.ends(ENDS);
        for layer in 0..2 {
            self.prefix = format!("model.layers.{layer}.");
            self.attention(&[("q", WIDTH), ("k", 64), ("v", 64), ("gate", WIDTH)], WIDTH);
            self.offsets(&["input_layernorm", "post_attention_layernorm"], WIDTH);
            self.offsets(&["pre_feedforward_layernorm", "post_feedforward_layernorm"], WIDTH);
            self.network("mlp", 192);
        }
        let text = json!({
            "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
            "head_dim": 32, "intermediate_size": 192, "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 20, "qk_scale_factor": 1.2, "output_multiplier": 1.0,
        });
        json!({ "model_type": "muse_glimmer", "text_config": text })
    }
}
