"""Cohere2-MoE against transformers and llama.cpp."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from conftest import (
    assert_close,
    check_everywhere,
    check_refused_for_gguf_only,
    check_their_file,
    edit_config,
)
from foreign import is_judged_sound
from judges import denforge, llama_convert, verdict
from make_tiny import COHERE2MOE, FULL, SLIDING

SHAPES = {
    "as_released": {},
    "shared_layer_norm_normalised": {
        "num_shared_experts": 2,
        "rms_norm_eps": None,
        "norm_topk_prob": True,
        "sliding_window": 130,
    },
    "softmax_whatever_the_flag": {"expert_selection_fn": "softmax", "num_experts_per_tok": 3},
    "derived_layers_untied": {
        "layer_types": None,
        "num_hidden_layers": 7,
        "first_k_dense_replace": 2,
        "tie_word_embeddings": False,
    },
    "defaults": dict.fromkeys(
        [
            "expert_selection_fn",
            "norm_topk_prob",
            "first_k_dense_replace",
            "head_dim",
            "layer_types",
            "rope_theta",
        ]
    )
    | {"sliding_window": 530},
    "ragged": {
        "hidden_size": 90,
        "intermediate_size": 37,
        "num_experts": 11,
        "num_experts_per_tok": 1,
        "head_dim": 48,
        "sliding_window": 3,
        "first_k_dense_replace": None,
        "mlp_layer_types": ["dense", "dense", "sparse", "sparse", "sparse"],
    },
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, logits, tmp_path, seed, shape):
    check_everywhere(tiny(base=COHERE2MOE, seed=seed, **SHAPES[shape]), logits, tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"prefix_dense_sliding_window_pattern": 2, "layer_types": [FULL, SLIDING, SLIDING, SLIDING, FULL]},
        {"shared_expert_combination_strategy": "sum", "num_shared_experts": 1},
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_for_gguf(tiny, logits, tmp_path, changes):
    check_refused_for_gguf_only(tiny(base=COHERE2MOE, **changes), logits, tmp_path, next(iter(changes)))


def test_a_dense_layer_after_a_sparse_one_is_refused(tiny, tmp_path):
    checkpoint = tiny(base=COHERE2MOE, mlp_layer_types=["dense", "sparse", "dense", "sparse", "sparse"])
    with pytest.raises(RuntimeError, match=r"(?s)exited with 2.*dense layer after a sparse"):
        denforge("convert", checkpoint, "-o", tmp_path / "ours.gguf")


def test_llama_cpps_own_file(known_tokenizer, tiny, logits, tmp_path):
    checkpoint = tiny(known_tokenizer, base=COHERE2MOE, vocab_size=49152, num_shared_experts=1)
    llama_convert(checkpoint, tmp_path / "theirs.gguf", "f32")
    check_their_file(tmp_path / "theirs.gguf", checkpoint, logits, logits.transformers(checkpoint))


@pytest.mark.parametrize("original", [True, False])
def test_save_pretrained(tiny, logits, tmp_path, original):
    checkpoint = tiny(base=COHERE2MOE, first_k_dense_replace=2)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    model.save_pretrained(tmp_path / "saved", save_original_format=original)
    assert_close(logits.transformers(checkpoint), {"saved": logits.denforge(tmp_path / "saved")})


def test_a_missing_head_falls_back_to_the_embedding(tiny, logits):
    checkpoint = tiny(base=COHERE2MOE)
    expected = logits.transformers(checkpoint)
    edit_config(checkpoint, tie_word_embeddings=False)
    assert_close(expected, {"untied with no head": logits.denforge(checkpoint)})


def test_a_draft_block_is_carried_through_both_containers(tiny, logits, tmp_path):
    checkpoint = tiny(base=COHERE2MOE)
    expected, tensors = logits.transformers(checkpoint), load_file(checkpoint / "model.safetensors")
    tensors |= {
        name.replace(".4.", ".5.", 1): tensor.flip(0)
        for name, tensor in tensors.items()
        if name.startswith("model.layers.4.")
    }
    extra = {"eh_proj": (128, 256), "enorm": (128,), "hnorm": (128,), "shared_head.norm": (128,)}
    tensors |= {f"model.layers.5.{stem}.weight": torch.randn(shape) for stem, shape in extra.items()}
    save_file(tensors, checkpoint / "model.safetensors")
    edit_config(checkpoint, num_nextn_predict_layers=1)
    check_everywhere(checkpoint, logits, tmp_path, expected)

    denforge("convert", tmp_path / "ours.den", "-o", tmp_path / "back.gguf")
    reader = gguf.GGUFReader(tmp_path / "back.gguf")
    written = {tensor.name: tensor.data for tensor in reader.tensors}
    assert (written["blk.5.nextn.eh_proj.weight"] == tensors["model.layers.5.eh_proj.weight"].numpy()).all()
    assert {"blk.5.ffn_up_exps.weight", "blk.5.nextn.shared_head_norm.weight"} <= set(written)
    assert [
        reader.fields[f"cohere2moe.{key}"].contents() for key in ("block_count", "nextn_predict_layers")
    ] == [6, 1]
    denforge("quantize", checkpoint, "-o", tmp_path / "small.gguf", "--calib-tokens", 512, "--no-verify")
    # Rounding moves random weights' logits far, so llama.cpp is held to the same weights, widened.
    denforge("convert", tmp_path / "small.gguf", "-o", tmp_path / "widened.gguf", "--type", "f32")
    ours = logits.denforge(tmp_path / "small.gguf")
    assert_close(logits.llama(tmp_path / "widened.gguf"), {"quantized": ours})
    # It rounds its activations, which changes a few tokens' experts.
    assert np.median(np.abs(logits.llama(tmp_path / "small.gguf") - ours)) < 0.03 * expected.std()
    assert is_judged_sound(verdict(tmp_path / "small.gguf", checkpoint, "--windows", 1))
