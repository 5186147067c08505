"""DeepSeek V4.1 against llama.cpp and its converter. transformers does not have it."""

import gguf
import numpy as np
import pytest

from conftest import VOCABULARY, assert_close, check_everywhere, check_their_file
from judges import denforge, llama, llama_convert
from make_dsv41 import DEEPSEEK41, make_dsv41

NO_ENGRAM = {key: None for key in DEEPSEEK41 if key.startswith("engram")}
SHAPES = {
    "as_released": {},
    "pairs_in_blocks": NO_ENGRAM
    | {
        "num_hidden_layers": 3,
        "compress_ratios": [2, 2, 2],
        "kv_source_layer_ids": [0, 2],
        "index_source_layer_ids": [0, 1, 2],
        "candidate_source_layer_id": 0,
        "candidate_block_size": 3,
        "num_experts_per_tok": 1,
    },
    "longer_ngrams": {
        "num_hidden_layers": 2,
        "compress_ratios": [1, 0],
        "kv_source_layer_ids": [0],
        "index_source_layer_ids": [0],
        "candidate_source_layer_id": -1,
        "engram_layer_ids": [0],
        "engram_max_ngram_size": 5,
        "engram_n_heads": 3,
        "engram_head_dim": 32,
        "rms_norm_eps": 1e-20,
    },
}


def checkpoint_of(shape, folder, tokenizer):
    return make_dsv41(folder / "tiny", DEEPSEEK41 | {"vocab_size": VOCABULARY} | SHAPES[shape], tokenizer)


@pytest.mark.parametrize("shape", SHAPES)
def test_logits(small_tokenizer, short_logits, tmp_path, shape):
    checkpoint = checkpoint_of(shape, tmp_path, small_tokenizer)
    theirs, widened = tmp_path / "theirs.gguf", tmp_path / "widened.gguf"
    llama_convert(checkpoint, theirs, "f32", splitter="gpt-2")
    # With the experts in MXFP4, llama.cpp would round their inputs.
    llama("llama-quantize", "--allow-requantize", "--pure", theirs, widened, "F32")
    expected = short_logits.llama_without_near_ties(widened)
    check_everywhere(checkpoint, short_logits, tmp_path, expected)
    check_their_file(theirs, checkpoint, short_logits, expected)


def test_the_table_is_quantized_and_llama_cpp_reads_its_rows(small_tokenizer, short_logits, tmp_path):
    checkpoint, ours = checkpoint_of("longer_ngrams", tmp_path, small_tokenizer), tmp_path / "ours.gguf"
    denforge("convert", checkpoint, "-o", ours, "--type", "f32", "--tensor-type", "per_layer=q8_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(ours).tensors}
    assert types["per_layer_token_embd.weight"] == "Q8_0"
    found = short_logits.denforge(ours)
    assert_close(short_logits.llama_without_near_ties(ours), {"ours": found})
    assert np.abs(found - short_logits.denforge(checkpoint)).max() > 0.01
