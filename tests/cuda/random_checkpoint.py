"""Writes a Hugging Face checkpoint that has a released model's shapes and random BF16 weights.

It has the text model alone, with no tower and no draft block. Only numpy is needed.
"""

import argparse
import itertools
import json
import math
import os
import re
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

Config = dict[str, Any]

QWEN: Config = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
RELEASES: dict[str, Config] = {
    "llama-3-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    },
    "qwen3.6-27b": {
        **QWEN,
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "qwen3.6-35b-a3b": {
        **QWEN,
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}

ROOT = Path(__file__).resolve().parents[2]
TEXTS = [ROOT / "quantize/texts/calibration.txt", ROOT / "runtime/texts/evaluation.txt"]
LLAMA3_SPLITTER = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
END, USER = "<|end|>", "<|user|>"
TEMPLATE = "{% for message in messages %}<|user|>{{ message.content }}<|end|>{% endfor %}"

# Matrices repeat this many values. It is a prime, so no two rows of a matrix are the same.
POOL_VALUES = 4_194_301
# With flatter logits, sampling would weigh far more tokens than it does for a trained model.
LOGIT_SPREAD = 4.0
# Each layer adds less to the stream than is in it, as in a trained model.
UPDATE_SPREAD = 0.5


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    spread: float
    mean: float = 0.0

    @property
    def size(self) -> int:
        return 2 * math.prod(self.shape)


Tensors = dict[str, Tensor]


def matrix(*shape: int, gain: float = 1.0) -> Tensor:
    """Its outputs are `gain` times as large as its inputs."""
    return Tensor(shape, gain / math.sqrt(shape[-1]))


def is_qwen(config: Config) -> bool:
    return "full_attention_interval" in config


def norm(config: Config, size: int) -> Tensor:
    """Qwen adds one to what is stored."""
    return Tensor((size,), 0.25, 0.0 if is_qwen(config) else 1.0)


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def attention(config: Config) -> Tensors:
    width, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    gates = queries if is_qwen(config) else 0
    tensors = {
        "q_proj.weight": matrix(queries + gates, width),
        "k_proj.weight": matrix(keys, width),
        "v_proj.weight": matrix(keys, width),
        "o_proj.weight": matrix(width, queries, gain=UPDATE_SPREAD),
    }
    if is_qwen(config):
        tensors |= {"q_norm.weight": norm(config, head), "k_norm.weight": norm(config, head)}
    return under("self_attn", tensors)


def delta_net(config: Config) -> Tensors:
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    tensors = {
        "in_proj_qkv.weight": matrix(channels, width),
        "in_proj_z.weight": matrix(values, width),
        "in_proj_a.weight": matrix(heads, width),
        "in_proj_b.weight": matrix(heads, width),
        "conv1d.weight": matrix(channels, 1, config["linear_conv_kernel_dim"]),
        "dt_bias": Tensor((heads,), 0.5, -2.0),
        "A_log": Tensor((heads,), 0.5),
        "norm.weight": Tensor((config["linear_value_head_dim"],), 0.25, 1.0),
        "out_proj.weight": matrix(width, values, gain=UPDATE_SPREAD),
    }
    return under("linear_attn", tensors)


def network(width: int, inner: int) -> Tensors:
    return {
        "gate_proj.weight": matrix(inner, width),
        "up_proj.weight": matrix(inner, width),
        "down_proj.weight": matrix(width, inner, gain=UPDATE_SPREAD),
    }


def feed_forward(config: Config) -> Tensors:
    width = config["hidden_size"]
    if "num_experts" not in config:
        return under("mlp", network(width, config["intermediate_size"]))
    count, inner = config["num_experts"], config["moe_intermediate_size"]
    tensors = {
        "gate.weight": matrix(count, width),
        "experts.gate_up_proj": matrix(count, 2 * inner, width),
        "experts.down_proj": matrix(count, width, inner, gain=UPDATE_SPREAD),
        "shared_expert_gate.weight": matrix(1, width),
    }
    shared = network(width, config["shared_expert_intermediate_size"])
    return under("mlp", tensors | under("shared_expert", shared))


def block(config: Config, layer: int) -> Tensors:
    has_attention = (layer + 1) % config.get("full_attention_interval", 1) == 0
    mixer = attention(config) if has_attention else delta_net(config)
    stream_norm = norm(config, config["hidden_size"])
    norms = {"input_layernorm.weight": stream_norm, "post_attention_layernorm.weight": stream_norm}
    return under(f"model.layers.{layer}", norms | mixer | feed_forward(config))


def shards(config: Config) -> list[Tensors]:
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    embedding = {"model.embed_tokens.weight": Tensor((vocabulary, width), 1.0)}
    head = {
        "model.norm.weight": norm(config, width),
        "lm_head.weight": matrix(vocabulary, width, gain=LOGIT_SPREAD),
    }
    return [embedding, head, *(block(config, layer) for layer in range(config["num_hidden_layers"]))]


def checkpoint_bytes(config: Config) -> int:
    return sum(tensor.size for shard in shards(config) for tensor in shard.values())


@cache
def pool(spread: float, mean: float) -> memoryview:
    values = np.random.default_rng(0).standard_normal(POOL_VALUES, np.float32) * spread + mean
    return memoryview(values.astype("<f4").view("<u2")[1::2].tobytes())


def write_shard(path: Path, tensors: Tensors, seed: int) -> None:
    header, end = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end + tensor.size]}
        end += tensor.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(seed)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            values = pool(tensor.spread, tensor.mean)
            start, left = 2 * int(random.integers(POOL_VALUES)), tensor.size
            while left:
                left -= file.write(values[start : start + left])
                start = 0


