"""Llama's F32 logits against transformers, from denforge and from llama.cpp reading denforge's files."""

import pytest
from tokenizers import Tokenizer

from conftest import EVALUATION_TEXT, Logits, check_everywhere, check_their_file
from judges import llama_convert

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
SHAPES = {
    "grouped": {},
    "biases_tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "defaults_f16": {
        "num_key_value_heads": None,
        "head_dim": None,
        "rope_theta": None,
        "dtype": "float16",
    },
    "ragged_one_kv_head": {
        "hidden_size": 90,
        "intermediate_size": 203,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "head_dim": 80,
        "dtype": "float32",
    },
    "linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama3": {"rope_scaling": LLAMA3},
    "llama3_new_spelling": {"rope_theta": None, "rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
    "yarn": {"rope_scaling": YARN},
    "yarn_attention_factor": {"rope_scaling": YARN | {"attention_factor": 1.3}},
    "yarn_own_ramp": {
        "rope_scaling": YARN
        | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
    },
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_tiny_llamas(tiny, logits, tmp_path, seed, shape):
    check_everywhere(tiny(seed=seed, **SHAPES[shape]), logits, tmp_path)


def test_smollm2(smol, tmp_path):
    ids = Tokenizer.from_file(str(smol / "tokenizer.json")).encode(EVALUATION_TEXT.read_text()).ids
    check_everywhere(smol, Logits(tmp_path, ids[:600], 512), tmp_path)


def test_a_file_from_llama_cpps_converter(known_tokenizer, tiny, logits, tmp_path):
    checkpoint = tiny(known_tokenizer, vocab_size=49152, attention_bias=True, rope_scaling=LLAMA3)
    llama_convert(checkpoint, tmp_path / "theirs.gguf", "f32")
    check_their_file(tmp_path / "theirs.gguf", checkpoint, logits, logits.transformers(checkpoint))
