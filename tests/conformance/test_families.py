"""The families of families.py, in several shapes, against transformers and llama.cpp."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import families
from conftest import (
    VOCABULARY,
    Logits,
    assert_close,
    check_everywhere,
    check_refused_for_gguf_only,
    converted_by_llama_cpp,
    edit_config,
    reference_model,
)
from families import ALONE, FAMILIES, GLM5_NEXT, GPT_OSS, MISTRAL3, QWEN4, named
from judges import denforge
from make_tiny import FULL, LINEAR

SHAPES = FAMILIES | {
    "qwen4_moe_two_streams_tied": QWEN4
    | ALONE
    | named("Qwen4MoeForCausalLM", "qwen4_moe_text")
    | {"hc_count": 2, "hc_lowrank": 20, "indexer_compress_ratio": 3, "ngram_size": 5, "heads_per_ngram": 1}
    | {"ple_conv_kernel_size": 2, "ple_layer_ids": [1], "layer_types": [LINEAR, FULL, FULL], "seed": 7}
    | {"tie_word_embeddings": True, "eos_token_id": [1, 5]},
    "qwen3next_equal_heads": families.QWEN3_NEXT
    | {"linear_num_value_heads": 2, "mtp_num_hidden_layers": None},
    "glm_shared_by_interval": families.GLM_SHARED | {"indexer_types": None, "index_topk_freq": 3},
    "glm4_air": families.GLM4
    | {"use_qk_norm": False, "attention_bias": False, "num_nextn_predict_layers": 1},
    "glm5_next_shared": GLM5_NEXT
    | {"layer_types": [LINEAR, FULL, FULL], "indexer_types": ["full", "full", "shared"], "index_kpool": 16}
    | {
        "linear_attn_config": GLM5_NEXT["linear_attn_config"] | {"gate_lower_bound": None, "safe_gate": False}
    },
    "ministral3_other_scales": MISTRAL3
    | named("Ministral3ForCausalLM", "ministral3")
    | {"vision_config": None, "text_type": None, "outer": None, "tie_word_embeddings": True}
    | {"rope_parameters": MISTRAL3["rope_parameters"] | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    "mistral_small": MISTRAL3
    | {"text_type": "mistral", "rope_parameters": None, "rope_theta": 1e9, "sliding_window": 1024},
    "phi4_mini": families.PHI3 | families.LONG_ROPE | {"tie_word_embeddings": True},
}
NOT_FOR_GGUF = {
    "no experts": families.QWEN4_DENSE,
    "output_gate_type": QWEN4 | {"output_gate_type": None, "ple_layer_ids": []},
    "every fourth": families.SMOLLM3 | {"no_rope_layers": [0, 1, 0, 1]},
    "tied": families.MINIMAX | {"tie_word_embeddings": True},
}


def expected_of(checkpoint, config, logits):
    has_indexer = "index_topk" in config or "indexer_budget" in config
    return (
        logits.transformers_without_near_ties(checkpoint) if has_indexer else logits.transformers(checkpoint)
    )


@pytest.fixture
def logits(tmp_path):
    """The token that ends a text comes often, since it restarts Qwen 4's n-grams."""
    ids = np.random.default_rng(0).integers(0, VOCABULARY, 600)
    ids[[5, 6, 20, 22, 200]] = 1
    return Logits(tmp_path, ids, 300)


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, logits, tmp_path, seed, shape):
    checkpoint = tiny(base=SHAPES[shape], seed=seed)
    expected = expected_of(checkpoint, SHAPES[shape], logits)
    check_everywhere(checkpoint, logits, tmp_path, expected)
    # Its config then has transformers' own keys.
    reference_model(checkpoint).save_pretrained(tmp_path / "saved")
    assert_close(expected, {"saved": logits.denforge(tmp_path / "saved")})


@pytest.mark.parametrize("reason", NOT_FOR_GGUF)
def test_what_llama_cpp_would_not_compute(tiny, logits, tmp_path, reason):
    checkpoint = tiny(base=NOT_FOR_GGUF[reason])
    expected = expected_of(checkpoint, NOT_FOR_GGUF[reason], logits)
    check_refused_for_gguf_only(checkpoint, logits, tmp_path, reason, expected)


def test_long_rope_goes_by_each_sequences_length(tiny, short_logits):
    checkpoint = tiny(base=SHAPES["phi4_mini"])
    assert_close(short_logits.transformers(checkpoint), {"checkpoint": short_logits.denforge(checkpoint)})


