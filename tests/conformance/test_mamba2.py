"""Mamba-2 against transformers and llama.cpp."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from conftest import (
    VOCABULARY,
    assert_close,
    check_everywhere,
    check_refused_for_gguf_only,
    check_their_file,
    edit_config,
)
from judges import denforge, llama_convert
from make_tiny import MAMBA2

SHAPES = {
    "expand_absent": {},
    "expand_1_tied": {"expand": 1, "num_heads": 4, "tie_word_embeddings": True},
    "expand_3_state_does_not_divide": {"expand": 3, "num_heads": 12, "n_groups": 3, "state_size": 20},
    "defaults": {
        "expand": 4,
        "head_dim": None,
        "state_size": None,
        "n_groups": None,
        "time_step_limit": None,
    },
    "ragged_no_conv_bias": {
        "hidden_size": 90,
        "head_dim": 20,
        "num_heads": 9,
        "n_groups": 1,
        "state_size": 7,
        "conv_kernel": 3,
        "use_conv_bias": False,
    },
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, logits, tmp_path, seed, shape):
    check_everywhere(tiny(base=MAMBA2, seed=seed, **SHAPES[shape]), logits, tmp_path)


def test_every_spelling(tiny, logits):
    checkpoint = tiny(base=MAMBA2, expand=3, num_heads=12)
    expected, found = logits.transformers(checkpoint), {}
    for changes in [
        {"expand": None, "mamba_expand": 3, "time_step_limit": [0.0, {"__float__": "Infinity"}]},
        {"mamba_expand": None, "ssm_cfg": {"expand": 3}, "time_step_limit": [0.0, "Infinity"]},
        {"ssm_cfg": None, "intermediate_size": 384, "architectures": None, "hidden_size": None, "dim": 128},
    ]:
        edit_config(checkpoint, **changes)
        found[str(changes)] = logits.denforge(checkpoint)
    assert_close(expected, found)


def test_a_fractional_expand(tiny, logits, tmp_path):
    """transformers takes whole numbers only, so llama.cpp judges a model cut from one of its own."""
    checkpoint = tiny(base=MAMBA2, hidden_size=192, expand=1, num_heads=6)
    tensors = load_file(checkpoint / "model.safetensors")
    for name, tensor in tensors.items():
        if "out_proj" in name or (tensor.ndim == 1 and "mixer" not in name):
            tensors[name] = tensor[:128].contiguous()
        elif tensor.ndim == 2:
            tensors[name] = tensor[:, :128].contiguous()
    save_file(tensors, checkpoint / "model.safetensors")
    edit_config(checkpoint, hidden_size=128, expand=1.5)
    denforge("convert", checkpoint, "-o", tmp_path / "ours.gguf", "--type", "f32")
    assert_close(logits.llama(tmp_path / "ours.gguf"), {"checkpoint": logits.denforge(checkpoint)})


def test_the_state_spaces_layout(tiny, small_tokenizer, logits, tmp_path):
    """A pickle with a tied head, a terse config, a padded vocabulary and no tokenizer."""
    checkpoint = tiny(base=MAMBA2, expand=4, head_dim=64, state_size=32, n_groups=1, tie_word_embeddings=True)
    release, tensors = tmp_path / "release", load_file(checkpoint / "model.safetensors")
    release.mkdir()
    tensors["backbone.embedding.weight"] = tensors["lm_head.weight"] = tensors.pop(
        "backbone.embeddings.weight"
    )
    torch.save(tensors, release / "pytorch_model.bin")
    config = {
        "d_model": 128,
        "d_intermediate": 0,
        "n_layer": 3,
        "vocab_size": VOCABULARY - 11,
        "ssm_cfg": {"layer": "Mamba2", "expand": 4, "d_state": 32},
        "attn_layer_idx": [],
        "rms_norm": True,
        "pad_vocab_size_multiple": 16,
        "tie_embeddings": True,
    }
    (release / "config.json").write_text(json.dumps(config))
    ours, again = tmp_path / "ours.gguf", tmp_path / "again.den"
    with pytest.raises(RuntimeError, match=r"(?s)exited with 2.*--tokenizer"):
        denforge("convert", release, "-o", ours)
    denforge("convert", release, "-o", ours, "--type", "f32", "--tokenizer", small_tokenizer)
    assert_close(
        logits.transformers(checkpoint),
        {"release": logits.denforge(release), "llama.cpp": logits.llama(ours)},
    )
    assert denforge(
        "quantize", release, "-o", again, "--tokenizer", ours, "--calib-tokens", 512, "--windows", 1
    )["passed"]
    assert denforge("verify", again, "--reference", release, "--tokenizer", small_tokenizer, "--windows", 1)[
        "passed"
    ]


@pytest.mark.parametrize("changes", [{"time_step_limit": [0.01, 0.1]}, {"use_bias": True}])
def test_what_llama_cpp_would_get_wrong_is_refused_for_gguf(tiny, logits, tmp_path, changes):
    check_refused_for_gguf_only(tiny(base=MAMBA2, **changes), logits, tmp_path, next(iter(changes)))


def test_llama_cpps_own_file(known_tokenizer, tiny, logits, tmp_path):
    checkpoint = tiny(known_tokenizer, base=MAMBA2, vocab_size=49152)
    llama_convert(checkpoint, tmp_path / "theirs.gguf", "f32")
    check_their_file(tmp_path / "theirs.gguf", checkpoint, logits, logits.transformers(checkpoint))
