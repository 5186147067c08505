"""Tiny seeded random checkpoints, laid out on disk like the released ones.

Norms and biases are random too: dropping or misplacing any of them changes the logits.
"""

import copy
import json
import math
import shutil
from pathlib import Path
from typing import Any

import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GemmaTokenizer
from transformers.core_model_loading import revert_weight_conversion

Config = dict[str, Any]
Shape = tuple[int, ...]

LOGIT_SPREAD = 3.0
# For these model types, the tensors have the names and layouts that `save_pretrained` gives them.
SAVED_BY_TRANSFORMERS = (
    "qwen4",
    "qwen3_next",
    "qwen3_vl",
    "glm4",
    "glm5",
    "gpt_oss",
    "mistral3",
    "ministral3",
    "muse",
    "minimax",
    "phi3",
    "smollm3",
    "kimi",
)

# heads * head_dim differs from hidden_size on purpose, as it does in many released models.
LLAMA: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 65536,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e5,
    "tie_word_embeddings": False,
}


FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
COHERE2MOE: Config = LLAMA | {
    "architectures": ["Cohere2MoeForCausalLM"],
    "model_type": "cohere2_moe",
    "num_hidden_layers": 5,
    "layer_types": [FULL, SLIDING, SLIDING, SLIDING, FULL],
    "sliding_window": 24,
    "layer_norm_eps": 1e-5,
    "logit_scale": 0.5,
    "first_k_dense_replace": 1,
    "prefix_dense_intermediate_size": 192,
    "intermediate_size": 64,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "expert_selection_fn": "sigmoid",
    "norm_topk_prob": False,
    "tie_word_embeddings": None,
}
MAMBA2: Config = {
    "architectures": ["Mamba2ForCausalLM"],
    "model_type": "mamba2",
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_heads": 8,
    "head_dim": 32,
    "state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
    "time_step_limit": [0.0, math.inf],
}
QWEN35_ROPE: Config = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [3, 3, 2],
}
QWEN35: Config = LLAMA | {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "mtp_num_hidden_layers": 1,
    "rope_theta": None,
    "rope_parameters": QWEN35_ROPE,
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
}
EXPERTS: Config = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN35MOE: Config = (
    QWEN35
    | EXPERTS
    | {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "intermediate_size": None,
        "shared_expert_intermediate_size": 192,
    }
)
MISTRAL: Config = LLAMA | {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "sliding_window": 65536,
}
QWEN2: Config = LLAMA | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "head_dim": None,
    "use_sliding_window": False,
    "sliding_window": 24,
    "max_window_layers": 1,
}
QWEN3: Config = QWEN2 | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 64}
QWEN3MOE: Config = (
    QWEN3
    | EXPERTS
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True}
)
LOCAL_EXPERTS: Config = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64}
MIXTRAL: Config = LLAMA | LOCAL_EXPERTS | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
GRANITE: Config = LLAMA | {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "head_dim": None,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.25,
}
GRANITEMOE: Config = (
    GRANITE | LOCAL_EXPERTS | {"architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe"}
)
GRANITE_SHARED: Config = GRANITEMOE | {
    "architectures": ["GraniteMoeSharedForCausalLM"],
    "model_type": "granitemoeshared",
    "shared_intermediate_size": 192,
}
GRANITE_HYBRID: Config = GRANITE_SHARED | {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
    "mamba_n_groups": 1,
    "mamba_expand": 2,
    "mamba_chunk_size": 32,
}
GRANITE_HYBRID_DENSE: Config = GRANITE_HYBRID | {
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "intermediate_size": 192,
}
# The inner size is three times the width, whatever `expand` says.
NEMOTRON: Config = LLAMA | {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "M*-M",
    "rms_norm_eps": None,
    "rope_theta": None,
    "layer_norm_epsilon": 1e-5,
    "mamba_num_heads": 12,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "conv_kernel": 4,
    "expand": 2,
    "chunk_size": 32,
}
ROUTED: Config = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "n_group": 1,
    "topk_group": 1,
}
NEMOTRON_MOE: Config = (
    NEMOTRON | ROUTED | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 192}
)
DEEPSEEK3: Config = (
    LLAMA
    | ROUTED
    | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "head_dim": None,
        "q_lora_rank": 192,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": 48,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "scoring_func": "sigmoid",
        "num_nextn_predict_layers": 0,
        "max_position_embeddings": 4096,
        "rope_scaling": {
            "type": "yarn",
            "factor": 16.0,
            "original_max_position_embeddings": 256,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    }
)
# The indexer keeps far fewer tokens than the tests have. With many heads, its scores do not tie at zero.
DEEPSEEK32: Config = DEEPSEEK3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 32,
    "index_head_dim": 64,
    "index_topk": 48,
}
GLM_DSA: Config = DEEPSEEK32 | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "n_group": 1,
    "topk_group": 1,
    "rope_scaling": None,
}
# transformers' names in memory, and those of the releases.
RELEASED_NAMES: dict[str, dict[str, str]] = {
    "mixtral": {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    "gemma3": {
        "model.language_model.": "language_model.model.",
        "model.vision_tower.": "vision_tower.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    },
    "nemotron_h": {"model.": "backbone."},
    "granitemoe": {
        "router.weight": "router.layer.weight",
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
    },
}
TOWER: Config = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA3: Config = LLAMA | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "sliding_window": 24,
    "query_pre_attn_scalar": 64,
    "rope_local_base_freq": 2e3,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": None,
}
GEMMA3_WITH_TOWER: Config = GEMMA3 | {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "vision_config": TOWER | {"intermediate_size": 16, "image_size": 32, "patch_size": 2},
}
GEMMA4: Config = LLAMA | {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "sliding_window": 24,
    "global_head_dim": 128,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "rope_theta": None,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 2e4},
        FULL: {"rope_type": "proportional", "rope_theta": 5e5, "partial_rotary_factor": 0.25},
    },
    "vision_config": TOWER
    | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
}
GEMMA4MOE: Config = GEMMA4 | {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
# As E2B and E4B: an embedding for each layer, shared keys and values, and sound.
GEMMA4_SMALL: Config = GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL] * 2,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 64,
    "audio_config": TOWER | {"output_proj_dims": 16, "subsampling_conv_channels": [4, 4]},
}


