"""The released models' configs, and checkpoints with their true tensor names, types and shapes."""

import json
import math
import re
import struct
from pathlib import Path

import numpy as np

from make_dsv4 import FP4_NAMES, FP8_CONFIG, mtp_shapes, released_shapes
from make_dsv41 import NARROW_FP8_NAMES, TABLE_NAMES, completed, filled_tokenizer, shapes_of
from make_tiny import FULL, LINEAR, QWEN35_ROPE, SLIDING, Config, Shape, nested, tensor_shapes

Headers = dict[str, tuple[str, Shape]]

BYTES = {"F32": 4, "BF16": 2, "I64": 8, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1}
TENSORS_PER_SHARD = 1600
V3_FP8_NAMES = re.compile(r"((?<!weights)(?<!eh)_proj|_mqa|wq_b|wk)\.weight$")

V4_FLASH: Config = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 1.5,
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 1,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "expert_dtype": "fp4",
    "quantization_config": FP8_CONFIG,
}
V4_PRO: Config = V4_FLASH | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
}
NORTH_MINI_CODE: Config = {
    "architectures": ["Cohere2MoeForCausalLM"],
    "model_type": "cohere2_moe",
    "vocab_size": 262144,
    "hidden_size": 2048,
    "num_hidden_layers": 49,
    "max_position_embeddings": 500000,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rope_theta": 50000,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "layer_types": [SLIDING if layer % 4 else FULL for layer in range(49)],
    "first_k_dense_replace": 1,
    "prefix_dense_intermediate_size": 3072,
    "intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "expert_selection_fn": "sigmoid",
    "norm_topk_prob": False,
    "logit_scale": 1.0,
}
CODESTRAL_MAMBA: Config = {
    "architectures": ["Mamba2ForCausalLM"],
    "model_type": "mamba2",
    "vocab_size": 32768,
    "hidden_size": 4096,
    "num_hidden_layers": 64,
    "expand": 2,
    "intermediate_size": 8192,
    "num_heads": 128,
    "head_dim": 64,
    "state_size": 128,
    "n_groups": 8,
    "norm_before_gate": True,
    "time_step_rank": 256,
    "time_step_limit": [0.0, math.inf],
}
V3: Config = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": FP8_CONFIG,
}
V32: Config = V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
V41_FLASH: Config = {key: value for key, value in V4_FLASH.items() if key != "quantization_config"} | {
    "architectures": None,
    "model_type": "deepseek_v41_text",
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0],
    "q_lora_rank": 1280,
    "n_routed_experts": 384,
    "moe_intermediate_size": 2304,
    "num_hash_layers": None,
    "num_nextn_predict_layers": 3,
    "rms_norm_eps": 1e-20,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "engram_layer_ids": [1, 14],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 16_000_000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
}
GRANITE_H_SMALL: Config = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "hidden_size": 4096,
    "num_hidden_layers": 40,
    "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
    "position_embedding_type": "nope",
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "mamba_n_heads": 128,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "num_local_experts": 72,
    "num_experts_per_tok": 10,
    "intermediate_size": 768,
    "shared_intermediate_size": 1536,
    "attention_multiplier": 0.0078125,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "logits_scaling": 16,
    "tie_word_embeddings": True,
}
NEMOTRON_NANO_9B: Config = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "hidden_size": 4480,
    "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 15680,
    "mamba_num_heads": 128,
    "mamba_head_dim": 80,
    "max_position_embeddings": 131072,
}
NEMOTRON_NANO_30B: Config = NEMOTRON_NANO_9B | {
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "intermediate_size": 1856,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
# The towers have transformers' default sizes.
QWEN35_9B: Config = {
    "model_type": "qwen3_5",
    "vision_config": {},
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": QWEN35_ROPE | {"mrope_section": [11, 11, 10]},
}
QWEN35_35B: Config = QWEN35_9B | {
    "model_type": "qwen3_5_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
GEMMA4_E2B: Config = {
    "model_type": "gemma4",
    "vision_config": {},
    "audio_config": {},
    "vocab_size": 262144,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
GEMMA4_26B: Config = {
    "model_type": "gemma4",
    "vision_config": {},
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}

QWEN4_35B: Config = {
    "architectures": ["Qwen4MoeForConditionalGeneration"],
    "model_type": "qwen4_moe",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "layer_types": ([LINEAR] * 3 + [FULL]) * 10,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "rope_parameters": QWEN35_ROPE | {"mrope_section": [11, 11, 10]},
    "hc_count": 4,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 10_000_000,
    "split_ngram_parts": 128,
    "eos_token_id": 248044,
    "mtp_num_hidden_layers": 1,
    "vision_config": {"depth": 27, "out_hidden_size": 2048},
}


def usual_headers(config: Config) -> Headers:
    found: Headers = {}
    for name, shape in tensor_shapes(config).items():
        found[name] = ("BF16", shape)
        if "quantization_config" in config and V3_FP8_NAMES.search(name):
            blocks = tuple(-(-size // 128) for size in shape)
            found |= {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("F32", blocks)}
    return found


def headers(config: Config) -> Headers:
    if config["model_type"] == "deepseek_v41":
        shapes, block = shapes_of(config["text_config"]), 32
    elif config["model_type"] == "deepseek_v4":
        drafts = mtp_shapes(config) if config["num_nextn_predict_layers"] else {}
        shapes, block = released_shapes(config) | drafts, 128
    else:
        return usual_headers(config)
    found: Headers = {}
    for name, shape in shapes.items():
        scale = name.removesuffix("weight") + "scale"
        if FP4_NAMES.search(name):
            found |= {name: ("I8", (shape[0], shape[1] // 2)), scale: ("F8_E8M0", (shape[0], shape[1] // 32))}
        elif TABLE_NAMES.search(name):
            found |= {name: ("F8_E4M3", shape), scale: ("F8_E8M0", (shape[0], shape[1] // 32))}
        elif NARROW_FP8_NAMES.search(name):
            found |= {name: ("F8_E4M3", shape), scale: ("F8_E8M0", (shape[0] // block, shape[1] // block))}
        else:
            found[name] = (
                "I64" if name.endswith("tid2eid") else "BF16" if name.endswith(".weight") else "F32",
                shape,
            )
    return found


def noise(name: str, dtype: str, shape: Shape, random: np.random.Generator) -> bytes:
    """Up to a few megabytes, to be repeated, of values that keep activations near unit size."""
    count, spread = min(math.prod(shape), 3_000_017), shape[-1] ** -0.5
    if dtype == "I64":
        return bytes((np.arange(count) % 251).astype("<i8"))
    if dtype == "F8_E8M0":
        return bytes(random.integers(0, 2, count, np.uint8) + (118 if FP4_NAMES.search(name) else 120))
    if dtype in ("I8", "F8_E4M3"):
        codes = np.frombuffer(random.bytes(count), np.uint8)
        return (codes if dtype == "I8" else codes & 0x8F | 0x30).tobytes()
    values = random.standard_normal(count, np.float32) * spread + ("norm" in name)
    return bytes(values if dtype == "F32" else values.view("<u2")[1::2])


def write_release(out: Path, config: Config, filled: bool = False, tokenizer: Path | None = None) -> Headers:
    """Shards with no data on the disk, or else `filled` with noise. Only V4.1 takes the tokenizer."""
    if tokenizer and "engram_layer_ids" in config:
        config = completed(config, filled_tokenizer(tokenizer, out, config["vocab_size"]))
    out.mkdir(exist_ok=True)
    config = nested(config)
    (out / "config.json").write_text(json.dumps(config))
    tensors, index, random = headers(config), {}, np.random.default_rng(0)
    names = list(tensors)
    for first in range(0, len(names), TENSORS_PER_SHARD):
        shard, header, end = f"model-{first:06}.safetensors", {}, 0
        part = {name: tensors[name] for name in names[first : first + TENSORS_PER_SHARD]}
        sizes = {name: BYTES[dtype] * math.prod(shape) for name, (dtype, shape) in part.items()}
        for name, (dtype, shape) in part.items():
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + sizes[name]]}
            index[name], end = shard, end + sizes[name]
        text = json.dumps(header).encode()
        with (out / shard).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for name, (dtype, shape) in part.items() if filled else ():
                piece = noise(name, dtype, shape, random)
                for start in range(0, sizes[name], len(piece)):
                    file.write(piece[: sizes[name] - start])
            file.truncate(8 + len(text) + end)
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return tensors
