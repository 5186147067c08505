"""Gemma 3 against transformers and llama.cpp."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM

import exported
from conftest import (
    EVALUATION_TEXT,
    VOCABULARY,
    Logits,
    assert_close,
    check_refused_for_gguf_only,
    check_their_file,
    logits_everywhere,
)
from judges import denforge, llama, llama_convert
from make_tiny import FULL, GEMMA3, GEMMA3_WITH_TOWER, SLIDING, Config, make_gemma3_tokenizer

Tiny = Callable[..., Path]

QUICK = ["--calib-tokens", "1024", "--windows", "1"]
OLDER_KEYS = ["rope_theta", "rope_local_base_freq", "rope_scaling"]
# llama.cpp divides the scores of a model this deep by the root of the width over the heads.
AS_27B: Config = GEMMA3 | {"num_hidden_layers": 62, "hidden_size": 64, "intermediate_size": 64}
SHAPES = {
    "text": GEMMA3,
    "with_tower": GEMMA3_WITH_TOWER,
    "defaults": GEMMA3 | dict.fromkeys([*OLDER_KEYS, "head_dim", "query_pre_attn_scalar", "rms_norm_eps"]),
    "as_saved_now": GEMMA3
    | dict.fromkeys(OLDER_KEYS)
    | {
        "num_hidden_layers": 3,
        "layer_types": [FULL, SLIDING, FULL],
        "tie_word_embeddings": False,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 3e3},
            FULL: {"rope_type": "linear", "rope_theta": 2e5, "factor": 4.0},
        },
    },
    "none_slides": GEMMA3 | {"num_hidden_layers": 2, "sliding_window_pattern": 1},
    "as_27b": AS_27B | {"query_pre_attn_scalar": 16},
}


@pytest.fixture(scope="module")
def words(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return make_gemma3_tokenizer(tmp_path_factory.mktemp("words"), EVALUATION_TEXT, VOCABULARY)


@pytest.mark.parametrize("shape", SHAPES)
def test_logits(tiny: Tiny, words: Path, logits: Logits, tmp_path: Path, shape: str) -> None:
    checkpoint = tiny(words, base=SHAPES[shape])
    found = logits_everywhere(checkpoint, logits, tmp_path)
    expected = logits.transformers(checkpoint)
    # ggml looks GELU up in F16 on a CPU, and that adds up over the layers.
    error = np.abs(found.pop("llama.cpp") - expected).max()
    print(f"llama.cpp's largest error: {error:.1e}")
    assert error < (0.1 if shape == "as_27b" else 0.015)
    assert_close(expected, found)


@pytest.mark.parametrize(("base", "scalar"), [(GEMMA3, 32), (AS_27B, 64)], ids=["shallow", "as_27b"])
def test_a_scale_that_llama_cpp_would_not_take_is_refused_for_gguf(
    tiny: Tiny, logits: Logits, tmp_path: Path, base: Config, scalar: int
) -> None:
    checkpoint = tiny(base=base, query_pre_attn_scalar=scalar)
    check_refused_for_gguf_only(checkpoint, logits, tmp_path, "query_pre_attn_scalar")


def test_llama_cpps_own_file(tiny: Tiny, words: Path, logits: Logits, tmp_path: Path) -> None:
    checkpoint, theirs = tiny(words, base=GEMMA3_WITH_TOWER), tmp_path / "theirs.gguf"
    llama_convert(checkpoint, theirs, "f32")
    check_their_file(theirs, checkpoint, logits, logits.transformers(checkpoint))


def test_llama_cpp_computes_a_quantized_file_as_denforge_does(
    tiny: Tiny, words: Path, logits: Logits, tmp_path: Path
) -> None:
    """It rounds activations, so it is nearer to our logits than those are to the source's, but no more."""
    checkpoint, ours = tiny(words, base=GEMMA3), tmp_path / "ours.gguf"
    denforge("quantize", checkpoint, "-o", ours, *QUICK)
    expected = logits.denforge(ours)
    rounding = np.abs(logits.denforge(checkpoint) - expected).mean()
    assert np.abs(logits.llama(ours) - expected).mean() < 0.3 * rounding


def test_transformers_loads_an_export(
    tiny: Tiny, words: Path, logits: Logits, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    """The releases' names are not those that transformers has in memory."""
    monkeypatch.setattr(exported.nvfp4, "unpack_fp4_from_uint8", exported.nvfp4.unpack_fp4_from_uint8.func)
    checkpoint, export = tiny(words, base=GEMMA3_WITH_TOWER), tmp_path / "export"
    denforge("quantize", checkpoint, "-o", export, "--format", "compressed-tensors", *QUICK)
    model, loading = AutoModelForCausalLM.from_pretrained(
        export, dtype=torch.bfloat16, attn_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    with torch.no_grad():
        # The first pass unpacks the weights.
        model(torch.zeros(1, 1).long())
    # Loading in BF16 has rounded the embedding's scale too, so the weights move to a model in F32.
    exact = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")
    exact.load_state_dict({name: model.state_dict()[name] for name in exact.state_dict()})
    assert_close(logits.of_model(exact), {"export": logits.denforge(export)})


def test_token_ids_are_sentencepieces(tiny: Tiny, words: Path, tmp_path: Path) -> None:
    ours, prompt = tmp_path / "ours.gguf", tmp_path / "prompt.txt"
    denforge("convert", tiny(words, base=GEMMA3), "-o", ours)
    assert denforge("inspect", ours)["metadata"]["tokenizer.ggml.model"] == "llama"
    source = sentencepiece.SentencePieceProcessor(str(words / "tokenizer.model"))
    for text in [EVALUATION_TEXT.read_text(), "  def f():\n\n\n       return 世界  <start_of_turn>x   "]:
        expected = [source.bos_id(), *source.encode(text)]
        assert denforge("run", ours, "-n", 0, "-p", text)["prompt_ids"] == expected
        prompt.write_bytes(text.encode())
        found = llama("llama-tokenize", "-m", ours, "--ids", "--no-escape", "--binary-file", prompt)
        assert json.loads(found) == expected
    prompt.write_text("a   b")
    assert "'   '" in llama("llama-tokenize", "-m", ours, "--binary-file", prompt)
