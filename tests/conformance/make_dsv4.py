"""Tiny seeded random DeepSeek V4 checkpoints under the released tensor names.

Storage modes:
  native  FP8 blocks with E8M0 scales, MXFP4 experts, BF16 and F32, as released
  base    as `-Base`: experts in FP8 too, and F32 scales
  mxfp4   MXFP4 experts and the rest F32, which llama.cpp's converter takes without rounding
  plain   all F32, which transformers loads unaided
"""

import re
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from make_tiny import Config, Shape, given, save, tensor_shapes

Storage = Literal["native", "base", "mxfp4", "plain"]

# Layers: window, window, ratio 4, ratio 128, ratio 4, then the MTP block. The window, the indexer's
# budget, the SwiGLU limit and the YaRN context are small enough to matter within 300 tokens.
DEEPSEEK4: Config = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "hidden_size": 256,
    "num_hidden_layers": 5,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [0, 0, 4, 128, 4, 0],
    "num_hash_layers": 3,
    "sliding_window": 32,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 384,
    "o_groups": 2,
    "o_lora_rank": 64,
    "index_n_heads": 32,
    "index_head_dim": 64,
    "index_topk": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "moe_intermediate_size": 128,
    "hidden_act": "silu",
    "swiglu_limit": 2.0,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 256,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
FP8_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}

# transformers' in-memory name -> released name, applied in order.
RENAMES = [
    (r"^model\.", ""),
    ("embed_tokens", "embed"),
    ("lm_head", "head"),
    (r"hc_head\.hc_", "hc_head_"),
    (r"(attn|ffn)_hc\.", r"hc_\1_"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn", "attn"),
    ("mlp", "ffn"),
    (r"compressor\.indexer\.(?:scorer\.)?(weights_proj|q_b_proj)", r"indexer.\1"),
    (r"compressor\.indexer", "indexer.compressor"),
    (r"compressor\.kv_norm", "compressor.norm"),
    (r"compressor\.gate_proj", "compressor.wgate"),
    ("position_bias", "ape"),
    ("sinks", "attn_sink"),
    (r"\.(q_a|q_b|kv|o_a|o_b)_proj", r".w\1"),
    ("q_a_norm", "q_norm"),
    ("e_score_correction_bias", "bias"),
    (r"\.gate_proj\.", ".w1."),
    (r"\.down_proj\.", ".w2."),
    (r"\.up_proj\.", ".w3."),
]
FP4_NAMES = re.compile(r"\.experts\.\d+\.")
FP8_NAMES = re.compile(r"\.(wq_[ab]|attn\.wkv|wo_[ab]|shared_experts\.w\d|[eh]_proj)\.weight$")
E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


def released_shapes(config: Config) -> dict[str, Shape]:
    shapes = {}
    for name, shape in tensor_shapes(config).items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        shapes[name] = shape
    return shapes


def mtp_shapes(config: Config) -> dict[str, Shape]:
    """transformers has no MTP block: it is one window layer with its own input and head mixers."""
    block = released_shapes(config | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0})
    del block["embed.weight"], block["head.weight"]
    d = config["hidden_size"]
    block |= {"e_proj.weight": (d, d), "h_proj.weight": (d, d), "enorm.weight": (d,), "hnorm.weight": (d,)}
    return {"mtp.0." + name.removeprefix("layers.0."): shape for name, shape in block.items()}


