//! Small random checkpoints of the architectures other than Llama, in the released layouts.

#[path = "relatives.rs"]
mod relatives;
#[path = "successors.rs"]
mod successors;

use std::fs;

use fastrand::Rng;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};

use crate::fixture::{Scratch, VOCABULARY};

pub const ARCHITECTURES: [&str; 22] = [
    "llama",
    "deepseek4",
    "cohere2moe",
    "mamba2",
    "qwen35",
    "qwen35moe",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "gemma4",
    "granitemoe",
    "mixtral",
    "deepseek32",
    "deepseek41",
    "granitehybrid",
    "nemotron_h_moe",
    "gemma3",
    "qwen4exp",
    "glm5-next",
    "gpt-oss",
    "minimax-m2",
    "muse-glimmer",
];

/// What a file calls one of [`ARCHITECTURES`].
#[allow(dead_code, reason = "not every test program needs it")]
pub fn gguf_name(architecture: &str) -> &str {
    if architecture == "mixtral" { "llama" } else { architecture }
}

const WIDTH: usize = 128;
const EXPERTS: usize = 6;

struct Builder {
    random: Rng,
    prefix: String,
    tensors: Vec<(String, Dtype, Vec<usize>, Vec<u8>)>,
}

impl Builder {
    fn bytes(&mut self, name: &str, dtype: Dtype, shape: &[usize], mut next: impl FnMut(&mut Rng) -> u8) {
        let data = (0..shape.iter().product()).map(|_| next(&mut self.random)).collect();
        self.tensors.push((format!("{}{name}", self.prefix), dtype, shape.to_vec(), data));
    }

    fn around(&mut self, name: &str, shape: &[usize], mean: f32, spread: f32) {
        let draw = |_| {
            (mean + spread * 2.0 * (self.random.f32() + self.random.f32() + self.random.f32() - 1.5))
                .to_le_bytes()
        };
        let data = (0..shape.iter().product()).flat_map(draw).collect();
        self.tensors.push((format!("{}{name}", self.prefix), Dtype::F32, shape.to_vec(), data));
    }

    /// A matrix that keeps activations near unit size, or a norm.
    fn weight(&mut self, stem: &str, shape: &[usize]) {
        let (mean, spread) =
            if shape.len() == 1 { (1.0, 0.2) } else { (0.0, (shape[shape.len() - 1] as f32).powf(-0.5)) };
        self.around(&format!("{stem}.weight"), shape, mean, spread);
    }

    fn fp8(&mut self, stem: &str, [rows, columns]: [usize; 2]) {
        let code = |random: &mut Rng| random.u8(0x28..0x40) | random.u8(..2) << 7;
        self.bytes(&format!("{stem}.weight"), Dtype::F8_E4M3, &[rows, columns], code);
        self.bytes(
            &format!("{stem}.scale"),
            Dtype::F8_E8M0,
            &[rows.div_ceil(128), columns.div_ceil(128)],
            |random| random.u8(123..125),
        );
    }

    fn mxfp4(&mut self, stem: &str, [rows, columns]: [usize; 2]) {
        self.bytes(&format!("{stem}.weight"), Dtype::I8, &[rows, columns / 2], |random| random.u8(..));
        self.bytes(&format!("{stem}.scale"), Dtype::F8_E8M0, &[rows, columns / 32], |random| {
            random.u8(120..123)
        });
    }

    fn connection(&mut self, stem: &str, weights: usize, scales: usize) {
        self.around(&format!("{stem}_fn"), &[weights, 4 * WIDTH], 0.0, 0.04);
        self.around(&format!("{stem}_base"), &[weights], 0.0, 1.0);
        self.around(&format!("{stem}_scale"), &[scales], 1.0, 0.2);
    }

    fn compressor(&mut self, stem: &str, ratio: usize, entry: usize) {
        let rows = if ratio == 4 { 2 * entry } else { entry };
        ["wkv", "wgate"].iter().for_each(|part| self.weight(&format!("{stem}.{part}"), &[rows, WIDTH]));
        self.around(&format!("{stem}.ape"), &[ratio, rows], 0.0, 1.0);
        self.weight(&format!("{stem}.norm"), &[entry]);
    }

