"""DeepSeek V3, V3.2 and GLM-5 against transformers and llama.cpp."""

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
from make_tiny import DEEPSEEK3, DEEPSEEK32, GLM_DSA
from test_interchange import quantized_copy

# The windows of these tests are six times what an indexer keeps.
SHAPES = {
    "v3": DEEPSEEK3,
    "v3_no_query_rank": DEEPSEEK3
    | {"q_lora_rank": 0, "rope_scaling": None, "first_k_dense_replace": 0, "num_hidden_layers": 2}
    | {"n_shared_experts": 2, "norm_topk_prob": False, "topk_group": 4, "tie_word_embeddings": True},
    "v32": DEEPSEEK32 | {"num_nextn_predict_layers": 1},
    "v32_released_head_sizes": DEEPSEEK32
    | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"index_head_dim": 128, "num_hidden_layers": 2},
    "glm": GLM_DSA,
}


def expected_of(checkpoint, shape, logits):
    has_indexer = "index_topk" in SHAPES[shape]
    return (
        logits.transformers_without_near_ties(checkpoint) if has_indexer else logits.transformers(checkpoint)
    )


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, short_logits, tmp_path, seed, shape):
    checkpoint = tiny(base=SHAPES[shape], seed=seed)
    check_everywhere(checkpoint, short_logits, tmp_path, expected_of(checkpoint, shape, short_logits))


@pytest.mark.parametrize("shape", ["v3", "v32", "glm"])
def test_llama_cpps_own_file_and_what_transformers_saves(tiny, glm_tokenizer, short_logits, tmp_path, shape):
    checkpoint = tiny(glm_tokenizer, base=SHAPES[shape])
    theirs = converted_by_llama_cpp(checkpoint, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    model.save_pretrained(tmp_path / "saved")
    model.save_pretrained(tmp_path / "in_memory", save_original_format=False)
    expected = expected_of(checkpoint, shape, short_logits)
    assert_close(expected, {name: short_logits.denforge(tmp_path / name) for name in ("saved", "in_memory")})
    check_their_file(theirs, checkpoint, short_logits, expected)


def test_fp8_blocks_as_released(tiny, short_logits, tmp_path):
    twin = tiny(base=DEEPSEEK32, dtype="float32")
    source = quantized_copy(
        twin, tmp_path / "source", "fp8_block", "fp8_block", r"(proj|mqa|wq_b|wk)\.weight"
    )
    check_everywhere(source, short_logits, tmp_path, short_logits.transformers_without_near_ties(twin))
    denforge("quantize", source, "-o", tmp_path / "small.gguf", "--calib-tokens", 512, "--no-verify")


def test_an_indexer_that_llama_cpp_cannot_rotate(tiny, short_logits, tmp_path):
    checkpoint = tiny(base=DEEPSEEK32, index_head_dim=48)
    expected = short_logits.transformers_without_near_ties(checkpoint)
    check_refused_for_gguf_only(checkpoint, short_logits, tmp_path, "index_head_dim", expected)