def draw(name: str, shape: Shape, config: Config) -> Tensor:
    """Random values that keep activations near unit size and leave no parameter neutral."""
    if name.endswith("tid2eid"):  # distinct experts for each token
        return torch.rand(shape[0], config["n_routed_experts"]).argsort(dim=1)[:, : shape[1]].contiguous()
    if name.endswith(("norm.weight", "_scale")):
        return 0.5 + torch.rand(shape)
    if name.endswith("attn_sink"):
        return 2.0 + torch.randn(shape)
    if name.endswith("gate.bias"):
        return 0.2 * torch.randn(shape)
    if name.endswith(("_base", ".ape", "embed.weight")):
        return torch.randn(shape)
    values = torch.randn(shape) * (3.0 if name == "head.weight" else 1.0) / shape[1] ** 0.5
    if FP8_NAMES.search(name):  # uneven blocks, so that a misplaced block scale shows
        values *= spread(torch.exp2(1.5 * torch.rand([-(-size // 128) for size in shape]) - 1.0), shape)
    return values


def e8m0(exponents: Tensor) -> Tensor:
    return (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)


def spread(blocks: Tensor, shape: Shape, block: Shape = (128, 128)) -> Tensor:
    """One value for each block, repeated over a matrix whose edges may be ragged."""
    return torch.kron(blocks, torch.ones(block))[: shape[0], : shape[1]]


def to_fp8(values: Tensor, powers_of_two: bool, block: Shape = (128, 128)) -> tuple[Tensor, Tensor, Tensor]:
    """E4M3 codes, one scale for each block, and the values they stand for."""
    scales = torch.nn.functional.max_pool2d(values.abs()[None], block, ceil_mode=True)[0] / 448
    if powers_of_two:
        scales = scales.log2().ceil().exp2()
    codes = (values / spread(scales, values.shape, block)).to(torch.float8_e4m3fn)
    stored = e8m0(scales.log2()) if powers_of_two else scales
    return codes, stored, codes.float() * spread(scales, values.shape, block)


def to_fp4(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """E2M1 pairs (even column in the low nibble), one scale per 32 columns, and their values."""
    blocks = values.reshape(values.shape[0], -1, 32)
    exponents = (blocks.abs().amax(dim=2, keepdim=True) / 6).log2().ceil()
    levels = torch.bucketize(blocks.abs() / exponents.exp2(), (E2M1[1:] + E2M1[:-1]) / 2)
    rounded = E2M1[levels] * blocks.sign() * exponents.exp2()
    codes = (levels + 8 * (blocks < 0)).to(torch.uint8).reshape(values.shape)
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)
    return packed, e8m0(exponents[..., 0]), rounded.reshape(values.shape)


def store(name: str, values: Tensor, storage: Storage) -> tuple[dict[str, Tensor], Tensor]:
    """One tensor's entries in the file, and the values that they stand for."""
    is_expert = FP4_NAMES.search(name) is not None
    if is_expert or FP8_NAMES.search(name):
        codes, scales, rounded = (
            to_fp4(values) if is_expert and storage != "base" else to_fp8(values, storage != "base")
        )
        if storage in ("native", "base") or (storage == "mxfp4" and is_expert):
            return {name: codes, name.removesuffix("weight") + "scale": scales}, rounded
        return {name: rounded.contiguous()}, rounded
    if name.endswith(".weight"):
        values = values.bfloat16() if storage in ("native", "base") else values.bfloat16().float()
        return {name: values}, values.float()
    return {name: values}, values


def make_dsv4(
    out: Path, config: Config, tokenizer: Path, storage: Storage, seed: int = 0, twin: Path | None = None
) -> Path:
    """Write a checkpoint and, in `twin`, the same values as plain F32."""
    config = given(config)
    shapes = released_shapes(config) | (mtp_shapes(config) if config.get("num_nextn_predict_layers") else {})
    torch.manual_seed(seed)
    tensors: dict[str, Tensor] = {}
    plain = {}
    for name, shape in sorted(shapes.items()):
        entries, values = store(name, draw(name, shape, config), storage)
        tensors |= entries
        if twin:
            plain[name] = values.contiguous()
    if twin:
        save(twin, config, plain, tokenizer)
    if storage != "plain":
        config |= {"expert_dtype": "fp8" if storage == "base" else "fp4", "quantization_config": FP8_CONFIG}
    return save(out, config, tensors, tokenizer)