    /// With the norms and the hyper-connections of its block.
    fn window_attention(&mut self) {
        for half in ["attn", "ffn"] {
            self.connection(&format!("hc_{half}"), 24, 3);
            self.weight(&format!("{half}_norm"), &[WIDTH]);
        }
        for (stem, shape) in [
            ("wq_a", [64, WIDTH]),
            ("wq_b", [6 * 96, 64]),
            ("wkv", [96, WIDTH]),
            ("wo_a", [192, 192]),
            ("wo_b", [WIDTH, 192]),
        ] {
            self.fp8(&format!("attn.{stem}"), shape);
        }
        self.weight("attn.q_norm", &[64]);
        self.weight("attn.kv_norm", &[96]);
        self.around("attn.attn_sink", &[6], 1.0, 1.0);
    }

    fn deepseek4_experts(&mut self) {
        for (part, shape) in [("w1", [64, WIDTH]), ("w3", [64, WIDTH]), ("w2", [WIDTH, 64])] {
            self.fp8(&format!("ffn.shared_experts.{part}"), shape);
            (0..EXPERTS).for_each(|expert| self.mxfp4(&format!("ffn.experts.{expert}.{part}"), shape));
        }
    }

    fn deepseek4(&mut self) -> Value {
        self.around("embed.weight", &[VOCABULARY, WIDTH], 0.0, 1.0);
        self.weight("head", &[VOCABULARY, WIDTH]);
        self.weight("norm", &[WIDTH]);
        self.connection("hc_head", 4, 1);
        self.weight("mtp.0.enorm", &[WIDTH]);
        for (layer, ratio) in [0, 4, 128].into_iter().enumerate() {
            self.prefix = format!("layers.{layer}.");
            self.window_attention();
            if ratio > 0 {
                self.compressor("attn.compressor", ratio, 96);
            }
            if ratio == 4 {
                self.compressor("attn.indexer.compressor", ratio, 64);
                self.fp8("attn.indexer.wq_b", [35 * 64, 64]);
                self.weight("attn.indexer.weights_proj", &[35, WIDTH]);
            }
            self.weight("ffn.gate", &[EXPERTS, WIDTH]);
            if layer == 0 {
                let numbers = (0..2 * VOCABULARY)
                    .flat_map(|slot| (((slot / 2 + slot % 2 * 2) % EXPERTS) as i64).to_le_bytes());
                self.tensors.push((
                    format!("{}ffn.gate.tid2eid", self.prefix),
                    Dtype::I64,
                    vec![VOCABULARY, 2],
                    numbers.collect(),
                ));
            } else {
                self.around("ffn.gate.bias", &[EXPERTS], 0.0, 0.2);
            }
            self.deepseek4_experts();
        }
        json!({
            "architectures": ["DeepseekV4ForCausalLM"], "hidden_size": WIDTH, "num_hidden_layers": 3,
            "compress_ratios": [0, 4.0, 128, 0], "num_hash_layers": 1, "sliding_window": 20, "num_attention_heads": 6,
            "head_dim": 96, "qk_rope_head_dim": 16, "q_lora_rank": 64, "o_groups": 3, "o_lora_rank": 64,
            "index_n_heads": 35, "index_head_dim": 64, "index_topk": 9, "n_routed_experts": EXPERTS,
            "num_experts_per_tok": 2, "moe_intermediate_size": 64, "swiglu_limit": 2.0,
            "rope_scaling": { "type": "yarn", "factor": 16, "original_max_position_embeddings": 256 },
        })
    }

