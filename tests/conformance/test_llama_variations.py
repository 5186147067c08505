"""Mistral, Qwen2, Qwen3 and Qwen3-MoE against transformers and llama.cpp."""

import json

import pytest
from transformers import AutoModelForCausalLM

from conftest import assert_close, check_everywhere, check_refused_for_gguf_only, check_their_file
from judges import denforge, llama_convert
from make_tiny import FULL, MISTRAL, QWEN2, QWEN3, QWEN3MOE, SLIDING

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SHAPES = {
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen2_tied_yarn": QWEN2 | {"tie_word_embeddings": True, "rope_scaling": YARN},
    "qwen3": QWEN3,
    "qwen3_default_head_size": QWEN3 | {"head_dim": None, "tie_word_embeddings": True},
    "qwen3moe": QWEN3MOE,
}
# The first change is the reason that must be given.
NOT_FOR_GGUF = {
    "mistral_window": (MISTRAL, {"sliding_window": 24}),
    "qwen2_later_windows": (QWEN2, {"sliding_window": 130, "use_sliding_window": True}),
    "qwen2_head_size": (QWEN2, {"head_dim": 48}),
    "qwen3_listed_windows": (
        QWEN3,
        {"sliding_window": 24, "use_sliding_window": True, "layer_types": [SLIDING, FULL, SLIDING]},
    ),
    "qwen3_biases": (QWEN3, {"attention_bias": True}),
    "qwen3_own_ramp": (QWEN3, {"rope scaling": None, "rope_scaling": YARN | {"beta_fast": 8}}),
    "qwen3moe_window": (QWEN3MOE, {"sliding_window": 24, "use_sliding_window": True}),
    "qwen3moe_unnormalised": (QWEN3MOE, {"norm_topk_prob": None}),
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, logits, tmp_path, seed, shape):
    check_everywhere(tiny(base=SHAPES[shape], seed=seed), logits, tmp_path)


@pytest.mark.parametrize("case", NOT_FOR_GGUF)
def test_what_llama_cpp_would_get_wrong_is_refused_for_gguf(tiny, logits, tmp_path, case):
    base, changes = NOT_FOR_GGUF[case]
    check_refused_for_gguf_only(tiny(base=base, **changes), logits, tmp_path, next(iter(changes)))


def test_mistrals_window_is_4096_when_absent_and_none_when_null(tiny, tmp_path):
    checkpoint = tiny(base=MISTRAL, sliding_window=None)
    with pytest.raises(RuntimeError, match="sliding_window is 4096"):
        denforge("convert", checkpoint, "-o", tmp_path / "ours.gguf")
    config = checkpoint / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": None}))
    assert denforge("convert", checkpoint, "-o", tmp_path / "ours.gguf")["passed"]


@pytest.mark.parametrize("shape", ["mistral", "qwen2", "qwen3", "qwen3moe"])
def test_llama_cpps_own_file(tiny, logits, tmp_path, shape):
    checkpoint = tiny(base=SHAPES[shape])
    llama_convert(checkpoint, tmp_path / "theirs.gguf", "f32", splitter="gpt-2")
    check_their_file(tmp_path / "theirs.gguf", checkpoint, logits, logits.transformers(checkpoint))


def test_save_pretrained_with_fused_experts(tiny, logits, tmp_path):
    checkpoint = tiny(base=QWEN3MOE)
    AutoModelForCausalLM.from_pretrained(checkpoint).save_pretrained(
        tmp_path / "saved", save_original_format=False
    )
    assert_close(logits.transformers(checkpoint), {"saved": logits.denforge(tmp_path / "saved")})
