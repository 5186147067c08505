"""Checkpoints that other tools quantized."""

import re
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from conftest import assert_close, edit_config
from judges import denforge, llama_convert
from make_dsv4 import E2M1, spread
from make_tiny import QWEN35


def to_nvfp4(values):
    """The plain recipe: packed codes, block scales, the tensor scale, and the values that they stand for."""
    groups, tensor_scale = values.reshape(values.shape[0], -1, 16), values.abs().max() / 2688
    scales = (groups.abs().amax(2, keepdim=True) / 6 / tensor_scale).to(torch.float8_e4m3fn)
    levels = torch.bucketize(groups.abs() / (scales.float() * tensor_scale), (E2M1[1:] + E2M1[:-1]) / 2)
    codes = (levels + 8 * (groups < 0)).to(torch.uint8).reshape(values.shape)
    rounded = E2M1[levels] * groups.sign() * scales.float() * tensor_scale
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales[..., 0], tensor_scale, rounded.reshape(values.shape)


def store(kind, name, values):
    stem = name.removesuffix("weight")
    if kind in ("modelopt", "compressed-tensors"):
        codes, scales, tensor_scale, rounded = to_nvfp4(values)
        if kind == "modelopt":
            side = {name: codes, name + "_scale_2": tensor_scale, stem + "input_scale": torch.tensor(0.5)}
        else:
            side = {
                name + "_packed": codes,
                name + "_global_scale": 1 / tensor_scale[None],
                stem + "input_global_scale": torch.ones(1),
            }
        return side | {name + "_scale": scales}, rounded
    peaks = {
        "fp8_tensor": values.abs().max(),
        "fp8_channel": values.abs().amax(1, keepdim=True),
        "fp8_block": torch.nn.functional.max_pool2d(values.abs()[None], 128, ceil_mode=True)[0],
    }
    scales = peaks[kind] / 448
    each = spread(scales, values.shape) if kind == "fp8_block" else scales
    codes = (values / each).to(torch.float8_e4m3fn)
    return {
        name: codes,
        name + ("_scale_inv" if kind == "fp8_block" else "_scale"): scales,
    }, codes.float() * each


def quantized_copy(checkpoint, out, attention, mlp, names=r"proj\.weight"):
    """Rounds the checkpoint in place, and writes the same values to `out` as codes and scales."""
    shutil.copytree(checkpoint, out)
    plain, stored = load_file(checkpoint / "model.safetensors"), {}
    for name, values in plain.items():
        if re.search(names, name) and "weights_proj" not in name:
            is_mixer = "attn" in name or re.search(r"mixer\.(in|out|[qkvo])_proj", name)
            entries, plain[name] = store(attention if is_mixer else mlp, name, values)
            stored |= entries
        else:
            stored[name] = values
    save_file(plain, checkpoint / "model.safetensors")
    save_file(stored, out / "model.safetensors")
    edit_config(out, quantization_config={"quant_method": "fp8" if "fp8" in mlp else mlp})
    return out


@pytest.mark.parametrize(
    ("attention", "mlp", "width"),
    [
        ("modelopt", "modelopt", 192),
        ("compressed-tensors", "compressed-tensors", 208),
        ("fp8_tensor", "modelopt", 192),
        ("fp8_channel", "fp8_block", 200),
    ],
)
def test_quantized_checkpoints_are_read_exactly(tiny, logits, tmp_path, attention, mlp, width):
    twin = tiny(dtype="float32", intermediate_size=width)
    source = quantized_copy(twin, tmp_path / "source", attention, mlp)
    denforge("convert", source, "-o", tmp_path / "ours.gguf", "--type", "f32")
    assert_close(
        logits.transformers(twin),
        {"source": logits.denforge(source), "llama.cpp": logits.llama(tmp_path / "ours.gguf")},
    )


@pytest.mark.parametrize("kind", ["modelopt", "compressed-tensors"])
def test_nvfp4_is_not_rounded_again(tiny, logits, tmp_path, kind):
    twin, ours = tiny(dtype="float32"), tmp_path / "ours.gguf"
    source = quantized_copy(twin, tmp_path / "source", kind, kind)
    denforge("convert", source, "-o", ours)
    expected = logits.transformers(twin)
    assert_close(expected, {"gguf": logits.denforge(ours)})
    assert (logits.llama(ours) - expected).std() < 0.03 * expected.std()
    types = [tensor.tensor_type for tensor in gguf.GGUFReader(ours).tensors]
    assert types.count(gguf.GGMLQuantizationType.NVFP4) == 21


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [
        (
            "weight_scale",
            torch.full((192, 8), 0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn),
            "not a number",
        ),
        ("weight_scale", torch.full((192, 8), -1.0).to(torch.float8_e4m3fn), "negative"),
        ("weight_scale", torch.ones(192, 4).to(torch.float8_e4m3fn), "does not suit"),
        ("weight_scale_2", torch.tensor(0.0), "tensor scale"),
        ("pre_quant_scale", torch.ones(128), "AWQ"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(tiny, tmp_path, suffix, value, message):
    source = quantized_copy(tiny(dtype="float32"), tmp_path / "source", "modelopt", "modelopt")
    tensors = load_file(source / "model.safetensors") | {f"model.layers.0.mlp.up_proj.{suffix}": value}
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(RuntimeError, match=f"(?s)exited with 2.*up_proj.*{message}"):
        denforge("convert", source, "-o", tmp_path / "ours.gguf")


def test_the_hint_for_fp8_beside_nvfp4_gives_the_size_that_it_names(tiny, tmp_path):
    source = quantized_copy(tiny(dtype="float32"), tmp_path / "source", "fp8_channel", "modelopt")
    command = ["convert", source, "-o", tmp_path / "ours.gguf", "--dry-run"]
    plan = denforge(*command)
    rule, megabytes = re.search(r"--tensor-type '(.*)'.* gives (\S+) MB", plan["notes"][0]).groups()
    smaller = denforge(*command, "--tensor-type", rule)["bytes"]
    assert smaller < plan["bytes"] and smaller / 1e6 == pytest.approx(float(megabytes), abs=0.06)


def test_fp8_with_one_scale_has_the_bytes_of_llama_cpps_converter(tiny, logits, tmp_path):
    twin = tiny(base=QWEN35, dtype="float32", linear_key_head_dim=128, linear_value_head_dim=128)
    names = r"language_model.*(proj|proj_qkv|proj_z)\.weight"
    source = quantized_copy(twin, tmp_path / "source", "fp8_tensor", "modelopt", names)
    scaled = [name for name in load_file(source / "model.safetensors") if name.endswith(".weight_scale")]
    layers = {name.rsplit(".", 1)[0]: {"quant_algo": "FP8" if "attn" in name else "NVFP4"} for name in scaled}
    storage = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_config(source, quantization_config=storage)
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    denforge("convert", source, "-o", ours, "--mmproj", "none")
    llama_convert(source, theirs, "auto", splitter="gpt-2")

    def fp8_of(file):
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
        kept = [name for name in tensors if tensors[name].tensor_type.name == "F8_E4M3"]
        scales = [name.replace(".weight", ".scale") for name in kept]
        return {name: tensors[name].data.tobytes() for name in kept + scales}

    assert fp8_of(ours) == fp8_of(theirs) and len(fp8_of(ours)) == 2 * (3 * 3 + 4)
    expected = logits.transformers(twin)
    assert_close(expected, {"ours": logits.denforge(ours)})
    assert (logits.llama(ours) - expected).std() < 0.1 * expected.std()
