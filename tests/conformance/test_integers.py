"""Checkpoints of small integers, packed by compressed-tensors and by vLLM's code for GPTQ and AWQ."""

import ast
import json
import re
import shutil

import gguf
import numpy
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

from conftest import assert_close, edit_config
from families import KIMI
from judges import DENFORGE, ORACLES, denforge, run

PACKERS = ["get_pack_factor", "pack_rows", "pack_cols", "gptq_pack", "awq_pack"]
GROUP = 32


@pytest.fixture(scope="module")
def vllm():
    """Its module needs packages that this Python lacks, and these functions do not."""
    source = ORACLES / "vllm/vllm/model_executor/layers/quantization/utils/quant_utils.py"
    functions = [node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") in PACKERS]
    scope = {"torch": torch, "numpy": numpy}
    exec(compile(ast.Module(functions, []), source, "exec"), scope)
    return scope


def rounded(values, bits, is_symmetric, groups):
    """Codes, scales, zero points and the values that they stand for. `groups` has each column's group."""
    by_group = values[:, groups.argsort(stable=True)].unflatten(1, (-1, GROUP))
    scales = (by_group.abs().amax(2) / (2 ** (bits - 1) - 1)).half()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 3, scales.shape) * (not is_symmetric)
    codes = ((values / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1).int()
    return codes, scales, zeros.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def packed(vllm, storage, values):
    """The tensors by what follows the module's name, and their values."""
    rows, columns = values.shape
    weights = storage.get("config_groups", {}).get("group_0", {}).get("weights", {})
    bits = storage.get("bits") or weights["num_bits"]
    is_symmetric = storage.get("sym") or weights.get("symmetric", False)
    groups = (torch.randperm(columns) if storage.get("desc_act") else torch.arange(columns)) // GROUP
    codes, scales, zeros, values = rounded(values, bits, is_symmetric, groups)
    if weights:
        middle = 2 ** (bits - 1)
        tensors = {
            "weight_packed": pack_to_int32((codes - middle).to(torch.int8), bits),
            "weight_scale": scales,
        }
        if not is_symmetric:
            tensors["weight_zero_point"] = pack_to_int32((zeros - middle).to(torch.int8), bits, packed_dim=0)
        return tensors | {"weight_shape": torch.tensor([rows, columns])}, values
    if storage["quant_method"] == "awq":
        tensors = {"qweight": vllm["awq_pack"](codes.T, bits, columns, rows)}
        tensors["qzeros"] = vllm["awq_pack"](zeros.T, bits, columns // GROUP, rows)
    else:
        zeros -= int(storage.get("checkpoint_format") != "gptq_v2")
        tensors = {"qweight": vllm["gptq_pack"](codes.T, bits, columns, rows), "g_idx": groups.int()}
        tensors["qzeros"] = vllm["pack_cols"](zeros.T, bits, columns // GROUP, rows)
        tensors["bias"] = torch.zeros(rows).half()
    return tensors | {"scales": scales.T}, values


def integer_copy(vllm, checkpoint, out, storage, names=r"proj\.weight"):
    """Rounds the checkpoint in place, and writes the same values to `out` as integers."""
    shutil.copytree(checkpoint, out)
    plain, stored = load_file(checkpoint / "model.safetensors"), {}
    for name, values in plain.items():
        if re.search(names, name):
            tensors, plain[name] = packed(vllm, storage, values)
            stored |= {
                name.removesuffix("weight") + leaf: each.contiguous() for leaf, each in tensors.items()
            }
        else:
            stored[name] = values
    save_file(plain, checkpoint / "model.safetensors")
    save_file(stored, out / "model.safetensors")
    edit_config(out, quantization_config=storage)
    return out


def compressed(bits, is_symmetric):
    weights = {
        "type": "int",
        "num_bits": bits,
        "symmetric": is_symmetric,
        "strategy": "group",
        "group_size": GROUP,
    }
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
# Each with the smallest of ggml's types that holds it exactly.
STORAGES = {
    "w4": (compressed(4, True), "Q4_0"),
    "w4_zero_points": (compressed(4, False), "Q8_0"),
    "w8": (compressed(8, True), "Q8_0"),
    "gptq": (GPTQ, "Q4_0"),
    "gptq_8_bits": (GPTQ | {"bits": 8}, "Q8_0"),
    "gptq_v2_zero_points": (GPTQ | {"checkpoint_format": "gptq_v2", "sym": False}, "Q8_0"),
    "gptq_reordered": (GPTQ | {"desc_act": True}, "F32"),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True},
        "Q8_0",
    ),
}


@pytest.mark.parametrize("name", STORAGES)
def test_integers_are_read_and_kept_exactly(vllm, tiny, short_logits, tmp_path, name):
    storage, kept = STORAGES[name]
    twin, ours = tiny(dtype="float32"), tmp_path / "ours.gguf"
    source = integer_copy(vllm, twin, tmp_path / "source", storage)
    assert_close(short_logits.transformers(twin), {"source": short_logits.denforge(source)})
    denforge("convert", source, "-o", ours)
    down = next(tensor for tensor in gguf.GGUFReader(ours).tensors if tensor.name == "blk.1.ffn_down.weight")
    expected = load_file(twin / "model.safetensors")["model.layers.1.mlp.down_proj.weight"].numpy()
    assert down.tensor_type.name == kept
    assert (gguf.dequantize(down.data, down.tensor_type) == expected).all()


def test_kimi_as_released_keeps_its_experts(vllm, tiny, short_logits, tmp_path):
    twin, ours = tiny(base=KIMI, dtype="float32"), tmp_path / "ours.gguf"
    source = integer_copy(vllm, twin, tmp_path / "source", compressed(4, True), r"\.experts\.")
    config = json.loads((source / "config.json").read_text())
    text = config["text_config"] | {
        "quantization_config": config["quantization_config"],
        "model_type": "kimi_k2",
    }
    edit_config(source, text_config=text, quantization_config=None)
    denforge("convert", source, "-o", ours)
    expected = short_logits.transformers(twin)
    assert_close(expected, {"source": short_logits.denforge(source), "gguf": short_logits.denforge(ours)})
    assert {each.tensor_type.name for each in gguf.GGUFReader(ours).tensors if "_exps" in each.name} == {
        "Q4_0"
    }
    assert numpy.median(numpy.abs(short_logits.llama(ours) - expected)) < 0.03 * expected.std()


def test_verify_puts_them_beside_our_file(vllm, tiny, tmp_path):
    source, files = tiny(dtype="float32"), [tmp_path / "ours.gguf"]
    for name in ("w8", "gptq", "awq"):
        twin = shutil.copytree(source, tmp_path / f"twin_{name}")
        files.append(integer_copy(vllm, twin, tmp_path / name, STORAGES[name][0]))
    denforge("quantize", source, "-o", files[0], "--method", "fast", "--no-verify")
    flags = ["--reference", source, "--ctx", 128, "--windows", 2, "--max-kld", 9]
    verdicts = json.loads(run(DENFORGE, "verify", *files, *flags, "--json", codes=(0, 1)).stdout)["files"]
    assert all(verdict["passed"] for verdict in verdicts), [verdict["failures"] for verdict in verdicts]
    klds = [verdict["kld"]["mean"] for verdict in verdicts]
    assert 0 < 20 * klds[1] < min(klds[0], *klds[2:])


def test_an_export_from_integers_has_its_own_names(vllm, tiny, tmp_path):
    source = integer_copy(vllm, tiny(dtype="float32"), tmp_path / "source", GPTQ)
    flags = ["--format", "compressed-tensors", "--method", "fast", "--ctx", 64, "--windows", 1]
    denforge("quantize", source, "-o", tmp_path / "out", *flags)
    assert "model.layers.0.mlp.up_proj.weight_packed" in load_file(tmp_path / "out/model.safetensors")
