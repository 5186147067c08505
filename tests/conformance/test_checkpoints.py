"""Unusual checkpoints that transformers loads, and importance matrices that llama.cpp makes."""

import pytest
from safetensors.torch import load_file, save_file

from conftest import EVALUATION_TEXT, assert_close, converted_by_llama_cpp
from judges import denforge, llama
from make_tiny import QWEN3, QWEN35

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
PARAMETERS = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


@pytest.mark.parametrize(
    "changes",
    [
        PARAMETERS | {"rope_scaling": YARN},
        PARAMETERS | {"rope_scaling": {}},
        PARAMETERS | {"rope_theta": 500.0},
        {"rope_scaling": YARN, "original_max_position_embeddings": 64},
    ],
)
def test_rope_settings_outrank_each_other_as_in_transformers(tiny, logits, changes):
    checkpoint = tiny(base=QWEN3, **changes)
    assert_close(logits.transformers(checkpoint), {"checkpoint": logits.denforge(checkpoint)})


def test_a_tied_head_alone_and_tensors_that_transformers_passes_over(tiny, logits):
    checkpoint = tiny(base=QWEN3, tie_word_embeddings=True)
    tensors = load_file(checkpoint / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    for name in ("v_head.summary.weight", "model.rotary_emb.inv_freq"):
        tensors[name] = tensors["model.norm.weight"].clone()
    save_file(tensors, checkpoint / "model.safetensors", metadata={"format": "pt"})
    assert_close(logits.transformers(checkpoint), {"checkpoint": logits.denforge(checkpoint)})


def test_llama_cpps_importance_matrix_covers_the_tensors_that_its_converter_fuses(tiny, tmp_path):
    checkpoint, matrix = tiny(base=QWEN35), tmp_path / "imatrix.gguf"
    theirs = converted_by_llama_cpp(checkpoint, tmp_path)
    llama("llama-imatrix", "-m", theirs, "-f", EVALUATION_TEXT, "-o", matrix, "-c", 64, "--chunks", 2)
    assert b"attn_qkv_gate" in matrix.read_bytes()
    flags = ["--calib", matrix, "--tensor-type", "ssm_alpha|ssm_beta=nvfp4", "--dry-run"]
    warnings = denforge("quantize", checkpoint, "-o", tmp_path / "ours.gguf", *flags)["warnings"]
    assert "rounded without data" not in str(warnings)
