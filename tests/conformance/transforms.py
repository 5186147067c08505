"""What other tools fold into a checkpoint before they round it. None of it changes what the model computes.

It is written against transformers' names, apart from denforge's own transform, and transformers checks it.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

# The modules of a block that read its first norm, and those that add to the residual stream.
MIXER_READERS = ("q_proj", "k_proj", "v_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
NETWORK_READERS = ("gate_proj", "up_proj", "mlp.gate")
WRITERS = ("o_proj", "out_proj", "down_proj")
SPREAD = 2.0


class Weights:
    """A Llama, a Qwen3-MoE or a Qwen3.5 in F32, in which a norm's weight is the factor that it applies."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.folder = folder
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_text())
        self.text: dict[str, Any] = self.config.get("text_config", self.config)
        self.tensors: dict[str, Any] = {
            name: tensor.float() + self.offset(name)
            for name, tensor in load_file(folder / "model.safetensors").items()
        }
        self.random = torch.Generator().manual_seed(seed)
        [self.embedding] = self.named("", "embed_tokens")
        self.final_norm = self.embedding.replace("embed_tokens", "norm")

    def offset(self, name: str) -> float:
        is_norm = "norm" in name and "linear_attn" not in name and "visual" not in name
        return float(is_norm and "text_config" in self.config)

    def save(self, out: Path, dtype: str) -> Path:
        shutil.copytree(self.folder, out, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
        stored = {name: tensor - self.offset(name) for name, tensor in self.tensors.items()}
        stored = {name: tensor.to(getattr(torch, dtype)).contiguous() for name, tensor in stored.items()}
        save_file(stored, out / "model.safetensors", metadata={"format": "pt"})
        (out / "config.json").write_text(json.dumps(self.config))
        return out

    def named(self, prefix: str, *modules: str) -> list[str]:
        ends = tuple(f"{module}.weight" for module in modules)
        return [
            name
            for name in self.tensors
            if name.startswith(prefix) and name.endswith(ends) and "visual" not in name
        ]

    def prefixes(self, module: str) -> list[str]:
        return [name.removesuffix(f"{module}.weight") for name in self.named("", module)]

    def change_rows(self, name: str, change: Callable[[Any], Any]) -> None:
        """A bias goes with its rows."""
        self.tensors[name] = change(self.tensors[name].T).T
        bias = name.removesuffix("weight") + "bias"
        if bias in self.tensors:
            self.tensors[bias] = change(self.tensors[bias][None])[0]

    def change_columns(self, name: str, change: Callable[[Any], Any]) -> None:
        self.tensors[name] = change(self.tensors[name])

    def stream_norms(self) -> dict[str, list[str]]:
        """The blocks' norms, with the matrices that read them."""
        norms = {}
        for block in self.prefixes("input_layernorm"):
            norms[f"{block}input_layernorm.weight"] = self.named(block, *MIXER_READERS)
            norms[f"{block}post_attention_layernorm.weight"] = self.named(block, *NETWORK_READERS)
        return norms

    def scales(self, count: int) -> Any:
        return SPREAD ** (2 * torch.rand(count, generator=self.random) - 1)

    def order(self, count: int) -> Any:
        return torch.randperm(count, generator=self.random)

    def rotation(self, size: int) -> Any:
        return torch.linalg.qr(torch.randn(size, size, generator=self.random))[0]

    def heads(self) -> tuple[int, int, int]:
        """The heads of keys, the heads of queries for each of them, and their size."""
        groups = self.text["num_key_value_heads"]
        return groups, self.text["num_attention_heads"] // groups, self.text["head_dim"]


def times(factors: Any) -> Callable[[Any], Any]:
    return lambda matrix: matrix * factors


def turned(rotation: Any) -> Callable[[Any], Any]:
    return lambda matrix: matrix @ rotation


def ordered(order: Any) -> Callable[[Any], Any]:
    """Takes equal runs of columns in this order."""
    return lambda matrix: matrix.unflatten(-1, (len(order), -1))[..., order, :].flatten(-2)


def channel_scales(weights: Weights) -> None:
    """As AWQ and SmoothQuant fold them."""
    for norm, readers in weights.stream_norms().items():
        scales = weights.scales(len(weights.tensors[norm]))
        weights.change_columns(norm, times(1 / scales))
        for reader in readers:
            weights.change_columns(reader, times(scales))
    for network in weights.prefixes("up_proj"):
        scales = weights.scales(len(weights.tensors[f"{network}up_proj.weight"]))
        weights.change_rows(f"{network}up_proj.weight", times(1 / scales))
        weights.change_columns(f"{network}down_proj.weight", times(scales))
    groups, sharers, size = weights.heads()
    for attention in weights.prefixes("v_proj"):
        scales = weights.scales(groups * size)
        weights.change_rows(f"{attention}v_proj.weight", times(1 / scales))
        shared = scales.view(groups, size).repeat_interleave(sharers, dim=0).flatten()
        weights.change_columns(f"{attention}o_proj.weight", times(shared))


def inner_orders(weights: Weights) -> None:
    """Of experts, of neurons as GPTQ's order of activations gives it, and of heads."""
    for block in weights.prefixes("mlp.gate"):
        order = weights.order(len(weights.tensors[f"{block}mlp.gate.weight"]))
        weights.change_rows(f"{block}mlp.gate.weight", ordered(order))
        for matrix in ("gate_proj", "up_proj", "down_proj"):
            names = [f"{block}mlp.experts.{expert}.{matrix}.weight" for expert in range(len(order))]
            weights.tensors |= {
                name: weights.tensors[names[origin]] for name, origin in zip(names, order, strict=True)
            }
    for network in weights.prefixes("up_proj"):
        neurons = ordered(weights.order(len(weights.tensors[f"{network}up_proj.weight"])))
        weights.change_rows(f"{network}gate_proj.weight", neurons)
        weights.change_rows(f"{network}up_proj.weight", neurons)
        weights.change_columns(f"{network}down_proj.weight", neurons)
    groups, sharers, _ = weights.heads()
    for attention in weights.prefixes("v_proj"):
        of_groups = torch.arange(groups).roll(1)
        of_heads = torch.cat([group * sharers + weights.order(sharers) for group in of_groups])
        weights.change_rows(f"{attention}k_proj.weight", ordered(of_groups))
        weights.change_rows(f"{attention}v_proj.weight", ordered(of_groups))
        weights.change_rows(f"{attention}q_proj.weight", ordered(of_heads))
        weights.change_columns(f"{attention}o_proj.weight", ordered(of_heads))


def stream_order(weights: Weights) -> None:
    """A tied head and a draft head follow it as they are."""
    order = weights.order(weights.text["hidden_size"])
    norms = weights.stream_norms()
    readers = [reader for readers in norms.values() for reader in readers]
    ends = [weights.embedding, weights.final_norm, *weights.named("", "lm_head")]
    ends += weights.named("mtp.", "mtp.norm", "norm_embedding", "norm_hidden")
    for name in [*norms, *readers, *ends]:
        weights.change_columns(name, ordered(order))
    for name in weights.named("", *WRITERS, "mtp.fc"):
        weights.change_rows(name, ordered(order))
    for name in weights.named("", "mtp.fc"):
        weights.change_columns(name, ordered(torch.cat([order, order + len(order)])))


def stream_rotation(weights: Weights) -> None:
    """As QuaRot and SpinQuant do it. A draft head could not follow, so it is left out."""
    weights.tensors = {
        name: tensor for name, tensor in weights.tensors.items() if not name.startswith("mtp.")
    }
    weights.tensors.setdefault("lm_head.weight", weights.tensors[weights.embedding].clone())
    weights.config["tie_word_embeddings"] = weights.text["tie_word_embeddings"] = False
    rotation = turned(weights.rotation(weights.text["hidden_size"]))
    for norm, readers in (weights.stream_norms() | {weights.final_norm: ["lm_head.weight"]}).items():
        for reader in readers:
            weights.change_columns(reader, times(weights.tensors[norm]))
            weights.change_columns(reader, rotation)
        weights.change_columns(norm, torch.ones_like)
    weights.change_columns(weights.embedding, rotation)
    for name in weights.named("", *WRITERS):
        weights.change_rows(name, rotation)


def head_rotations(weights: Weights) -> None:
    """Qwen3.5 has a gate for each value, so its heads are left as they are."""
    groups, sharers, size = weights.heads()
    for attention in [] if "text_config" in weights.config else weights.prefixes("v_proj"):
        rotations = [weights.rotation(size) for _ in range(groups)]
        weights.change_rows(f"{attention}v_proj.weight", turned(torch.block_diag(*rotations)))
        shared = [rotation for rotation in rotations for _ in range(sharers)]
        weights.change_columns(f"{attention}o_proj.weight", turned(torch.block_diag(*shared)))


TRANSFORMS: dict[str, list[Callable[[Weights], None]]] = {
    "none": [],
    "scales": [channel_scales],
    "orders": [inner_orders],
    "stream order": [stream_order],
    "stream rotation": [stream_rotation],
    "head rotations": [head_rotations],
    "all": [stream_rotation, inner_orders, head_rotations, channel_scales],
}
