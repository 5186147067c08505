"""Tiny seeded random DeepSeek V4.1 checkpoints, stored as the release is.

transformers lacks this model, so the names and Engram's constants come from llama.cpp's converter.
"""

import re
import shutil
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders
from torch import Tensor

from judges import LLAMA_SOURCE
from make_dsv4 import DEEPSEEK4, FP4_NAMES, FP8_CONFIG, FP8_NAMES, draw, released_shapes, to_fp4, to_fp8
from make_tiny import Config, Shape, given, save

sys.path.insert(0, str(LLAMA_SOURCE))
from conversion.deepseek41 import engram_compressed_token_map, engram_primes

# Layers 1 and 4 make entries, 3 and 6 only choose anew, and 6 chooses within the blocks that 4 keeps.
DEEPSEEK41: Config = DEEPSEEK4 | {
    "model_type": "deepseek_v41_text",
    "architectures": None,
    "num_hidden_layers": 7,
    "num_nextn_predict_layers": 0,
    "num_hash_layers": None,
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 4],
    "index_source_layer_ids": [1, 3, 4, 6],
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 6,
    "candidate_block_size": 8,
    "engram_layer_ids": [1, 5],
    "engram_max_ngram_size": 3,
    "engram_n_heads": 2,
    "engram_head_dim": 64,
    "engram_vocab_size": 500,
    "engram_pad_token_id": 2,
}
TABLE_NAMES = re.compile(r"engram\.embed\.weight")
NARROW_FP8_NAMES = re.compile(FP8_NAMES.pattern + r"|engram\.wkv\.weight")


def filled_tokenizer(source: Path, out: Path, size: int) -> Path:
    """With a token for every row, as Engram needs, some of which differ only in what it ignores."""
    others = shutil.ignore_patterns("*.safetensors", "config.json")
    shutil.copytree(source, out, ignore=others, copy_function=shutil.copyfile)
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    tokenizer.decoder = decoders.ByteLevel()
    alike = [
        "\uff34\uff28\uff25",
        "t\u0301he\t\n",
        "\u3000",
        "\u0301",
        "\u0130",
        "\ufb01\r\n \ufb01",
        "FI  fi",
    ]
    tokenizer.add_tokens(alike[: size - tokenizer.get_vocab_size()])
    tokenizer.add_tokens([f"<filler {number}>" for number in range(size - tokenizer.get_vocab_size())])
    tokenizer.save(str(out / "tokenizer.json"))
    return out


def completed(text: Config, tokenizer: Path) -> Config:
    """The whole config, with what follows from the tokenizer and the primes."""
    text = given(text)
    if layers := text.get("engram_layer_ids"):
        sizes = text["engram_max_ngram_size"], text["engram_n_heads"], text["engram_vocab_size"]
        text["engram_num_embeddings"] = [sum(map(sum, own)) for own in engram_primes(len(layers), *sizes)]
        text["engram_compressed_vocab_size"] = engram_compressed_token_map(tokenizer)[1]
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "quantization_config": FP8_CONFIG | {"weight_block_size": [32, 32]},
        "text_config": text,
    }


def shapes_of(text: Config) -> dict[str, Shape]:
    windows = {"compress_ratios": [0] * text["num_hidden_layers"], "num_hash_layers": 0}
    shapes = released_shapes(text | windows | {"model_type": "deepseek_v4"})
    shapes = {name: shape for name, shape in shapes.items() if not name.startswith("hc_head")}
    width, entry, key = text["hidden_size"], text["head_dim"], text["index_head_dim"]

    def add(prefix: str, own: dict[str, Shape]) -> None:
        shapes.update({f"layers.{prefix}.{name}": shape for name, shape in own.items()})

    for layer in text["kv_source_layer_ids"]:
        add(f"{layer}.attn.compressor", {"wkv.weight": (entry, width), "norm.weight": (entry,)})
        add(f"{layer}.attn.indexer", {"wk.weight": (key, entry), "k_norm.weight": (key,)})
        if text["compress_ratios"][layer] == 2:
            add(f"{layer}.attn.compressor", {"wgate.weight": (entry, width)})
    for layer in text["index_source_layer_ids"]:
        heads = text["index_n_heads"]
        queries = (heads * key, text["q_lora_rank"])
        add(f"{layer}.attn.indexer", {"wq_b.weight": queries, "weights_proj.weight": (heads, width)})
    for layer, rows in zip(
        text.get("engram_layer_ids", []), text.get("engram_num_embeddings", []), strict=True
    ):
        inputs = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"] * text["engram_head_dim"]
        add(
            f"{layer}.engram",
            {"embed.weight": (rows, text["engram_head_dim"]), "wkv.weight": (5 * width, inputs)},
        )
        add(f"{layer}.engram", {"q_weight": (4, width), "k_weight": (4, width)})
    return shapes


def stored(name: str, shape: Shape, text: Config) -> dict[str, Tensor]:
    if name.endswith("_weight"):
        return {name: (1 + 0.5 * torch.randn(shape)).bfloat16()}
    values = draw(name, shape, text)
    if FP4_NAMES.search(name):
        codes, scales, _ = to_fp4(values)
    elif NARROW_FP8_NAMES.search(name) or TABLE_NAMES.search(name):
        codes, scales, _ = to_fp8(values, True, (1 if TABLE_NAMES.search(name) else 32, 32))
    else:
        return {name: values.bfloat16() if name.endswith(".weight") else values}
    return {name: codes, name.removesuffix("weight") + "scale": scales}


def make_dsv41(out: Path, text: Config, tokenizer: Path, seed: int = 0) -> Path:
    tokenizer = filled_tokenizer(tokenizer, out.with_name(f"{out.name}_tokenizer"), text["vocab_size"])
    config = completed(text, tokenizer)
    torch.manual_seed(seed)
    tensors: dict[str, Tensor] = {}
    for name, shape in sorted(shapes_of(config["text_config"]).items()):
        tensors |= stored(name, shape, text)
    return save(out, config, tensors, tokenizer)
