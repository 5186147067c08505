"""Qwen3.5, dense and with experts, against transformers and llama.cpp."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from conftest import assert_close, check_everywhere, check_refused_for_gguf_only, check_their_file
from judges import denforge, llama_convert
from make_tiny import FULL, LINEAR, QWEN35, QWEN35_ROPE, QWEN35MOE

ALONE = {"vision_config": None, "mtp_num_hidden_layers": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SHAPES = {
    "dense": QWEN35,
    "experts": QWEN35MOE,
    "tied_yarn_equal_heads": QWEN35
    | {
        "tie_word_embeddings": True,
        "rope_parameters": QWEN35_ROPE | YARN | {"partial_rotary_factor": 0.5, "mrope_section": [8, 4, 4]},
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "layer_types": None,
        "full_attention_interval": 2,
    },
    "text_alone_separate_experts_ragged": QWEN35MOE
    | ALONE
    | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 90,
        "moe_intermediate_size": 37,
        "layer_types": [LINEAR, FULL, FULL, LINEAR],
        "linear_num_key_heads": 3,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 20,
        "linear_conv_kernel_dim": 3,
        "rope_parameters": None,
    },
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, logits, tmp_path, seed, shape):
    check_everywhere(tiny(base=SHAPES[shape], seed=seed), logits, tmp_path)


def test_heads_of_two_sizes_are_refused_for_gguf(tiny, logits, tmp_path):
    checkpoint = tiny(base=QWEN35, linear_value_head_dim=83)
    check_refused_for_gguf_only(checkpoint, logits, tmp_path, "linear_value_head_dim")


@pytest.mark.parametrize(("base", "fused"), [(QWEN35, "attn_qkv_gate"), (QWEN35MOE, "ffn_gate_up_exps")])
def test_llama_cpps_own_file_with_its_fused_tensors(tiny, logits, tmp_path, base, fused):
    checkpoint, theirs = tiny(base=base), tmp_path / "theirs.gguf"
    llama_convert(checkpoint, theirs, "f32", "--fuse-gate-up-exps", splitter="gpt-2")
    assert f"blk.0.{fused}.weight" in {tensor.name for tensor in gguf.GGUFReader(theirs).tensors}
    expected = logits.transformers(checkpoint)
    check_their_file(theirs, checkpoint, logits, expected)
    denforge("convert", theirs, "-o", tmp_path / "again.gguf")
    assert_close(expected, {"converted again": logits.llama(tmp_path / "again.gguf")})


def test_save_pretrained(tiny, logits, tmp_path):
    checkpoint = tiny(base=QWEN35MOE)
    AutoModelForCausalLM.from_pretrained(checkpoint).save_pretrained(tmp_path / "saved")
    assert_close(logits.transformers(checkpoint), {"saved": logits.denforge(tmp_path / "saved")})


def fp8(rows, columns):
    """Random weights, and the tensors that hold them by what follows the weight's name."""
    codes = torch.randn(rows, columns).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(-(-rows // 128), -(-columns // 128))) / columns**0.5
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    return codes.float() * spread, {"": codes, "_scale_inv": scales}


def nvfp4(rows, columns):
    codes, magnitudes = torch.randint(16, (rows, columns)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scales = (0.5 + torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
    factor, packed = torch.tensor(0.3 / columns**0.5), (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    weights = torch.cat([magnitudes, -magnitudes])[codes] * scales.float().repeat_interleave(16, 1) * factor
    return weights, {"": packed, "_scale": scales, "_scale_2": factor}


@pytest.mark.parametrize(("storage", "size"), [(fp8, 128), (fp8, 120), (nvfp4, 128), (nvfp4, 32)])
def test_quantized_heads_are_reordered_with_their_scales(tiny, logits, storage, size):
    """Heads of 128 are whole blocks, as in the releases. The others cut through them."""
    checkpoint = tiny(base=QWEN35, linear_key_head_dim=size, linear_value_head_dim=size)
    plain = load_file(checkpoint / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if name.endswith(("_qkv.weight", "_z.weight", "out_proj.weight"))]:
        plain[name], parts = storage(*plain[name].shape)
        stored |= {name + suffix: part for suffix, part in parts.items()}
    save_file(plain, checkpoint / "model.safetensors")
    expected = logits.transformers(checkpoint)
    save_file(stored, checkpoint / "model.safetensors")
    denforge("convert", checkpoint, "-o", checkpoint / "ours.gguf")
    found = {"checkpoint": logits.denforge(checkpoint), "gguf": logits.denforge(checkpoint / "ours.gguf")}
    assert_close(expected, found)
