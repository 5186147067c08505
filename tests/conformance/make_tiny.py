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


def draw(name: str, shape: torch.Size) -> torch.Tensor:
    """Random values that keep activations near unit size and logits LOGIT_SPREAD wide."""
    noise = torch.randn(shape)
    if name.endswith("bias"):
        return 0.3 * noise
    if len(shape) == 1:
        return 1 + 0.25 * noise
    spread = LOGIT_SPREAD if "embed" in name or "lm_head" in name else 1.0
    return noise * spread / math.sqrt(shape[-1])


def tensor_shapes(config: Config) -> dict[str, torch.Size]:
    """Ask transformers which tensors the model has."""
    parsed = AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(parsed).state_dict()
    if parsed.tie_word_embeddings:
        del state["lm_head.weight"]
    return {name: tensor.shape for name, tensor in state.items()}


def make_tiny(out: Path, config: Config, tokenizer: Path, seed: int = 0) -> Path:
    """Write a checkpoint with the files of `tokenizer`. A key set to None is left out."""
    config = {key: value for key, value in config.items() if value is not None}
    shapes = tensor_shapes(config)
    dtype = getattr(torch, config.setdefault("dtype", "bfloat16"))
    torch.manual_seed(seed)
    tensors = {name: draw(name, shapes[name]).to(dtype) for name in sorted(shapes)}
    shutil.copytree(tokenizer, out, dirs_exist_ok=True)
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return out
