"""mmproj files, against llama.cpp's converter and in its multimodal program."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from families import FAMILIES
from judges import LLAMA_SOURCE, denforge, llama, llama_convert, verdict
from make_tiny import FULL, GEMMA4, GEMMA4_SMALL, LINEAR, QWEN35, TOWER

WIDTH = {"hidden_size": 64, "num_hidden_layers": 2}
RELEASES = {
    "qwen35": QWEN35
    | {
        "num_hidden_layers": 2,
        "layer_types": [LINEAR, FULL],
        "vision_config": {"depth": 2, "hidden_size": 64, "intermediate_size": 80, "num_heads": 2}
        | {"patch_size": 16, "spatial_merge_size": 2, "out_hidden_size": 128},
    },
    "gemma4": GEMMA4_SMALL
    | {
        "vision_config": TOWER
        | WIDTH
        | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 256}
        | {"patch_size": 16, "use_clipped_linears": True, "standardize": True},
        "audio_config": TOWER | WIDTH | {"output_proj_dims": 32, "subsampling_conv_channels": [128, 32]},
    },
    "gemma4_unified": GEMMA4
    | {
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "model_type": "gemma4_unified",
        "hidden_size_per_layer_input": None,
        "vision_config": {"mm_embed_dim": 64, "mm_posemb_size": 256, "output_proj_dims": 64}
        | {"patch_size": 16, "pooling_kernel_size": 3},
        "audio_config": {"audio_embed_dim": 640},
    },
} | {
    name: config for name, config in FAMILIES.items() if config.get("vision_config") and name != "qwen3vlmoe"
}


@pytest.fixture(params=RELEASES)
def release(request, tiny, small_tokenizer, gemma4_tokenizer):
    is_gemma = request.param.startswith("gemma")
    checkpoint = tiny(gemma4_tokenizer if is_gemma else small_tokenizer, base=RELEASES[request.param])
    colours = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.25, 0.5]}
    limits = {"min_image_tokens": 4, "max_image_tokens": 64, "in_patch_limit": 256}
    section = "media_proc_cfg" if request.param == "kimi" else "image_processor"
    name = "processor" if is_gemma or request.param == "glm5_next" else "preprocessor"
    settings = colours if request.param.startswith(("qwen", "m")) else {section: colours | limits}
    (checkpoint / f"{name}_config.json").write_text(json.dumps(settings))
    tensors = {}
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        # The unified releases have other names than transformers has in memory.
        if name.startswith(("model.embed_vision.p", "model.embed_vision.multimodal")):
            name = name.replace("embed_vision.p", "vision_embedder.p").replace("multimodal_embedder.", "")
        tensors[name] = tensor * {"_min": -5, "_max": 5}.get(name[-4:], 1)
    save_file(tensors, checkpoint / "model.safetensors", metadata={"format": "pt"})
    return checkpoint


def contents(path):
    reader = gguf.GGUFReader(path)
    is_compared = ("clip.", "general.architecture", "general.type", "general.file_type")
    keys = {name: (field.types, field.contents()) for name, field in reader.fields.items()}
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    return {name: keys[name] for name in keys if name.startswith(is_compared)}, tensors


def test_it_has_the_converters_keys_and_values(release, tmp_path):
    is_qwen = "Qwen3_5" in (release / "config.json").read_text()
    copy, tensors = shutil.copytree(release, tmp_path / "copy"), load_file(release / "model.safetensors")
    if "pixtral" in (release / "config.json").read_text():
        # The converter skips the text model, and so misses the row of [IMG_BREAK] that its loader needs.
        embedding = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)
        save_file(tensors | {"model.embed_tokens.weight": embedding.clone()}, copy / "model.safetensors")
    for kind in ("f16", "q8_0") if is_qwen else ("bf16",):
        theirs = tmp_path / f"mmproj-theirs-{kind}.gguf"
        llama_convert(copy, theirs, kind, "--mmproj")
        report = denforge("convert", release, "-o", tmp_path / "a.gguf", "--force", "--mmproj", kind)
        (keys, tensors), (expected_keys, expected) = contents(report["mmproj"]["file"]), contents(theirs)
        assert keys == expected_keys and tensors.keys() == expected.keys()
        for name, tensor in tensors.items():
            wanted = expected[name]
            assert (tensor.tensor_type, list(tensor.shape)) == (wanted.tensor_type, list(wanted.shape)), name
            ours, others = (gguf.dequantize(each.data, each.tensor_type) for each in (tensor, wanted))
            # Q8_0's ties may fall either way, and softplus may differ in the last bit.
            step = abs(others).max() / 126 * (tensor.tensor_type.name == "Q8_0")
            np.testing.assert_allclose(ours, others, rtol=1e-6, atol=step, err_msg=name)
        assert verdict(theirs, release)["passed"]


def test_llama_cpp_answers_about_an_image_with_both_files(release, tmp_path):
    """Random weights say nothing sensible, but what they say must depend on the picture."""
    model = tmp_path / "a.gguf"
    mmproj = denforge("quantize", release, "-o", model, "--method", "fast", "--no-verify")["mmproj"]["file"]
    assert mmproj == str(tmp_path / "mmproj-a-F16.gguf")
    inputs = []
    for seed in (0, 1):
        inputs.append(("--image", tmp_path / f"{seed}.ppm"))
        pixels = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8).repeat(32, 0).repeat(32, 1)
        inputs[-1][1].write_bytes(b"P6 96 96 255\n" + pixels.tobytes())
    if "audio_config" in (release / "config.json").read_text():
        inputs.append(("--audio", LLAMA_SOURCE / "tools/mtmd/test-2.mp3"))
    flags = ["-m", model, "--mmproj", mmproj, "-p", "What is it?", "-n", 12, "--temp", 0, "--no-warmup"]
    answers = {llama("llama-mtmd-cli", *flags, "--chat-template", "chatml", *each).strip() for each in inputs}
    assert len(answers) == len(inputs) and all(answers)


def test_verify_names_a_tensor_that_differs_from_the_source(release, tmp_path):
    mmproj = denforge("convert", release, "-o", tmp_path / "a.gguf")["mmproj"]["file"]
    tensors = load_file(release / "model.safetensors")
    last = ("fc2.weight", "embedding_projection.weight", "merger.proj.weight", "linear_2.weight", "wo.weight")
    name = next(name for name in tensors if name.endswith(last) and "language_model" not in name)
    tensors[name] = torch.roll(tensors[name], 1, 0)
    save_file(tensors, release / "model.safetensors")
    failures = verdict(mmproj, release)["failures"]
    assert len(failures) == 1 and failures[0]["subject"].startswith(("mm.", "v.blk."))
    with pytest.raises(RuntimeError, match="mmproj-a-F16.gguf: already exists"):
        (tmp_path / "a.gguf").unlink()
        denforge("convert", release, "-o", tmp_path / "a.gguf")
