"""Tiny seeded random checkpoints, laid out on disk like the released ones.

Norms and biases are random too: dropping or misplacing any of them changes the logits.
"""

import copy
import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

Config = dict[str, Any]
Shape = tuple[int, ...]

LOGIT_SPREAD = 3.0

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


FULL, SLIDING = "full_attention", "sliding_attention"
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


def draw(name: str, shape: Shape, config: Config) -> torch.Tensor:
    """Random values that keep activations near unit size and logits LOGIT_SPREAD wide."""
    noise = torch.randn(shape)
    if name.endswith("A_log"):
        return 0.7 * noise
    if name.endswith("dt_bias"):
        return noise - 2.5  # memories from a few tokens to about a hundred
    if name.endswith("bias"):
        return 0.3 * noise
    if len(shape) == 1:
        return 1 + 0.25 * noise
    is_head = "embed" in name or "lm_head" in name
    spread: float = LOGIT_SPREAD / config.get("logit_scale", 1.0) if is_head else 1.0
    return noise * spread / math.sqrt(shape[-1])


def tensor_shapes(config: Config) -> dict[str, Shape]:
    """Ask transformers which tensors the model has, with its fused experts taken apart as in releases."""
    parsed = AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(parsed).state_dict()
    if parsed.tie_word_embeddings:
        del state["lm_head.weight"]
    shapes: dict[str, Shape] = {}
    for name, tensor in state.items():
        stem, _, leaf = name.rpartition(".")
        if stem.endswith(".experts"):
            parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            experts, rows, columns = tensor.shape
            for expert in range(experts):
                shapes |= {f"{stem}.{expert}.{part}.weight": (rows // len(parts), columns) for part in parts}
        else:
            shapes[name] = tuple(tensor.shape)
    return shapes


def given(config: Config) -> Config:
    """A key set to None is left out."""
    return {key: value for key, value in config.items() if value is not None}


def save(out: Path, config: Config, tensors: dict[str, torch.Tensor], tokenizer: Path) -> Path:
    shutil.copytree(tokenizer, out, dirs_exist_ok=True)
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return out


def make_tiny(out: Path, config: Config, tokenizer: Path, seed: int = 0) -> Path:
    """Write a checkpoint with the files of `tokenizer`."""
    config = given(config)
    shapes = tensor_shapes(config)
    dtype = getattr(torch, config.setdefault("dtype", "bfloat16"))
    torch.manual_seed(seed)
    return save(
        out, config, {name: draw(name, shapes[name], config).to(dtype) for name in sorted(shapes)}, tokenizer
    )
