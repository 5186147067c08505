"""The types under 4.25 bits, and mixes by llama.cpp's names, as gguf-py and llama.cpp judge them."""

import re

import gguf
import numpy as np
import pytest

from conftest import EVALUATION_TEXT, VOCABULARY
from judges import ORACLES, denforge, llama, llama_kld, llama_store_logits, run
from make_tiny import LLAMA, MIXTRAL, QWEN3MOE, make_tiny

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
TYPES = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K", "Q4_0", "MXFP4"]
NAMES = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "Q2_K", "IQ3_XXS", "IQ3_XS", "Q3_K_S", "IQ3_S"]
NAMES += ["IQ3_M", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M"]
GATE = ["--text", EVALUATION_TEXT, "--ctx", 256, "--windows", 4, "--activations", "int8", "--max-kld", 9]


@pytest.fixture(scope="module")
def model(tmp_path_factory, small_tokenizer):
    """A checkpoint, and llama.cpp's logits for it."""
    folder = tmp_path_factory.mktemp("low_bits")
    checkpoint = make_tiny(folder / "tiny", LLAMA | SHAPE, small_tokenizer)
    denforge("convert", checkpoint, "-o", folder / "f32.gguf", "--type", "f32")
    llama_store_logits(folder / "f32.gguf", EVALUATION_TEXT, folder / "logits", "-c", 256, "--chunks", 4)
    return checkpoint, folder / "logits"


@pytest.mark.parametrize("kind", TYPES)
def test_gguf_py_reads_our_values_and_llama_cpp_our_kld(model, tmp_path, kind):
    (checkpoint, stored), ours, widened = model, tmp_path / "ours.gguf", tmp_path / "widened.gguf"
    klds = []
    for flags in (["--method", "fast"], ["--calib-tokens", 4096]):
        report = denforge(
            "quantize", checkpoint, "-o", ours, "--force", "--type", kind, "--pure", *flags, *GATE
        )
        klds.append(llama_kld(ours, stored, "-c", 256))
        assert report["kld"]["mean"] == pytest.approx(klds[-1], rel=0.1)
    assert klds[1] < klds[0]

    denforge("convert", ours, "-o", widened, "--type", "f32")
    expected = {tensor.name: tensor.data for tensor in gguf.GGUFReader(widened).tensors}
    packed = [tensor for tensor in gguf.GGUFReader(ours).tensors if tensor.tensor_type.name == kind]
    assert len(packed) == 7
    for tensor in packed:
        found = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(found.view(np.uint32), expected[tensor.name].view(np.uint32))


@pytest.mark.parametrize(
    "changes",
    [
        {"num_key_value_heads": 1},
        {"tie_word_embeddings": True, "intermediate_size": 320},
        {"base": MIXTRAL, "num_local_experts": 8, "intermediate_size": 256},
        {"base": QWEN3MOE, "num_experts": 4, "moe_intermediate_size": 256},
    ],
    ids=["dense", "tied", "mixtral", "moe"],
)
def test_a_named_mix_has_the_size_of_llama_quantizes(tiny, tmp_path, changes):
    checkpoint, source = tiny(**SHAPE | {"num_hidden_layers": 8} | changes), tmp_path / "f16.gguf"
    converted = denforge("convert", checkpoint, "-o", source, "--type", "f16", "--no-verify")
    matrix = tmp_path / "imatrix.gguf"
    llama(
        "llama-imatrix", "-m", source, "-f", EVALUATION_TEXT, "-o", matrix, "-c", 64, "--chunks", 1, "-t", 1
    )
    header = converted["bytes"] - sum(tensor.n_bytes for tensor in gguf.GGUFReader(source).tensors)
    plans = denforge("quantize", source, "-o", tmp_path / "out", "--type", ",".join(NAMES), "--dry-run")[
        "plans"
    ]
    for name, plan in zip(NAMES, plans, strict=True):
        log = run(ORACLES / "build/bin/llama-quantize", "--dry-run", "--imatrix", matrix, source, name).stderr
        theirs = header + float(re.search(r"quant size\s+=\s+(\S+) MiB", log)[1]) * 2**20
        assert plan["label"] == name and plan["bytes"] == pytest.approx(theirs, rel=0.025), name
