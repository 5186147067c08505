"""Loads a compressed-tensors folder in transformers, with its activations rounded as its config says.

transformers keeps a layer's experts in one parameter, whose inputs compressed-tensors cannot reach, and
ignores their tensor scales. So each expert becomes linear layers of its own here, as in llm-compressor.
"""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from make_tiny import family

# Left alone, the weights are rounded once more, to BF16, as they are unpacked.
nvfp4.unpack_fp4_from_uint8 = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
# A release's names, and transformers' in memory.
NAMES_IN_MEMORY = {
    "mixtral": {"block_sparse_moe": "mlp", ".w1": ".gate_proj", ".w3": ".up_proj", ".w2": ".down_proj"},
    "granitemoe": {"router.layer": "router"},
    "nemotron_h": {"backbone": "model"},
    "kimi_k25": {
        "language_model.lm_head": "lm_head",
        "language_model.model": "model.language_model",
        "language_model\\\\.model": "model\\\\.language_model",
    },
    "glm5_next": {"hc_attn_": "attn_hc.", "hc_ffn_": "ffn_hc."}
    | {f"self_attn.{part}": f"self_attn.forget_gate.{part}" for part in ("f_", "dt_bias", "A_log")},
}
NAMES_IN_MEMORY["minimax_m2"] = NAMES_IN_MEMORY["mixtral"]
# Tensors that it joins as it loads them, in the order of their names.
JOINED = {r"shard_\d\.": "", r"[qkv]_conv1d": "conv1d"}


def one_by_one(fused: Any) -> Any:
    count, width, hidden = fused.down_proj.shape
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    if hasattr(fused, "up_proj"):
        del shapes["gate_proj"]
    experts = nn.ModuleList(
        nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
        for _ in range(count)
    )

    def forward(x: Any, chosen: Any, weights: Any) -> Any:
        out = torch.zeros_like(x)
        for index in chosen.unique():
            tokens, slots = torch.where(chosen == index)
            expert = experts[index]
            up = expert.up_proj(x[tokens])
            if "gate_proj" in expert:
                inner = fused._apply_gate(torch.cat([expert.gate_proj(x[tokens]), up], -1))
            else:
                inner = fused.act_fn(up)
            out.index_add_(0, tokens, expert.down_proj(inner) * weights[tokens, slots, None])
        return out

    experts.forward = forward
    return experts


def model_class(folder: Path) -> Any:
    has_towers = "text_config" in json.loads((folder / "config.json").read_text())
    return AutoModelForImageTextToText if has_towers else AutoModelForCausalLM


def joined(tensors: dict[str, Any]) -> dict[str, Any]:
    pieces: dict[str, list[Any]] = {}
    for stored in sorted(tensors, key=lambda name: name.replace("q_conv", "a_conv")):
        name = stored
        for pattern, whole in JOINED.items():
            name = re.sub(pattern, whole, name)
        pieces.setdefault(name, []).append(tensors[stored])
    return {name: torch.cat(each) if len(each) > 1 else each[0] for name, each in pieces.items()}


def load_by_hand(folder: Path, tensors: dict[str, Any]) -> Any:
    config = AutoConfig.from_pretrained(folder)
    scheme = json.dumps(config.quantization_config)
    del config.quantization_config
    for released, own in NAMES_IN_MEMORY.get(family(config.model_type), {}).items():
        scheme = scheme.replace(released, own)
        tensors = {name.replace(released, own): tensor for name, tensor in tensors.items()}
    model = model_class(folder).from_config(config, dtype=torch.float32, attn_implementation="eager")
    for name, module in list(model.named_modules()):
        if name.endswith(".experts"):
            model.set_submodule(name, one_by_one(module))
    quantization = QuantizationConfig.model_validate_json(scheme)
    apply_quantization_config(model, quantization)
    compressor = ModelCompressor(quantization_config=quantization)
    compressor.compress_model(model)
    found = model.load_state_dict(joined(tensors), strict=False)
    # Kimi's tower would need more than new names, and no text reaches it.
    others = r"mtp\." + r"|(model\.)?(vision_tower|mm_projector)" * (config.model_type == "kimi_k25")
    strays = [*found.unexpected_keys, *set(found.missing_keys) - {"lm_head.weight"}]
    if not all(re.match(others, name) for name in strays):
        raise RuntimeError(f"{folder} does not fit its model: {found}")
    return model.eval()


def load(folder: Path) -> Any:
    """It takes an unquantized checkpoint too."""
    tensors = {
        name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()
    }
    # `from_pretrained` also looks for a plain weight in Mamba-2's last layer.
    if any(
        name.endswith("_packed") and any(part in name for part in (".experts.", ".mixer.", ".mamba."))
        for name in tensors
    ):
        return load_by_hand(folder, tensors)
    return model_class(folder).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
