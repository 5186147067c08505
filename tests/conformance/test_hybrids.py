"""Granite 4 and Nemotron-H against transformers and llama.cpp."""

import gguf
import pytest
from transformers import AutoModelForCausalLM

from conftest import (
    assert_close,
    check_everywhere,
    check_refused_for_gguf_only,
    check_their_file,
    converted_by_llama_cpp,
)
from judges import denforge
from make_tiny import GRANITE_HYBRID, GRANITE_HYBRID_DENSE, NEMOTRON, NEMOTRON_MOE
from test_interchange import quantized_copy

ONLY_ATTENTION = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
SHAPES = {
    "granite": GRANITE_HYBRID | {"tie_word_embeddings": True},
    "granite_dense": GRANITE_HYBRID_DENSE,
    "granite_options": GRANITE_HYBRID
    | {"position_embedding_type": "rope", "attention_bias": True, "mamba_conv_bias": False}
    | {"mamba_n_groups": 2, "mamba_d_head": "auto", "mamba_d_conv": 3},
    "granite_only_attention": GRANITE_HYBRID_DENSE | ONLY_ATTENTION,
    "granite_only_attention_experts": GRANITE_HYBRID | ONLY_ATTENTION,
    "nemotron": NEMOTRON,
    "nemotron_biases": NEMOTRON | {"mlp_bias": True, "mamba_num_heads": 4, "hybrid_override_pattern": "*-M-"},
    "nemotron_experts": NEMOTRON_MOE,
    "nemotron_latent": NEMOTRON_MOE | {"moe_latent_size": 64, "n_group": 4, "topk_group": 2},
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, logits, tmp_path, seed, shape):
    check_everywhere(tiny(base=SHAPES[shape], seed=seed), logits, tmp_path)


@pytest.mark.parametrize(
    "shape", ["granite", "granite_dense", "granite_only_attention", "nemotron", "nemotron_latent"]
)
def test_llama_cpps_own_file_and_what_transformers_saves(tiny, logits, tmp_path, shape):
    checkpoint = tiny(base=SHAPES[shape])
    expected = logits.transformers(checkpoint)
    check_their_file(converted_by_llama_cpp(checkpoint, tmp_path), checkpoint, logits, expected)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    for is_original in (True, False):
        model.save_pretrained(tmp_path / str(is_original), save_original_format=is_original)
        assert_close(expected, {"saved": logits.denforge(tmp_path / str(is_original))})


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (GRANITE_HYBRID | {"mamba_expand": 3, "mamba_d_head": 48}, "mamba_expand"),
        (GRANITE_HYBRID_DENSE | {"mamba_proj_bias": True}, "mamba_proj_bias"),
        (GRANITE_HYBRID_DENSE | {"layer_types": ["attention"] * 3}, "lacks either"),
        (NEMOTRON_MOE | {"hybrid_override_pattern": "ME*-"}, "only one kind"),
        (NEMOTRON | {"time_step_limit": [0.05, 0.2]}, "time_step_limit"),
    ],
)
def test_what_only_a_den_can_hold(tiny, logits, tmp_path, config, reason):
    check_refused_for_gguf_only(tiny(base=config), logits, tmp_path, reason)


@pytest.mark.parametrize("mixers", ["modelopt", "fp8_tensor"])
@pytest.mark.parametrize("command", ["convert", "quantize"])
def test_nvidias_nvfp4_is_not_rounded_again(tiny, logits, tmp_path, mixers, command):
    twin, ours = tiny(base=NEMOTRON_MOE, dtype="float32"), tmp_path / "ours.gguf"
    source = quantized_copy(twin, tmp_path / "source", mixers, "modelopt")
    # `quantize` would round what the release keeps wide.
    wide = "embd|^output" if mixers == "modelopt" else "embd|output|ssm_(in|out)|attn_[qkv]"
    flags = ["--tensor-type", f"{wide}=f32", "--calib-tokens", 256] if command == "quantize" else []
    denforge(command, source, "-o", ours, *flags)
    expected = logits.transformers(twin)
    assert_close(expected, {"source": logits.denforge(source), "gguf": logits.denforge(ours)})
    assert (logits.llama(ours) - expected).std() < 0.2 * expected.std()
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(ours).tensors}
    assert {types[name] for name in types if name.endswith(("exps.weight", "shexp.weight"))} == {"NVFP4"}