    fn cohere2moe(&mut self) -> Value {
        self.weight("model.embed_tokens", &[VOCABULARY, WIDTH]);
        self.weight("model.norm", &[WIDTH]);
        for layer in 0..3 {
            self.prefix = format!("model.layers.{layer}.");
            self.weight("input_layernorm", &[WIDTH]);
            self.attention(&[("q", 192), ("k", 96), ("v", 96)], 192);
            let mut networks = vec!["mlp".to_owned()];
            if layer > 0 {
                self.weight("mlp.gate", &[EXPERTS, WIDTH]);
                networks = (0..EXPERTS).map(|expert| format!("mlp.experts.{expert}")).collect();
                networks.push("mlp.shared_experts".to_owned());
            }
            networks.iter().for_each(|network| self.network(network, 64));
        }
        json!({
            "architectures": ["Cohere2MoeForCausalLM"], "hidden_size": WIDTH, "num_hidden_layers": 3,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48, "sliding_window": 20,
            "sliding_window_pattern": 2, "first_k_dense_replace": 1, "intermediate_size": 64, "num_experts": EXPERTS,
            "num_shared_experts": 1, "expert_selection_fn": "sigmoid", "logit_scale": 0.9,
        })
    }

    /// It has 16 heads in two groups, and a state of 20.
    fn mamba_mixer(&mut self, module: &str, inner: usize) {
        let heads = 16;
        let channels = inner + 2 * 2 * 20;
        self.weight(&format!("{module}.in_proj"), &[inner + channels + heads, WIDTH]);
        self.weight(&format!("{module}.conv1d"), &[channels, 1, 4]);
        self.weight(&format!("{module}.norm"), &[inner]);
        self.weight(&format!("{module}.out_proj"), &[WIDTH, inner]);
        for (name, length, mean) in [
            ("conv1d.bias", channels, 0.0),
            ("dt_bias", heads, -2.0),
            ("A_log", heads, 0.0),
            ("D", heads, 1.0),
        ] {
            self.around(&format!("{module}.{name}"), &[length], mean, 0.5);
        }
    }

    fn mamba2(&mut self) -> Value {
        self.around("backbone.embeddings.weight", &[VOCABULARY, WIDTH], 0.0, 1.0);
        self.weight("lm_head", &[VOCABULARY, WIDTH]);
        self.weight("backbone.norm_f", &[WIDTH]);
        for layer in 0..2 {
            self.prefix = format!("backbone.layers.{layer}.");
            self.weight("norm", &[WIDTH]);
            self.mamba_mixer("mixer", 3 * WIDTH);
        }
        json!({
            "model_type": "mamba2", "hidden_size": WIDTH, "num_hidden_layers": 2, "expand": 3, "head_dim": 24,
            "state_size": 20, "n_groups": 2,
        })
    }

    fn network(&mut self, stem: &str, hidden: usize) {
        for (part, shape) in [("gate", [hidden, WIDTH]), ("up", [hidden, WIDTH]), ("down", [WIDTH, hidden])] {
            self.weight(&format!("{stem}.{part}_proj"), &shape);
        }
    }

    fn fused_experts(&mut self, stem: &str) {
        self.around(&format!("{stem}.gate_up_proj"), &[EXPERTS, 2 * 64, WIDTH], 0.0, 0.09);
        self.around(&format!("{stem}.down_proj"), &[EXPERTS, WIDTH, 64], 0.0, 0.12);
    }

    /// Each is given by its rows, and the output by its columns.
    fn attention(&mut self, inputs: &[(&str, usize)], output: usize) {
        inputs
            .iter()
            .for_each(|&(part, rows)| self.weight(&format!("self_attn.{part}_proj"), &[rows, WIDTH]));
        self.weight("self_attn.o_proj", &[WIDTH, output]);
    }

    fn norms(&mut self, stems: &[&str], width: usize) {
        stems.iter().for_each(|stem| self.weight(stem, &[width]));
    }

    /// Qwen2, Qwen3 or Qwen3-MoE, with one layer.
    fn qwen(&mut self, model_type: &str) -> Value {
        self.around("model.embed_tokens.weight", &[VOCABULARY, WIDTH], 0.0, 1.0);
        self.weight("model.norm", &[WIDTH]);
        self.weight("lm_head", &[VOCABULARY, WIDTH]);
        self.prefix = "model.layers.0.".to_owned();
        self.norms(&["input_layernorm", "post_attention_layernorm"], WIDTH);
        let inputs = [("q", WIDTH), ("k", 64), ("v", 64)];
        self.attention(&inputs, WIDTH);
        if model_type == "qwen2" {
            inputs.iter().for_each(|&(part, rows)| {
                self.around(&format!("self_attn.{part}_proj.bias"), &[rows], 0.0, 0.3)
            });
        } else {
            self.norms(&["self_attn.q_norm", "self_attn.k_norm"], 32);
        }
        let mut config = json!({
            "model_type": model_type, "hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 192, "use_sliding_window": false,
            "sliding_window": 20, "max_window_layers": 0,
        });
        if model_type == "qwen3_moe" {
            self.weight("mlp.gate", &[EXPERTS, WIDTH]);
            (0..EXPERTS).for_each(|expert| self.network(&format!("mlp.experts.{expert}"), 64));
            add_experts(&mut config, "num_experts_per_tok");
            config["norm_topk_prob"] = json!(true);
        } else {
            self.network("mlp", 192);
        }
        config
    }

