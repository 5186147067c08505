"""Granite and Mixtral against transformers and llama.cpp."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from conftest import EVALUATION_TEXT, Logits, assert_close, check_everywhere, check_their_file, edit_config
from judges import denforge, download, llama_convert
from make_tiny import GRANITE, GRANITE_SHARED, GRANITEMOE, MIXTRAL

MULTIPLIERS = ["attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
SHAPES = {
    "granite": GRANITE,
    "granite_defaults": GRANITE | dict.fromkeys(MULTIPLIERS) | {"num_hidden_layers": 1},
    "granite_biases_rope": GRANITE | {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3},
    "granitemoe": GRANITEMOE | {"tie_word_embeddings": True},
    "granite_shared": GRANITE_SHARED | {"attention_bias": True},
    "mixtral": MIXTRAL,
    "mixtral_defaults": MIXTRAL
    | dict.fromkeys(["rope_theta", "rms_norm_eps", "num_local_experts", "num_experts_per_tok"]),
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, logits, tmp_path, seed, shape):
    check_everywhere(tiny(base=SHAPES[shape], seed=seed), logits, tmp_path)


@pytest.mark.parametrize("shape", ["granite", "granite_shared", "mixtral"])
def test_llama_cpps_own_file(tiny, logits, tmp_path, shape):
    checkpoint = tiny(base=SHAPES[shape])
    llama_convert(checkpoint, tmp_path / "theirs.gguf", "f32", splitter="gpt-2")
    check_their_file(tmp_path / "theirs.gguf", checkpoint, logits, logits.transformers(checkpoint))


@pytest.mark.parametrize("shape", ["granite_shared", "mixtral"])
def test_the_names_that_transformers_has_in_memory(tiny, logits, tmp_path, shape):
    checkpoint = tiny(base=SHAPES[shape])
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    model.save_pretrained(tmp_path / "saved", save_original_format=False)
    assert_close(logits.transformers(checkpoint), {"saved": logits.denforge(tmp_path / "saved")})


@pytest.mark.parametrize("shape", ["granite", "granite_shared"])
def test_calibration_treats_a_residual_multiplier_as_if_it_were_in_the_weights(tiny, logits, tmp_path, shape):
    """A power of two changes no rounding, so the two files must compute the same."""
    checkpoint = tiny(base=SHAPES[shape], residual_multiplier=0.25, attention_bias=False, num_hidden_layers=2)

    def quantized():
        denforge("quantize", checkpoint, "-o", tmp_path / "a.gguf", "--calib-tokens", 2048, "--force")
        return logits.denforge(tmp_path / "a.gguf")

    scaled = quantized()
    tensors = load_file(checkpoint / "model.safetensors")
    joining = ("o_proj.weight", "down_proj.weight", "output_linear.weight")
    folded = {name: tensor / (4 if name.endswith(joining) else 1) for name, tensor in tensors.items()}
    save_file(folded, checkpoint / "model.safetensors")
    edit_config(checkpoint, residual_multiplier=1.0)
    np.testing.assert_array_equal(quantized(), scaled)


def test_the_released_weights(tmp_path):
    checkpoint, file = download("ibm-granite/granite-3.1-1b-a400m-instruct"), tmp_path / "ours.gguf"
    ids = AutoTokenizer.from_pretrained(checkpoint).encode(EVALUATION_TEXT.read_text()[:2000])
    logits = Logits(tmp_path, ids[:128], 128)
    denforge("convert", checkpoint, "-o", file, "--type", "f32")
    found = {"checkpoint": logits.denforge(checkpoint), "llama.cpp": logits.llama(file)}
    file.unlink()
    assert_close(logits.transformers(checkpoint), found)
