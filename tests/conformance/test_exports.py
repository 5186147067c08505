"""Exports of every architecture, as transformers with compressed-tensors and vLLM's own code read them."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import exported
import make_tiny as shapes
from conftest import VOCABULARY, Logits, assert_close
from families import FAMILIES
from judges import denforge, vllm
from test_interchange import quantized_copy

# Random models lose most of their top tokens to FP4 activations.
QUICK = ["--calib-tokens", 1024, "--ctx", 128, "--windows", 2, "--max-kld", 9]
WHOLE_BLOCKS = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
MODELS = {
    "llama": shapes.LLAMA | {"attention_bias": True, "mlp_bias": True},
    "mistral": shapes.MISTRAL,
    "qwen2": shapes.QWEN2 | {"tie_word_embeddings": True},
    "qwen3": shapes.QWEN3,
    "granite": shapes.GRANITE,
    "mamba2": shapes.MAMBA2,
    "qwen35": shapes.QWEN35 | WHOLE_BLOCKS,
    "gemma4": shapes.GEMMA4,
    "gemma4_small": shapes.GEMMA4_SMALL,
    "mixtral": shapes.MIXTRAL,
    "qwen3moe": shapes.QWEN3MOE,
    "cohere2moe": shapes.COHERE2MOE | {"num_shared_experts": 1},
    "granitemoe": shapes.GRANITEMOE,
    "granite_shared": shapes.GRANITE_SHARED,
    "qwen35moe": shapes.QWEN35MOE | WHOLE_BLOCKS,
    "gemma4moe": shapes.GEMMA4MOE,
    "deepseek3_moe": shapes.DEEPSEEK3,
    "deepseek32_moe": shapes.DEEPSEEK32 | {"index_head_dim": 128, "qk_rope_head_dim": 64},
    "granite_hybrid": shapes.GRANITE_HYBRID_DENSE,
    "granite_hybrid_moe": shapes.GRANITE_HYBRID,
    "nemotron": shapes.NEMOTRON,
    "nemotron_moe": shapes.NEMOTRON_MOE | {"moe_latent_size": 64},
} | {name: config for name, config in FAMILIES.items() if name != "gpt_oss"}
MODELS["qwen4"] = MODELS["qwen4"] | WHOLE_BLOCKS
MODELS["glm_shared"] = MODELS["glm_shared"] | {"index_head_dim": 128, "qk_rope_head_dim": 64}
EXPERT_COUNTS = ["num_experts", "num_local_experts", "n_routed_experts"]
RUN_BY_VLLM = ["llama", "mistral", "qwen2", "qwen3", "granite"]
# Every scheme in one folder, in shards.
MIXED = ["--fp4-share", 0.3, "--split-size", "400kB", "--tensor-type", r"blk\.0\.attn_output=fp8"]
MIXED += ["--tensor-type", r"blk\.[12]\.attn_v=bf16"]
EXPORTS = {name: (name, ["--activations", "fp4"]) for name in MODELS} | {
    "mixed": ("qwen3moe", [*MIXED, "--tensor-type", r"blk\.1\.ffn_up_exps=bf16"]),
    "fused_experts_kept": ("gemma4moe", ["--tensor-type", "exps=bf16"]),
    "deepseek32_moe_fp8": ("deepseek32_moe_fp8", ["--activations", "fp4"]),
    "packed_draft": ("qwen35moe", ["--tensor-type", r"blk\.4\.(attn_|ffn_.*_exps)=nvfp4"]),
}
REMOTE_CODE = {
    "config.json": {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}},
    "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Words", None]}, "tokenizer_class": "Words"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small_tokenizer):
    folder = tmp_path_factory.mktemp("exports")
    for name, config in MODELS.items():
        shapes.make_tiny(folder / f"source_{name}", config | {"vocab_size": VOCABULARY}, small_tokenizer)
    # As released: in FP8, and naming Python files of their own.
    names = r"(proj|mqa|wq_b|wk)\.weight"
    fp8 = folder / "source_deepseek32_moe_fp8"
    quantized_copy(folder / "source_deepseek32_moe", fp8, "fp8_block", "fp8_block", names)
    for name, entries in REMOTE_CODE.items():
        path = folder / "source_nemotron" / name
        path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    for name, (model, flags) in EXPORTS.items():
        source = folder / f"source_{model}"
        denforge("quantize", source, "-o", folder / name, "--format", "compressed-tensors", *flags, *QUICK)
    return folder


@pytest.fixture(scope="module")
def short(folder):
    return Logits(folder, np.random.default_rng(0).integers(0, VOCABULARY, 1024), 32)


@pytest.fixture(scope="module")
def by_vllm(folder, short):
    tokens = folder / "first.i32"
    short.ids[: short.window].tofile(tokens)
    loaded = [folder / name for name in EXPORTS if name not in RUN_BY_VLLM]
    runs = ["--run", *(folder / name for name in RUN_BY_VLLM), "--tokens", tokens]
    return vllm(folder / "vllm.json", "--load", *loaded, *runs)


def kld(reference, logits):
    reference, logits = (torch.from_numpy(x).log_softmax(1) for x in (reference, logits))
    return (reference.exp() * (reference - logits)).sum(1).mean().item()


def assert_mostly_close(expected, found):
    """A last bit can flip the rounding of an activation, which changes the rest of its window."""
    assert (np.abs(found - expected).max(1) < 2e-3).mean() > 0.5


@pytest.mark.parametrize("name", EXPORTS)
def test_transformers_reproduces_the_kld(folder, short, name):
    def logits_of(path):
        with torch.no_grad():
            windows = torch.from_numpy(short.ids).long().view(-1, short.window)
            return exported.load(path)(windows).logits.flatten(0, 1).numpy()

    reference = logits_of(folder / f"source_{EXPORTS[name][0].removesuffix('_fp8')}")
    theirs, ours = logits_of(folder / name), short.denforge(folder / name)
    assert kld(reference, ours) == pytest.approx(kld(reference, theirs), rel=0.05)
    assert kld(reference, ours) > 0.005
    assert_mostly_close(theirs, ours)


@pytest.mark.parametrize("name", EXPORTS)
def test_vllm_accepts_it(folder, short, by_vllm, name):
    found = by_vllm[str(folder / name)]
    assert "error" not in found, found["error"]
    schemes = set(found["schemes"])
    if name == "mixed":
        assert {"fp8", "fp4", "wide"} < schemes
    elif name == "packed_draft":
        assert schemes == set(found["draft"]) == {"wide", "wide experts"}
    elif name == "granite_hybrid_moe":
        assert schemes == {"fp4", "wide experts"}
    elif name == "fused_experts_kept":
        assert schemes == {"wide"}
    else:
        has_experts = any(MODELS[EXPORTS[name][0].removesuffix("_fp8")].get(key) for key in EXPERT_COUNTS)
        assert schemes == ({"fp4", "fp4 experts"} if has_experts else {"fp4"})
    if name in RUN_BY_VLLM:
        theirs = np.fromfile(folder / f"{name}.logits", np.float32).reshape(short.window, -1)
        assert_mostly_close(theirs, short.denforge(folder / name)[: short.window])


def test_it_loads_where_remote_code_is_trusted(folder):
    assert AutoConfig.from_pretrained(folder / "nemotron", trust_remote_code=True).model_type == "nemotron_h"
    assert AutoTokenizer.from_pretrained(folder / "nemotron", trust_remote_code=True).encode("Some words")


def test_latent_attention_from_fp8_has_the_types_that_vllm_takes(folder):
    tensors = load_file(folder / "deepseek32_moe_fp8/model.safetensors")
    for module in ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "indexer.wq_b"]:
        assert f"model.layers.0.self_attn.{module}.weight_packed" in tensors
    assert tensors["model.layers.0.self_attn.kv_b_proj.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["qwen35", "gemma4_small"])
def test_towers_are_carried_over(folder, name):
    source, export = (load_file(folder / part / "model.safetensors") for part in (f"source_{name}", name))
    towers = [key for key in source if "vis" in key or "audio" in key]
    assert towers and all(torch.equal(source[key], export[key]) for key in towers)


@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": True, "intermediate_size": 200}])
def test_weights_are_exact_in_bf16(tiny, logits, tmp_path, monkeypatch, changes):
    monkeypatch.setattr(exported.nvfp4, "unpack_fp4_from_uint8", exported.nvfp4.unpack_fp4_from_uint8.func)
    out = tmp_path / "export"
    flags = ["--format", "compressed-tensors", "--tensor-type", "attn_output=fp8", *QUICK]
    denforge("quantize", tiny(**changes), "-o", out, *flags)
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.bfloat16, attn_implementation="eager")
    with torch.no_grad():
        # The first pass unpacks the weights.
        model(torch.zeros(1, 1).long())
    assert_close(logits.of_model(torch.nn.Module.float(model)), {"export": logits.denforge(out)})


@pytest.mark.parametrize("name", ["llama", "granite_shared", "qwen35", "qwen3moe", "mamba2"])
def test_llama_cpp_runs_a_folded_file(folder, short, tmp_path, name):
    source, ours, widened = folder / f"source_{name}", tmp_path / "ours.gguf", tmp_path / "f32.gguf"
    denforge("quantize", source, "-o", ours, "--activations", "fp4", *QUICK)
    assert all(gguf.GGUFReader(ours).fields["general.tensor_extra.prec_a4"].contents())
    # On a CPU it has int8 activations, whatever the marks say.
    reference, wide = short.denforge(source), short.denforge(ours, "--activations", "f32")
    assert kld(reference, short.llama(ours)) == pytest.approx(kld(reference, wide), rel=0.1)
    denforge("convert", ours, "-o", widened, "--type", "f32")
    assert_close(wide, {"llama.cpp": short.llama(widened)})