def draw_gemma4(name: str, noise: torch.Tensor) -> torch.Tensor | None:
    if name.endswith("model.norm.weight"):
        return LOGIT_SPREAD * noise  # mixed signs, or the tied head would only echo the input token
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.4 + 0.1 * noise  # its attention scores are not divided by sqrt(head_dim)
    if name.endswith("router.scale"):
        return (1 + 0.25 * noise) * math.sqrt(len(noise))
    return noise / math.sqrt(noise.shape[-1]) if noise.ndim > 1 else None


def draw(name: str, shape: Shape, config: Config) -> torch.Tensor:
    """Random values that keep activations near unit size and logits LOGIT_SPREAD wide."""
    noise = torch.randn(shape)
    if config["model_type"].startswith("gemma4") and (drawn := draw_gemma4(name, noise)) is not None:
        return drawn
    is_gemma3 = config["model_type"].startswith("gemma3")
    if is_gemma3 and name.endswith("model.norm.weight"):
        return noise - 1  # added to one, as mixed signs keep the tied head from echoing the input token
    if name.endswith("A_log"):
        return 0.7 * noise
    if name.endswith("dt_bias"):
        return noise - 2.5  # memories from a few tokens to about a hundred
    if name.endswith("bias"):
        return 0.3 * noise
    if len(shape) <= 1:
        has_offsets = config["model_type"].startswith(("qwen3_5", "qwen3_next", "qwen4"))
        is_added_to_one = has_offsets and "linear_attn" not in name
        is_added_to_one |= config["model_type"].startswith("muse") and name.endswith("layernorm.weight")
        return 0.25 * noise + (0 if is_added_to_one or is_gemma3 else 1)
    if config["model_type"] == "gpt_oss" and name.endswith("_proj"):
        # They are stored transposed. The first is large enough to reach its clamp.
        return noise * (3 if "gate_up" in name else 0.3) / math.sqrt(shape[-2])
    is_head = "embed" in name or "lm_head" in name
    spread: float = LOGIT_SPREAD / config.get("logit_scale", 1.0) if is_head else 1.0
    return noise * spread / math.sqrt(shape[-1])