    /// All of a model with two layers but their experts, which `experts` adds.
    fn sparse_llama(&mut self, model_type: &str, experts: impl Fn(&mut Self)) -> Value {
        self.around("model.embed_tokens.weight", &[VOCABULARY, WIDTH], 0.0, 1.0);
        self.weight("model.norm", &[WIDTH]);
        self.weight("lm_head", &[VOCABULARY, WIDTH]);
        for layer in 0..2 {
            self.prefix = format!("model.layers.{layer}.");
            self.norms(&["input_layernorm", "post_attention_layernorm"], WIDTH);
            self.attention(&[("q", WIDTH), ("k", 64), ("v", 64)], WIDTH);
            experts(self);
        }
        json!({
            "model_type": model_type, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4,
            "num_key_value_heads": 2, "intermediate_size": 64, "num_local_experts": EXPERTS, "num_experts_per_tok": 2,
        })
    }

    fn granite(&mut self) -> Value {
        let mut config = self.sparse_llama("granitemoeshared", |builder| {
            builder.weight("block_sparse_moe.router.layer", &[EXPERTS, WIDTH]);
            builder.weight("block_sparse_moe.input_linear", &[EXPERTS, 2 * 64, WIDTH]);
            builder.weight("block_sparse_moe.output_linear", &[EXPERTS, WIDTH, 64]);
            builder.weight("shared_mlp.input_linear", &[2 * 192, WIDTH]);
            builder.weight("shared_mlp.output_linear", &[WIDTH, 192]);
        });
        config["shared_intermediate_size"] = json!(192);
        config["attention_multiplier"] = json!(0.1);
        config["embedding_multiplier"] = json!(0.5);
        config["residual_multiplier"] = json!(0.3);
        config["logits_scaling"] = json!(1.25);
        config
    }

    fn mixtral(&mut self) -> Value {
        self.sparse_llama("mixtral", |builder| {
            builder.weight("block_sparse_moe.gate", &[EXPERTS, WIDTH]);
            for expert in 0..EXPERTS {
                for (part, shape) in [("w1", [64, WIDTH]), ("w3", [64, WIDTH]), ("w2", [WIDTH, 64])] {
                    builder.weight(&format!("block_sparse_moe.experts.{expert}.{part}"), &shape);
                }
            }
        })
    }

