//! Small random checkpoints of DeepSeek V3.2 and V4.1, and of Mamba-2's hybrids.

use serde_json::{Value, json};

use super::{Builder, EXPERTS, WIDTH};
use crate::fixture::{Scratch, VOCABULARY};

impl Builder {
    pub(super) fn ends(&mut self, [embedding, norm, head]: [&str; 3]) {
        self.around(&format!("{embedding}.weight"), &[VOCABULARY, WIDTH], 0.0, 1.0);
        self.weight(norm, &[WIDTH]);
        self.weight(head, &[VOCABULARY, WIDTH]);
    }

    pub(super) fn biased_router(&mut self, module: &str) {
        self.weight(&format!("{module}.gate"), &[EXPERTS, WIDTH]);
        self.around(&format!("{module}.gate.e_score_correction_bias"), &[EXPERTS], 0.0, 0.1);
    }

    /// The rows of its cache are as wide as the released ones.
    pub(super) fn deepseek32(&mut self) -> Value {
        self.ends(["model.embed_tokens", "model.norm", "lm_head"]);
        for layer in 0..2 {
            self.prefix = format!("model.layers.{layer}.");
            self.norms(&["input_layernorm", "post_attention_layernorm"], WIDTH);
            for (stem, shape) in [
                ("q_a_proj", &[64, WIDTH][..]),
                ("q_a_layernorm", &[64]),
                ("q_b_proj", &[2 * (32 + 64), 64]),
                ("kv_a_proj_with_mqa", &[512 + 64, WIDTH]),
                ("kv_a_layernorm", &[512]),
                ("kv_b_proj", &[2 * (32 + 32), 512]),
                ("o_proj", &[WIDTH, 2 * 32]),
                ("indexer.wq_b", &[24 * 128, 64]),
                ("indexer.wk", &[128, WIDTH]),
                ("indexer.k_norm", &[128]),
                ("indexer.weights_proj", &[24, WIDTH]),
            ] {
                self.weight(&format!("self_attn.{stem}"), shape);
            }
            self.around("self_attn.indexer.k_norm.bias", &[128], 0.0, 0.2);
            if layer == 0 {
                self.network("mlp", 192);
                continue;
            }
            self.biased_router("mlp");
            (0..EXPERTS).for_each(|expert| self.network(&format!("mlp.experts.{expert}"), 64));
            self.network("mlp.shared_experts", 64);
        }
        json!({
            "model_type": "deepseek_v32", "hidden_size": WIDTH, "num_hidden_layers": 2, "first_k_dense_replace": 1,
            "intermediate_size": 192, "num_attention_heads": 2, "q_lora_rank": 64, "kv_lora_rank": 512,
            "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32, "index_n_heads": 24,
            "index_head_dim": 128, "index_topk": 30, "n_routed_experts": EXPERTS, "num_experts_per_tok": 2,
            "moe_intermediate_size": 64, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.0,
        })
    }