def family(model_type: str) -> str:
    return model_type.removesuffix("shared").removesuffix("hybrid")


def released_name(name: str, model_type: str) -> str:
    for own, released in RELEASED_NAMES.get(family(model_type), {}).items():
        name = name.replace(own, released)
    return name


def tensor_shapes(config: Config) -> dict[str, Shape]:
    """Ask transformers for the tensors. Only Granite and releases with towers fuse their experts."""
    parsed, has_towers = AutoConfig.for_model(**copy.deepcopy(config)), "text_config" in config
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if has_towers else AutoModelForCausalLM).from_config(parsed)
    state = model.state_dict()
    if parsed.tie_word_embeddings:
        del state["lm_head.weight"]
    if parsed.model_type.startswith(SAVED_BY_TRANSFORMERS):
        state = revert_weight_conversion(model, state)
        floats = {name: tuple(each.shape) for name, each in state.items() if each.is_floating_point()}
        return floats | draft_shapes(config, floats)
    shapes: dict[str, Shape] = {}
    for name, tensor in state.items():
        stem, _, leaf = name.rpartition(".")
        if stem.endswith(".experts") and not has_towers and not parsed.model_type.startswith("granite"):
            parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            experts, rows, columns = tensor.shape
            for expert in range(experts):
                shapes |= {f"{stem}.{expert}.{part}.weight": (rows // len(parts), columns) for part in parts}
        else:
            shapes[name] = tuple(tensor.shape)
    shapes = {released_name(name, parsed.model_type): shape for name, shape in shapes.items()}
    return shapes | draft_shapes(config, shapes)


def draft_shapes(config: Config, shapes: dict[str, Shape]) -> dict[str, Shape]:
    """The multi-token prediction block, which transformers does not load."""
    text = config.get("text_config", config)
    if text.get("num_nextn_predict_layers") and "first_k_dense_replace" in text:
        return deepseek3_draft(text, shapes)
    return qwen35_draft(text, shapes) if text.get("mtp_num_hidden_layers") else {}


def qwen35_draft(text: Config, shapes: dict[str, Shape]) -> dict[str, Shape]:
    copied = (
        text["layer_types"].index(FULL)
        if "layer_types" in text
        else text.get("full_attention_interval", 4) - 1
    )
    width, block = text["hidden_size"], f".layers.{copied}."
    draft = {
        f"mtp.layers.0.{name.partition(block)[2]}": shape for name, shape in shapes.items() if block in name
    }
    draft["mtp.pre_fc_norm_embedding.weight"] = (width,)
    draft["mtp.pre_fc_norm_hidden.weight"] = (text.get("hc_count", 1) * width,)
    if "hc_count" not in text:
        return draft | {"mtp.norm.weight": (width,), "mtp.fc.weight": (width, 2 * width)}
    mixer = ".hyper_connection_mixer."
    draft |= {
        f"mtp{mixer}{name.partition(mixer)[2]}": shape for name, shape in shapes.items() if mixer in name
    }
    return draft | {f"mtp.fc_{half}.weight": (width, width) for half in ("embedding", "hidden")}


def deepseek3_draft(text: Config, shapes: dict[str, Shape]) -> dict[str, Shape]:
    """One more layer, with its own embedding and head. It has attention, and one stream."""
    width, layers = text["hidden_size"], text["num_hidden_layers"]
    copied = text["layer_types"].index(FULL) if FULL in text.get("layer_types", []) else layers - 1
    while "indexer_types" in text and text["indexer_types"][copied] == "shared":
        copied -= 1
    blocks = next(name for name in shapes if name.endswith("layers.0.input_layernorm.weight")).partition("0")[
        0
    ]
    block = f"{blocks}{copied}."
    draft = {name.removeprefix(block): shape for name, shape in shapes.items() if name.startswith(block)}
    draft = {name: shape for name, shape in draft.items() if not name.startswith("hc_")}
    draft |= {f"{norm}.weight": (width,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    draft |= {
        f"{table}.weight": (text["vocab_size"], width) for table in ("embed_tokens", "shared_head.head")
    }
    draft["eh_proj.weight"] = (width, 2 * width)
    return {f"{blocks}{layers}.{name}": shape for name, shape in draft.items()}


def nested(config: Config) -> Config:
    """Where there is a tower, the text model's keys move under text_config."""
    if "vision_config" not in config:
        return config
    keys = {"architectures", "model_type", "vision_config", "audio_config"}
    text = {key: value for key, value in config.items() if key not in keys | {"outer", "text_type"}}
    text["model_type"] = config.get("text_type", f"{config['model_type']}_text")
    outer = {key: value for key, value in config.items() if key in keys | {"tie_word_embeddings", "dtype"}}
    more: Config = config.get("outer", {})
    return outer | more | {"text_config": text}


def given(config: Config) -> Config:
    """A key set to None is left out."""
    return {key: value for key, value in config.items() if value is not None}


def save(out: Path, config: Config, tensors: dict[str, torch.Tensor], tokenizer: Path) -> Path:
    shutil.copytree(tokenizer, out, dirs_exist_ok=True)
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return out


def make_gemma3_tokenizer(out: Path, text: Path, size: int) -> Path:
    """Both files, with runs of white space as added tokens, and an image token past the last row."""
    marks, runs = ["<start_of_turn>", "<end_of_turn>"], ["\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁"]
    with (out / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            input=str(text),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            user_defined_symbols=marks + runs,
            minloglevel=2,
            pad_id=0,
            eos_id=1,
            bos_id=2,
            unk_id=3,
            eos_piece="<eos>",
            bos_piece="<bos>",
        )
    roles = {f"{role}_token": f"<{role}>" for role in ["pad", "eos", "bos", "unk"]}
    added = [{"content": token, "special": token not in runs} for token in [*roles.values(), *marks, *runs]]
    listed = dict(enumerate(added)) | {size: {"content": "<image_soft_token>", "special": True}}
    settings = roles | {"added_tokens_decoder": listed, "add_bos_token": True, "mask_token": None}
    (out / "tokenizer_config.json").write_text(json.dumps(settings))
    GemmaTokenizer.from_pretrained(out).backend_tokenizer.save(str(out / "tokenizer.json"))
    return out


def saved_by_transformers(out: Path, config: Config, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    model_class: Any = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    model = model_class.from_config(AutoConfig.for_model(**copy.deepcopy(config)), dtype=dtype)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(draw(name, tuple(tensor.shape), config))
    model.save_pretrained(out)
    (out / "generation_config.json").unlink()
    # transformers saves some of Kimi's modules under other names than the release has.
    saved = load_file(out / "model.safetensors")
    tensors = {
        name.replace("model.blocks.", "model.layers.")
        .replace("encoder.patch_embed", "patch_embed")
        .replace("model.mm_", "mm_"): tensor.clone()
        for name, tensor in saved.items()
    }
    drafts = draft_shapes(config, {name: tuple(tensor.shape) for name, tensor in tensors.items()})
    return tensors | {name: draw(name, shape, config).to(dtype) for name, shape in drafts.items()}


def make_tiny(out: Path, config: Config, tokenizer: Path, seed: int = 0) -> Path:
    """Write a checkpoint with the files of `tokenizer`."""
    if config.get("hidden_size_per_layer_input"):
        config = {"vocab_size_per_layer_input": config["vocab_size"]} | config
    config = nested(given(config))
    if config.get("q_lora_rank") == 0:
        config["q_lora_rank"] = None
    dtype = getattr(torch, config.setdefault("dtype", "bfloat16"))
    if config["model_type"].startswith(SAVED_BY_TRANSFORMERS):
        torch.manual_seed(seed)
        if "vision_config" in config:
            out.mkdir(parents=True, exist_ok=True)
            (out / "preprocessor_config.json").write_text(
                json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
            )
        return save(out, config, saved_by_transformers(out, config, dtype), tokenizer)
    shapes = tensor_shapes(config)
    torch.manual_seed(seed)
    return save(
        out, config, {name: draw(name, shapes[name], config).to(dtype) for name in sorted(shapes)}, tokenizer
    )
