"""Files from llama.cpp's tools: every sound one passes, and damage does not. benchmark_gate.py does more."""

import shutil

import gguf
import numpy as np
import pytest

from conftest import VOCABULARY
from damage import KINDS, damaged_copy
from foreign import TYPES, Publisher, imatrix_choices, is_judged_sound
from judges import llama, verdict
from make_tiny import LLAMA, make_tiny

QUICK = ["--ctx", 128, "--windows", 2]


@pytest.fixture(scope="module")
def wide(small_tokenizer, tmp_path_factory):
    """Its rows fit every type, where SmolLM2's make most of them fall back."""
    folder = tmp_path_factory.mktemp("wide")
    config = LLAMA | {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 512}
    config["num_hidden_layers"] = 2
    return Publisher(make_tiny(folder / "tiny", config, small_tokenizer), folder, splitter="gpt-2")


@pytest.fixture(scope="module")
def trained(smol, tmp_path_factory):
    return Publisher(smol, tmp_path_factory.mktemp("trained"))


@pytest.mark.parametrize("kind", TYPES)
def test_every_type_passes_or_is_blamed_for_being_too_coarse(wide, kind):
    for imatrix in imatrix_choices(kind):
        report = verdict(wide.quantized(kind, imatrix), wide.checkpoint, *QUICK)
        assert is_judged_sound(report), report


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_K_M", "Q3_K_M"])
@pytest.mark.parametrize("spread", [1.1, 2.0])
def test_folded_channel_scales_pass(wide, kind, spread):
    report = verdict(wide.quantized(kind, fold=spread), wide.checkpoint, *QUICK)
    assert is_judged_sound(report), report


def test_on_trained_weights_a_sound_file_passes_and_a_ruinous_type_is_blamed(trained):
    assert verdict(trained.quantized("Q4_K_M"), trained.checkpoint, *QUICK)["passed"]
    [failure] = verdict(trained.quantized("Q2_0"), trained.checkpoint, *QUICK)["failures"]
    assert failure["subject"] == "types" and "too coarse" in failure["problem"]


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
def test_on_trained_weights_damage_fails_and_is_named(trained, tmp_path, seed, kind):
    changed = damaged_copy(trained.quantized("Q4_K_M"), tmp_path / "damaged.gguf", kind, seed)
    report = verdict(tmp_path / "damaged.gguf", trained.checkpoint, "--ctx", 64, "--windows", 1)
    subjects = {failure["subject"] for failure in report["failures"]}
    assert subjects and subjects != {"types"} and subjects >= set(changed), report


@pytest.mark.parametrize("kind", ["IQ3_XXS", "IQ2_XXS", "IQ3_S", "Q2_K"])
def test_columns_that_an_importance_matrix_neglects_or_serves_are_no_damage(wide, tmp_path, kind):
    """An expert that saw one token has such importances, and so has a layer with a massive activation."""
    imatrix = shutil.copyfile(wide.imatrix(), tmp_path / "imatrix.gguf")
    reader = gguf.GGUFReader(imatrix, "r+")
    random = np.random.default_rng(0)
    for tensor in reader.tensors:
        if tensor.name.endswith("in_sum2"):
            tensor.data[:] = random.normal(size=tensor.data.shape) ** 2
            tensor.data[..., 40] = 1e5
    reader.data.flush()
    llama("llama-quantize", "--imatrix", imatrix, wide.unquantized(), tmp_path / "a.gguf", kind)
    report = verdict(tmp_path / "a.gguf", wide.checkpoint, *QUICK, "--max-kld", 1e9)
    # These importances are made up, so a row's real outputs need not bear them out.
    assert all("no error compensation" in failure["problem"] for failure in report["failures"]), report