    /// As the releases with a tower, which nest a whole language model.
    fn gemma3(&mut self) -> Value {
        self.weight("vision_tower.vision_model.post_layernorm", &[4]);
        self.weight("multi_modal_projector.mm_soft_emb_norm", &[4]);
        self.prefix = "language_model.model.".to_owned();
        self.weight("embed_tokens", &[VOCABULARY, WIDTH]);
        // Mixed signs, or the tied head would only echo the input.
        self.around("norm.weight", &[WIDTH], -1.0, 1.0);
        for layer in 0..2 {
            self.prefix = format!("language_model.model.layers.{layer}.");
            self.attention(&[("q", WIDTH), ("k", 64), ("v", 64)], WIDTH);
            self.offsets(&["self_attn.q_norm", "self_attn.k_norm"], 32);
            self.offsets(&["input_layernorm", "post_attention_layernorm"], WIDTH);
            self.offsets(&["pre_feedforward_layernorm", "post_feedforward_layernorm"], WIDTH);
            self.network("mlp", 192);
        }
        let text = json!({
            "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
            "head_dim": 32, "query_pre_attn_scalar": 32, "intermediate_size": 192, "sliding_window": 20,
            "sliding_window_pattern": 2, "rope_scaling": { "rope_type": "linear", "factor": 8.0 },
        });
        json!({ "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text })
    }

    /// Has what the small releases have, and what the large ones do.
    fn gemma4(&mut self) -> Value {
        self.weight("model.audio_tower.output_proj", &[4, 4]);
        self.prefix = "model.language_model.".to_owned();
        self.weight("embed_tokens", &[VOCABULARY, WIDTH]);
        // Mixed signs, or the tied head would only echo the input.
        self.around("norm.weight", &[WIDTH], 0.0, 1.0);
        self.weight("embed_tokens_per_layer", &[VOCABULARY, 3 * 32]);
        self.weight("per_layer_model_projection", &[3 * 32, WIDTH]);
        self.weight("per_layer_projection_norm", &[32]);
        for (layer, inputs, head_dim) in [
            (0, &[("q", 64), ("k", 64), ("v", 64)][..], 32),
            (1, &[("q", 128), ("k", 64)], 64),
            (2, &[("q", 128), ("k", 64)], 64),
        ] {
            self.prefix = format!("model.language_model.layers.{layer}.");
            self.attention(inputs, 2 * head_dim);
            // Its scores are not scaled.
            ["q", "k"].iter().for_each(|part| {
                self.around(&format!("self_attn.{part}_norm.weight"), &[head_dim], 0.4, 0.1)
            });
            self.norms(&["input_layernorm", "post_attention_layernorm", "post_per_layer_input_norm"], WIDTH);
            for (side, suffix) in [("pre", ""), ("pre", "_2"), ("post", ""), ("post", "_1"), ("post", "_2")] {
                self.weight(&format!("{side}_feedforward_layernorm{suffix}"), &[WIDTH]);
            }
            self.network("mlp", if layer == 2 { 128 } else { 64 });
            self.weight("router.proj", &[EXPERTS, WIDTH]);
            self.fused_experts("experts");
            self.weight("per_layer_input_gate", &[32, WIDTH]);
            self.weight("per_layer_projection", &[WIDTH, 32]);
            for (name, length, mean) in [
                ("router.scale", WIDTH, 11.0),
                ("router.per_expert_scale", EXPERTS, 1.0),
                ("layer_scalar", 1, 0.8),
            ] {
                self.around(name, &[length], mean, 0.2);
            }
        }
        let mut text = json!({
            "hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2,
            "layer_types": ["sliding_attention", "full_attention", "full_attention"], "sliding_window": 20, "head_dim": 32,
            "global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": true, "num_kv_shared_layers": 1,
            "hidden_size_per_layer_input": 32, "intermediate_size": 64, "use_double_wide_mlp": true,
            "enable_moe_block": true, "final_logit_softcapping": 5.0,
        });
        add_experts(&mut text, "top_k_experts");
        json!({ "architectures": ["Gemma4ForConditionalGeneration"], "text_config": text })
    }

    /// Qwen3.5 and Gemma 3 store a norm as its difference from one.
    fn offsets(&mut self, stems: &[&str], width: usize) {
        stems.iter().for_each(|stem| self.around(&format!("{stem}.weight"), &[width], 0.0, 0.2));
    }

    fn qwen35(&mut self, is_sparse: bool) -> Value {
        self.around("model.language_model.embed_tokens.weight", &[VOCABULARY, WIDTH], 0.0, 1.0);
        self.offsets(&["model.language_model.norm"], WIDTH);
        self.weight("lm_head", &[VOCABULARY, WIDTH]);
        self.weight("model.visual.patch_embed.proj", &[4, 3, 2, 2, 2]);
        for layer in 0..2 {
            self.prefix = format!("model.language_model.layers.{layer}.");
            self.offsets(&["input_layernorm", "post_attention_layernorm"], WIDTH);
            if layer == 0 {
                for (part, rows) in [("qkv", 2 * 40 + 80), ("z", 80), ("a", 4), ("b", 4)] {
                    self.weight(&format!("linear_attn.in_proj_{part}"), &[rows, WIDTH]);
                }
                self.weight("linear_attn.conv1d", &[2 * 40 + 80, 1, 4]);
                self.around("linear_attn.dt_bias", &[4], -2.0, 0.5);
                self.around("linear_attn.A_log", &[4], 0.0, 0.5);
                self.weight("linear_attn.norm", &[20]);
                self.weight("linear_attn.out_proj", &[WIDTH, 80]);
            } else {
                self.attention(&[("q", 2 * 128), ("k", 64), ("v", 64)], 128);
                self.offsets(&["self_attn.q_norm", "self_attn.k_norm"], 32);
            }
            self.network(if is_sparse { "mlp.shared_expert" } else { "mlp" }, 192);
            if is_sparse {
                self.weight("mlp.gate", &[EXPERTS, WIDTH]);
                self.weight("mlp.shared_expert_gate", &[1, WIDTH]);
                self.fused_experts("mlp.experts");
            }
        }
        let mut text = json!({
            "hidden_size": WIDTH, "num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
            "linear_key_head_dim": 20, "linear_value_head_dim": 20, "linear_conv_kernel_dim": 4,
            "partial_rotary_factor": 0.5, "rope_parameters": { "mrope_section": [3, 3, 2] },
        });
        text[if is_sparse { "shared_expert_intermediate_size" } else { "intermediate_size" }] = json!(192);
        if is_sparse {
            add_experts(&mut text, "num_experts_per_tok");
        }
        json!({ "model_type": if is_sparse { "qwen3_5_moe" } else { "qwen3_5" }, "text_config": text })
    }
}

fn add_experts(config: &mut Value, used_key: &str) {
    for (key, size) in [("num_experts", EXPERTS), (used_key, 2), ("moe_intermediate_size", 64)] {
        config[key] = json!(size);
    }
}

/// The part of a config that describes the text model.
pub fn text_config(config: &mut Value) -> &mut Value {
    if config.get("text_config").is_some() { &mut config["text_config"] } else { config }
}

impl Scratch {
    /// The checkpoint is in the folder `tiny`.
    pub fn of(architecture: &str) -> Self {
        let scratch = Self::new();
        let mut builder = Builder { random: Rng::with_seed(3), prefix: String::new(), tensors: Vec::new() };
        let mut config = match architecture {
            "deepseek4" => builder.deepseek4(),
            "cohere2moe" => builder.cohere2moe(),
            "mamba2" => builder.mamba2(),
            "qwen35" | "qwen35moe" => builder.qwen35(architecture == "qwen35moe"),
            "qwen2" | "qwen3" | "qwen3moe" => builder.qwen(&architecture.replace("moe", "_moe")),
            "gemma3" => builder.gemma3(),
            "gemma4" => builder.gemma4(),
            "granitemoe" => builder.granite(),
            "mixtral" => builder.mixtral(),
            "deepseek32" => builder.deepseek32(),
            "deepseek41" => builder.deepseek41(&scratch),
            "granitehybrid" => builder.granite_hybrid(),
            "nemotron_h_moe" => builder.nemotron(),
            "qwen4exp" => builder.qwen4(),
            "glm5-next" => builder.glm5_next(),
            "gpt-oss" => builder.gpt_oss(),
            "minimax-m2" => builder.minimax(),
            "muse-glimmer" => builder.muse(),
            _ => return scratch,
        };
        text_config(&mut config)["vocab_size"] = json!(VOCABULARY);
        scratch.write("tiny/config.json", config.to_string());
        let views = builder
            .tensors
            .iter()
            .map(|(name, dtype, shape, data)| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
        fs::write(scratch.path("tiny/model.safetensors"), safetensors::serialize(views, None).unwrap())
            .unwrap();
        scratch
    }
}

pub fn tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut random = Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..VOCABULARY as u32)).collect()
}

#[track_caller]
pub fn assert_same_logits(found: &[f32], expected: &[f32], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let worst = found
        .iter()
        .zip(expected)
        .position(|(found, expected)| (found - expected).abs().is_nan() || (found - expected).abs() > 2e-4);
    assert!(worst.is_none(), "{what}: the logits differ in row {:?}", worst.map(|index| index / VOCABULARY));
}
