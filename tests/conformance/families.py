"""Tiny configs of the families whose checkpoints transformers itself lays out, with the releases' keys."""

from make_tiny import (
    DEEPSEEK3,
    EXPERTS,
    FULL,
    GLM_DSA,
    LINEAR,
    LLAMA,
    LOCAL_EXPERTS,
    QWEN35,
    QWEN35MOE,
    ROUTED,
    SLIDING,
    Config,
)


def named(architecture: str, model_type: str) -> Config:
    return {"architectures": [architecture], "model_type": model_type}


QWEN_TOWER: Config = {"depth": 2, "hidden_size": 64, "intermediate_size": 80, "num_heads": 2} | {
    "patch_size": 16,
    "spatial_merge_size": 2,
    "out_hidden_size": 128,
}
TOWER: Config = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
ALONE: Config = {"vision_config": None, "mtp_num_hidden_layers": None}
# The indexers keep far fewer tokens than the tests have. With many heads, their scores do not tie at zero.
QWEN4_LAYERS: Config = {
    "layer_types": [LINEAR, LINEAR, FULL],
    "num_hidden_layers": 3,
    "full_attention_interval": 3,
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 48,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
    "vision_config": QWEN_TOWER,
}
QWEN4: Config = (
    QWEN35MOE
    | QWEN4_LAYERS
    | named("Qwen4ExpForConditionalGeneration", "qwen4_exp")
    | {"ple_layer_ids": [2], "ngram_size": 3, "heads_per_ngram": 2, "ple_conv_kernel_size": 4}
    | {"ngram_vocab_size_base": 1000, "split_ngram_parts": 4, "eos_token_id": 1}
)
QWEN4_DENSE: Config = QWEN35 | QWEN4_LAYERS | ALONE | named("Qwen4ForCausalLM", "qwen4_text")
QWEN3_NEXT: Config = (
    QWEN35MOE
    | ALONE
    | named("Qwen3NextForCausalLM", "qwen3_next")
    | {"rope_parameters": None, "rope_theta": 1e7, "partial_rotary_factor": 0.25, "intermediate_size": 192}
    | {"layer_types": [LINEAR, LINEAR, FULL], "num_hidden_layers": 3, "full_attention_interval": 3}
    | {"mtp_num_hidden_layers": 1}
)
QWEN3_VL: Config = (
    LLAMA
    | named("Qwen3VLForConditionalGeneration", "qwen3_vl")
    | {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [11, 11, 10]}}
    | {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [1]}}
)
QWEN3_VL_MOE: Config = QWEN3_VL | EXPERTS | named("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe")
GLM_SHARED: Config = GLM_DSA | {
    "num_hidden_layers": 5,
    "indexer_types": ["full", "shared", "full", "shared", "shared"],
}
GLM4: Config = (
    LLAMA
    | ROUTED
    | named("Glm4MoeForCausalLM", "glm4_moe")
    | {"first_k_dense_replace": 1, "partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True}
    | {"num_nextn_predict_layers": 0}
)
GLM_FLASH: Config = (
    DEEPSEEK3 | ROUTED | named("Glm4MoeLiteForCausalLM", "glm4_moe_lite") | {"rope_scaling": None}
)
GLM5_NEXT: Config = (
    GLM_DSA
    | named("Glm5NextForConditionalGeneration", "glm5_next")
    | {"layer_types": [LINEAR, FULL, LINEAR], "mlp_layer_types": ["dense", "sparse", "sparse"]}
    | {
        "linear_attn_config": {
            "num_heads": 4,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
        }
    }
    | {"qk_rope_head_dim": 0, "mla_use_nope": True, "rope_theta": None, "index_kpool": 4, "swiglu_limit": 1.5}
    | {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "pad_token_id": 0}
    | {
        "vision_config": QWEN_TOWER
        | {"patch_size": 14, "image_size": 336, "projection_intermediate_size": 96}
        | {"hidden_act": "silu", "swiglu_limit": 10.0}
    }
)
# llama.cpp always truncates, and the releases do not.
GPT_OSS_YARN: Config = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256} | {
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
}
GPT_OSS: Config = (
    LLAMA
    | LOCAL_EXPERTS
    | named("GptOssForCausalLM", "gpt_oss")
    | {"layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 24, "max_position_embeddings": 2048}
    | {"rope_scaling": GPT_OSS_YARN | {"truncate": True}}
)
PIXTRAL: Config = TOWER | {"model_type": "pixtral", "hidden_act": "silu", "image_size": 64, "patch_size": 16}
MISTRAL3: Config = (
    LLAMA
    | named("Mistral3ForConditionalGeneration", "mistral3")
    | {"text_type": "ministral3", "vision_config": PIXTRAL, "outer": {"spatial_merge_size": 2}}
    | {"rope_theta": None, "max_position_embeddings": 1024}
    | {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "llama_4_scaling_beta": 0.3,
        }
        | {"original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
        | {"beta_fast": 32.0, "beta_slow": 1.0}
    }
)
MUSE: Config = (
    LLAMA
    | named("MuseGlimmerForConditionalGeneration", "muse_glimmer")
    | {"num_hidden_layers": 4, "layer_types": [SLIDING] * 3 + [FULL], "sliding_window": 24}
    | {"qk_scale_factor": 1.7, "output_multiplier": 0.8, "final_logit_softcapping": 12.0}
    | {"outer": {"out_hidden_size": 256, "projector_hidden_size": 96}}
    | {
        "vision_config": TOWER
        | {"patch_size": 14, "patch_temporal": 2, "merge_size": 2, "layer_norm_eps": 1e-5}
        | {"pos_emb_height": 4, "pos_emb_width": 4}
    }
)
MINIMAX: Config = (
    LLAMA
    | LOCAL_EXPERTS
    | named("MiniMaxM2ForCausalLM", "minimax_m2")
    | {"rotary_dim": 32, "scoring_func": "sigmoid"}
)
PHI3: Config = (
    LLAMA
    | named("Phi3ForCausalLM", "phi3")
    | {"head_dim": None, "pad_token_id": 0, "original_max_position_embeddings": 65536}
)
# The tests' first window is longer than its original context, and their second is not.
LONG_ROPE: Config = {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 256,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + pair / 20 for pair in range(12)],
        "long_factor": [1.0 + pair for pair in range(12)],
    },
}
SMOLLM3: Config = (
    LLAMA
    | named("SmolLM3ForCausalLM", "smollm3")
    | {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "pad_token_id": 0}
)
KIMI: Config = (
    DEEPSEEK3
    | ROUTED
    | named("KimiK25ForConditionalGeneration", "kimi_k25")
    | {"text_type": "deepseek_v3", "outer": {"projection_hidden_size": 64}}
    | {
        "vision_config": TOWER
        | {
            "patch_size": 14,
            "pos_emb_height": 8,
            "pos_emb_width": 8,
            "init_pos_emb_height": 8,
            "init_pos_emb_width": 8,
        }
    }
)

FAMILIES: dict[str, Config] = {
    "qwen4": QWEN4,
    "qwen3next": QWEN3_NEXT,
    "qwen3vl": QWEN3_VL,
    "qwen3vlmoe": QWEN3_VL_MOE,
    "glm_shared": GLM_SHARED,
    "glm4": GLM4,
    "glm_flash": GLM_FLASH,
    "glm5_next": GLM5_NEXT,
    "gpt_oss": GPT_OSS,
    "mistral3": MISTRAL3,
    "muse": MUSE,
    "minimax": MINIMAX,
    "phi3": PHI3,
    "smollm3": SMOLLM3,
    "kimi": KIMI,
}
