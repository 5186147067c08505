"""NVFP4 files of generated checkpoints, as llama.cpp judges them."""

import gguf
import numpy as np
import pytest

from conftest import EVALUATION_TEXT, TRAINING_TEXT, VOCABULARY
from families import FAMILIES
from judges import denforge, llama_kld, llama_store_logits
from make_dsv41 import DEEPSEEK41, make_dsv41
from make_tiny import (
    COHERE2MOE,
    DEEPSEEK3,
    DEEPSEEK32,
    FULL,
    GEMMA4_SMALL,
    GEMMA4MOE,
    GRANITE_HYBRID,
    GRANITE_SHARED,
    LINEAR,
    MAMBA2,
    MISTRAL,
    MIXTRAL,
    NEMOTRON_MOE,
    QWEN2,
    QWEN3,
    QWEN3MOE,
    QWEN35,
    QWEN35MOE,
    SLIDING,
)

GATE = ["--text", EVALUATION_TEXT, "--ctx", 256, "--windows", 12, "--activations", "int8"]
HYBRID = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
BASES = {
    "cohere2moe": COHERE2MOE | {"num_shared_experts": 1},
    "mamba2": MAMBA2,
    "qwen35": QWEN35 | HYBRID,
    "qwen35moe": QWEN35MOE | HYBRID,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL | {"num_hidden_layers": 1},
    "granite": GRANITE_SHARED | {"num_hidden_layers": 2},
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3moe": QWEN3MOE | {"num_hidden_layers": 2},
    "gemma4": GEMMA4_SMALL,
    "gemma4moe": GEMMA4MOE | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]},
    "deepseek3": DEEPSEEK3 | {"num_hidden_layers": 2},
    "deepseek32": DEEPSEEK32 | {"num_hidden_layers": 2, "index_topk": 192},
    "granite_hybrid": GRANITE_HYBRID,
    "nemotron": NEMOTRON_MOE | {"moe_latent_size": 64},
}
TWO = {"num_hidden_layers": 2}
STEADIER = {
    "qwen4": HYBRID | {"ple_layer_ids": [1], "indexer_budget": 192},
    "qwen3next": HYBRID,
    "glm_shared": TWO | {"indexer_types": ["full", "shared"], "index_topk": 192},
    "glm5_next": {"index_topk": 192},
    "gpt_oss": TWO | {"layer_types": [SLIDING, FULL]},
} | dict.fromkeys(["qwen3vlmoe", "minimax", "kimi"], TWO)
BASES |= {name: config | STEADIER.get(name, {}) for name, config in FAMILIES.items()}
UNSTEADY = {"qwen3moe", "qwen35moe", "gemma4moe", "qwen3next", "qwen3vlmoe", "gpt_oss", "minimax"}


@pytest.fixture
def checkpoint(request, tiny, tiny_dsv4, small_tokenizer, tmp_path):
    if request.param == "deepseek41":
        fewer = {
            "num_hidden_layers": 3,
            "compress_ratios": [2, 1, 1],
            "engram_layer_ids": [1],
            "index_topk": 100,
            "candidate_topk_blocks": 24,
        }
        sources = {
            "kv_source_layer_ids": [0, 1],
            "index_source_layer_ids": [0, 1, 2],
            "candidate_source_layer_id": 1,
        }
        return make_dsv41(
            tmp_path / "tiny", DEEPSEEK41 | {"vocab_size": VOCABULARY} | fewer | sources, small_tokenizer
        )
    if request.param.startswith("deepseek4"):
        return tiny_dsv4(request.param.partition("_")[2])[0]
    return tiny(base=BASES[request.param])


@pytest.mark.parametrize(
    "checkpoint", ["deepseek4_native", "deepseek4_base", "deepseek41", *BASES], indirect=True
)
def test_llama_perplexity_agrees_and_calibration_helps(checkpoint, tmp_path, request):
    # Under these routers, random weights pass an error on so strongly that they exceed the default limit.
    gate = GATE + ["--max-kld", 2] * (request.node.callspec.params["checkpoint"] in UNSTEADY)
    f32, best, fast, stored = (tmp_path / name for name in ("f32.gguf", "best.gguf", "fast.gguf", "logits"))
    denforge("convert", checkpoint, "-o", f32, "--type", "f32")
    report = denforge("quantize", checkpoint, "-o", best, "--calib-tokens", 8192, *gate)
    llama_store_logits(f32, EVALUATION_TEXT, stored, "-c", 256, "--chunks", 12)
    ours, theirs = report["kld"]["mean"], llama_kld(best, stored, "-c", 256)
    data_free = denforge("quantize", checkpoint, "-o", fast, "--method", "fast", *gate)["kld"]["mean"]
    print(f"KLD {ours:.4f}, by llama-perplexity {theirs:.4f}, with --method fast {data_free:.4f}")
    assert ours == pytest.approx(theirs, rel=0.1)
    assert ours < data_free

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(best).tensors}
    # llama.cpp takes no tensor scale on a draft block, so its experts get another type.
    drafts = tuple(name.partition("nextn")[0] for name in tensors if ".nextn." in name)
    for name in (name for name in tensors if name.endswith("_exps.weight") and not name.startswith(drafts)):
        assert tensors[name].tensor_type == gguf.GGMLQuantizationType.NVFP4
        assert tensors[name.replace(".weight", ".scale")].data.shape == (8,)


def test_deepseek4_with_nvfp4_wherever_it_fits(tiny_dsv4, logits, tmp_path):
    """llama.cpp takes no scale on attention or the head, so these must load and compute without one."""
    ours = tmp_path / "ours.gguf"
    flags = [
        "--tensor-type",
        "attn_(q_[ab]|kv|output_[ab]).weight|^output.weight=nvfp4",
        "--calib-tokens",
        2048,
        "--no-verify",
    ]
    denforge("quantize", tiny_dsv4()[0], "-o", ours, *flags)
    expected = logits.llama(ours)
    errors = (logits.denforge(ours, "--activations", "int8") - expected).std(axis=1)
    assert np.median(errors) < 0.05 * expected.std()


def test_an_expert_that_calibration_barely_reaches_is_rounded_without_data(tiny, tmp_path):
    checkpoint, best, fast = tiny(base=COHERE2MOE), tmp_path / "best.gguf", tmp_path / "fast.gguf"
    report = denforge(
        "quantize", checkpoint, "-o", best, "--calib", TRAINING_TEXT, "--calib-tokens", 160, "--no-verify"
    )
    denforge("quantize", checkpoint, "-o", fast, "--method", "fast", "--no-verify")
    calibrated, plain = (
        {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors} for path in (best, fast)
    )
    coverage = report["expert_coverage"]
    assert len(coverage) == 12 and 0 < sum(len(stack["data_free"]) for stack in coverage) < 12 * 8
    for stack in coverage:
        name = stack["tensor"]
        assert sum(stack["tokens"]) == 2 * 160
        assert stack["data_free"] == [expert for expert in range(8) if stack["tokens"][expert] < 32]
        assert stack["data_free"] == [e for e in range(8) if (calibrated[name][e] == plain[name][e]).all()]
