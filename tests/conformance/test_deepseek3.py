"""DeepSeek V3, V3.2 and GLM-5 against transformers and llama.cpp."""

import pytest
from transformers import AutoModelForCausalLM

from conftest import assert_close, check_everywhere, check_refused_for_gguf_only, check_their_file
from judges import denforge, llama_convert
from make_tiny import DEEPSEEK3, DEEPSEEK32, GLM_DSA
from test_interchange import quantized_copy

# The windows of these tests are more than ten times what an indexer keeps.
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


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, logits, tmp_path, seed, shape):
    check_everywhere(tiny(base=SHAPES[shape], seed=seed), logits, tmp_path)


@pytest.mark.parametrize("shape", ["v3", "v32", "glm"])
def test_llama_cpps_own_file_and_what_transformers_saves(tiny, logits, tmp_path, shape):
    checkpoint = tiny(base=SHAPES[shape])
    expected = logits.transformers(checkpoint)
    llama_convert(checkpoint, tmp_path / "theirs.gguf", "f32", splitter="gpt-2")
    check_their_file(tmp_path / "theirs.gguf", checkpoint, logits, expected)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    for is_original in (True, False):
        model.save_pretrained(tmp_path / str(is_original), save_original_format=is_original)
        assert_close(expected, {"saved": logits.denforge(tmp_path / str(is_original))})


def test_fp8_blocks_as_released(tiny, logits, tmp_path):
    twin = tiny(base=DEEPSEEK32, dtype="float32")
    source = quantized_copy(twin, tmp_path / "source", "fp8_block", "fp8_block", r"(proj|mqa|wq_b|wk)\.weight")
    check_everywhere(source, logits, tmp_path, logits.transformers(twin))
    denforge("quantize", source, "-o", tmp_path / "small.gguf", "--calib-tokens", 512, "--no-verify")


def test_an_indexer_that_llama_cpp_cannot_rotate(tiny, logits, tmp_path):
    check_refused_for_gguf_only(tiny(base=DEEPSEEK32, index_head_dim=48), logits, tmp_path, "index_head_dim")
