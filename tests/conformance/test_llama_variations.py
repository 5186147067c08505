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
    "qwen2_head_size": (QWEN2, {"head_dim": 48}),
    "qwen3_biases": (QWEN3, {"attention_bias": True}),
    "qwen3_own_ramp": (QWEN3, {"rope scaling": None, "rope_scaling": YARN | {"beta_fast": 8}}),
    "qwen3moe_unnormalised": (QWEN3MOE, {"norm_topk_prob": None}),
}
WINDOWS = {
    "mistral": MISTRAL | {"sliding_window": 24},
    "qwen2_later_layers": QWEN2 | {"sliding_window": 130, "use_sliding_window": True},
    "qwen3_listed": QWEN3 | {"use_sliding_window": True, "layer_types": [SLIDING, FULL, SLIDING]},
    "qwen3moe": QWEN3MOE | {"use_sliding_window": True},
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, logits, tmp_path, seed, shape):
    check_everywhere(tiny(base=SHAPES[shape], seed=seed), logits, tmp_path)


@pytest.mark.parametrize("case", NOT_FOR_GGUF)
def test_what_llama_cpp_would_get_wrong_is_refused_for_gguf(tiny, logits, tmp_path, case):
    base, changes = NOT_FOR_GGUF[case]
    check_refused_for_gguf_only(tiny(base=base, **changes), logits, tmp_path, next(iter(changes)))


@pytest.mark.parametrize("case", WINDOWS)
def test_a_gguf_claims_only_the_context_in_which_llama_cpp_is_exact(tiny, logits, tmp_path, case):
    checkpoint, window = tiny(base=WINDOWS[case]), WINDOWS[case]["sliding_window"]
    report = denforge("convert", checkpoint, "-o", tmp_path / "ours.gguf", "--type", "f32", "--windows", 2)
    assert f"a context of {window} tokens" in str(report["warnings"])
    assert context_of(tmp_path / "ours.gguf") == window
    denforge("convert", checkpoint, "-o", tmp_path / "ours.den")
    expected = logits.transformers(checkpoint)
    assert_close(expected, {"den": logits.denforge(tmp_path / "ours.den")})
    assert_close(expected[:window], {"llama.cpp": logits.llama(tmp_path / "ours.gguf")[:window]})


def context_of(file):
    keys = denforge("inspect", file)["metadata"]
    return keys[f"{keys['general.architecture']}.context_length"]


def test_mistrals_window_is_4096_when_absent_and_none_when_null(tiny, tmp_path):
    checkpoint, file = tiny(base=MISTRAL, sliding_window=None), tmp_path / "ours.gguf"
    denforge("convert", checkpoint, "-o", file)
    assert context_of(file) == 4096
    config = checkpoint / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": None}))
    denforge("convert", checkpoint, "-o", file, "--force")
    assert context_of(file) == MISTRAL["max_position_embeddings"]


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