def test_qwen3_vls_experts_as_released_are_transposed(tiny, logits):
    checkpoint = tiny(base=families.QWEN3_VL_MOE, moe_intermediate_size=96)
    expected, tensors = logits.transformers(checkpoint), load_file(checkpoint / "model.safetensors")
    for _ in range(2):
        tensors = {
            name: tensor.mT.contiguous() if ".experts." in name else tensor
            for name, tensor in tensors.items()
        }
        save_file(tensors, checkpoint / "model.safetensors")
        assert_close(expected, {"checkpoint": logits.denforge(checkpoint)})


def test_qwen4s_table_in_fp8_with_one_scale(tiny, logits, tmp_path):
    checkpoint = tiny(base=QWEN4, indexer_budget=300)
    plain = load_file(checkpoint / "model.safetensors")
    shards = [name for name in plain if ".shard_" in name]
    codes = {name: (plain[name].float() * 64).to(torch.float8_e4m3fn) for name in shards}
    save_file(
        plain | {name: codes[name].bfloat16() / 64 for name in shards}, checkpoint / "model.safetensors"
    )
    expected = logits.transformers(checkpoint)
    scale = {shards[0].partition("shard_")[0] + "weight_scale": torch.tensor([1 / 64])}
    save_file(plain | codes | scale, checkpoint / "model.safetensors")
    denforge("convert", checkpoint, "-o", tmp_path / "kept.gguf", "--mmproj", "none")
    found = {"checkpoint": logits.denforge(checkpoint), "gguf": logits.denforge(tmp_path / "kept.gguf")}
    assert_close(expected, found)
    # It rounds the inputs of BF16 weights.
    assert np.median(np.abs(logits.llama(tmp_path / "kept.gguf") - expected)) < 0.1


@pytest.mark.parametrize("shape", FAMILIES)
def test_a_mix_is_measured(tiny, tmp_path, shape):
    """Most families take the backward pass for it, which must know each of their operations."""
    flags = ["--bits", 9, "--method", "fast", "--dry-run", "--mmproj", "none"]
    plan = denforge("quantize", tiny(base=FAMILIES[shape]), "-o", tmp_path / "a.gguf", *flags)
    assert plan["bits_per_weight"] <= 9


def test_a_mix_chooses_the_tables_type_by_how_much_it_matters(tiny, tmp_path):
    checkpoint, bits = tiny(base=QWEN4, ngram_vocab_size_base=4000), []
    for loudness in (1.0, 1e-4):
        tensors = load_file(checkpoint / "model.safetensors")
        for name in tensors:
            if name.endswith(("ple.value_proj.weight", "ple.conv1d.weight")):
                tensors[name] = tensors[name] * loudness
        save_file(tensors, checkpoint / "model.safetensors")
        flags = ["--bits", 7.5, "--method", "fast", "--no-verify", "--force", "--mmproj", "none"]
        denforge("quantize", checkpoint, "-o", tmp_path / "mix.gguf", *flags)
        found = gguf.GGUFReader(tmp_path / "mix.gguf").tensors
        table = next(tensor for tensor in found if tensor.name == "per_layer_token_embd.weight")
        bits.append(8 * table.n_bytes / table.n_elements)
    assert bits[0] > bits[1] == 4.5


def test_gpt_oss_as_released(tiny, logits, tmp_path):
    """With MXFP4 experts, and a ramp of YaRN that lies between whole pairs."""
    checkpoint = tiny(base=GPT_OSS, rope_scaling=families.GPT_OSS_YARN)
    plain, packed = load_file(checkpoint / "model.safetensors"), {}
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, columns, rows = plain[name].shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    save_file(plain, checkpoint / "model.safetensors")
    expected = logits.transformers(checkpoint)
    others = {name: tensor for name, tensor in plain.items() if not name.endswith("_proj")}
    save_file(others | packed, checkpoint / "model.safetensors")
    edit_config(checkpoint, quantization_config={"quant_method": "mxfp4"})

    ours, theirs = tmp_path / "ours.gguf", converted_by_llama_cpp(checkpoint, tmp_path)
    denforge("convert", checkpoint, "-o", ours)
    assert_close(expected, {path.name: logits.denforge(path) for path in (checkpoint, ours, theirs)})
    quick = ["--calib-tokens", 2048, "--ctx", 128, "--windows", 2, "--force"]
    kept = denforge("quantize", checkpoint, "-o", ours, *quick)
    lower = denforge(
        "quantize", checkpoint, "-o", ours, "--tensor-type", "(gate|up)_exps=iq4_nl", *quick, "--max-kld", 9
    )
    assert 0 < kept["kld"]["mean"] < lower["kld"]["mean"]