def byte_letters() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = itertools.count(256)
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def tokenizer(size: int) -> Config:
    """The words of denforge's own texts are tokens, so that those have about as many as with a real one."""
    letters = byte_letters()
    text = "".join(path.read_text("utf-8") for path in TEXTS if path.exists())
    words = re.findall(r"[^\r\n\w]?[^\W\d_]+|\d{1,3}| ?[^\s\w]+\n*|\s+(?!\S)", text)
    vocabulary = dict.fromkeys([END, USER, *letters])
    for word in words:
        if len(vocabulary) < size // 2:
            vocabulary["".join(letters[byte] for byte in word.encode())] = None
    stems = itertools.chain(letters, map("".join, itertools.product(letters, letters)))
    merges = []
    for stem, letter in itertools.product(stems, letters):
        if len(vocabulary) >= size:
            break
        vocabulary[stem + letter] = None
        merges.append([stem, letter])
    rules = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    steps = [
        {"type": "Split", "pattern": {"Regex": LLAMA3_SPLITTER}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
    ]
    ids = {token: index for index, token in enumerate(vocabulary)}
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token, **rules} for token in (END, USER)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": steps[1],
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ids, "merges": merges},
    }


def write_checkpoint(out: Path, config: Config, place: Callable[[Path], None] | None = None) -> None:
    """`place` is called before a shard is written, and may make its path a link to somewhere else."""
    out.mkdir(parents=True, exist_ok=True)
    index: dict[str, str] = {}
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads:
        writes = []
        for number, tensors in enumerate(shards(config)):
            path = out / f"model-{number:05}.safetensors"
            if place:
                place(path)
            index |= dict.fromkeys(tensors, path.name)
            writes.append(threads.submit(write_shard, path, tensors, number))
        files = {
            "config": config | {"tie_word_embeddings": False},
            "model.safetensors.index": {"weight_map": index},
            "tokenizer": tokenizer(config["vocab_size"]),
            "tokenizer_config": {"eos_token": END, "chat_template": TEMPLATE},
        }
        for name, content in files.items():
            (out / f"{name}.json").write_text(json.dumps(content))
        for write in writes:
            write.result()


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", choices=RELEASES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=at_least(1), help="in place of the release's number")
    parser.add_argument("--vocabulary", type=at_least(512), help="in place of the release's size")
    parser.add_argument("--attention-every", type=at_least(1), help="Qwen's other layers have a delta net")
    options = parser.parse_args()
    config = RELEASES[options.release]
    if options.attention_every and not is_qwen(config):
        parser.error(f"every layer of {options.release} has attention; leave out --attention-every")
    changes = {
        "num_hidden_layers": options.layers,
        "vocab_size": options.vocabulary,
        "full_attention_interval": options.attention_every,
    }
    write_checkpoint(options.out, config | {key: value for key, value in changes.items() if value})


if __name__ == "__main__":
    main()