    pub(super) fn deepseek41(&mut self, scratch: &Scratch) -> Value {
        // Engram needs a token for every row.
        scratch.edit_json("tiny/tokenizer.json", |tokenizer| {
            let tokens = tokenizer["model"]["vocab"].as_object_mut().unwrap();
            (tokens.len()..VOCABULARY).for_each(|id| drop(tokens.insert(format!("filler{id}"), json!(id))));
        });
        self.ends(["embed", "norm", "head"]);
        for layer in 0..3 {
            self.prefix = format!("layers.{layer}.");
            self.window_attention();
            self.deepseek4_experts();
            self.weight("ffn.gate", &[EXPERTS, WIDTH]);
            self.around("ffn.gate.bias", &[EXPERTS], 0.0, 0.2);
            self.weight("attn.indexer.wq_b", &[24 * 64, 64]);
            self.weight("attn.indexer.weights_proj", &[24, WIDTH]);
            if layer < 2 {
                self.weight("attn.compressor.wkv", &[96, WIDTH]);
                self.weight("attn.compressor.norm", &[96]);
                self.weight("attn.indexer.wk", &[64, 96]);
                self.weight("attn.indexer.k_norm", &[64]);
            }
        }
        self.prefix = "layers.".to_owned();
        self.weight("0.attn.compressor.wgate", &[96, WIDTH]);
        // The primes from 100 on.
        self.around("1.engram.embed.weight", &[101 + 103 + 107 + 109, 32], 0.0, 1.0);
        self.weight("1.engram.wkv", &[5 * WIDTH, 4 * 32]);
        self.around("1.engram.q_weight", &[4, WIDTH], 1.0, 0.5);
        self.around("1.engram.k_weight", &[4, WIDTH], 1.0, 0.5);
        let mut text = json!({
            "hidden_size": WIDTH, "num_hidden_layers": 3, "compress_ratios": [2, 1, 1], "sliding_window": 20,
            "num_attention_heads": 6, "head_dim": 96, "qk_rope_head_dim": 16, "q_lora_rank": 64, "o_groups": 3,
            "o_lora_rank": 64, "index_n_heads": 24, "index_head_dim": 64, "index_topk": 9,
            "n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
        });
        let own = json!({
            "kv_source_layer_ids": [0, 1], "index_source_layer_ids": [0, 1, 2], "candidate_source_layer_id": 1,
            "candidate_topk_blocks": 5, "candidate_block_size": 4, "engram_layer_ids": [1],
            "engram_max_ngram_size": 3, "engram_n_heads": 2, "engram_head_dim": 32, "engram_vocab_size": 100,
            "engram_pad_token_id": 0, "engram_compressed_vocab_size": 289,
        });
        text.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        json!({ "model_type": "deepseek_v41", "text_config": text })
    }

    pub(super) fn granite_hybrid(&mut self) -> Value {
        let mut config = self.granite();
        self.tensors.retain(|(name, ..)| !name.starts_with("model.layers.0.self_attn"));
        self.prefix = "model.layers.0.".to_owned();
        self.mamba_mixer("mamba", 2 * WIDTH);
        config["model_type"] = json!("granitemoehybrid");
        config["layer_types"] = json!(["mamba", "attention"]);
        config["mamba_n_heads"] = json!(16);
        config["mamba_n_groups"] = json!(2);
        config["mamba_d_state"] = json!(20);
        config["mamba_expand"] = json!(2);
        config
    }

    pub(super) fn nemotron(&mut self) -> Value {
        self.ends(["backbone.embeddings", "backbone.norm_f", "lm_head"]);
        self.prefix = "backbone.layers.".to_owned();
        self.norms(&["0.norm", "1.norm", "2.norm"], WIDTH);
        self.mamba_mixer("0.mixer", 3 * WIDTH);
        for (part, rows) in [("q", WIDTH), ("k", 64), ("v", 64), ("o", WIDTH)] {
            self.weight(&format!("1.mixer.{part}_proj"), &[rows, WIDTH]);
        }
        self.biased_router("2.mixer");
        self.weight("2.mixer.fc1_latent_proj", &[64, WIDTH]);
        self.weight("2.mixer.fc2_latent_proj", &[WIDTH, 64]);
        let routed = (0..EXPERTS).map(|expert| (format!("experts.{expert}"), 64));
        for (module, width) in routed.chain([("shared_experts".to_owned(), WIDTH)]) {
            self.weight(&format!("2.mixer.{module}.up_proj"), &[192, width]);
            self.weight(&format!("2.mixer.{module}.down_proj"), &[width, 192]);
        }
        json!({
            "model_type": "nemotron_h", "hidden_size": WIDTH, "hybrid_override_pattern": "M*E",
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "mamba_num_heads": 16,
            "mamba_head_dim": 24, "ssm_state_size": 20, "n_groups": 2, "n_routed_experts": EXPERTS,
            "moe_intermediate_size": 192, "moe_shared_expert_intermediate_size": 192, "moe_latent_size": 64,
        })
    }
}
