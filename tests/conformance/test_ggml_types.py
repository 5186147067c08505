"""Every ggml type, decoded to the bits that gguf-py gives, and llama-quantize's files run and verified."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from conftest import EVALUATION_TEXT, VOCABULARY
from judges import denforge, llama
from make_tiny import LLAMA, make_tiny

# Rows of 256 and 512 fit every block size.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
TESTED = "blk.0.ffn_down.weight"
PLAIN = {Type.I8: np.int8, Type.I16: np.int16, Type.I32: np.int32, Type.I64: np.int64, Type.F64: np.float64}
MIXES = ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q4_0", "Q5_1", "IQ3_S", "IQ4_NL", "IQ4_XS"]


def dequantize(blocks, kind):
    with np.errstate(all="ignore"):
        if kind in PLAIN:
            return blocks.view(PLAIN[kind]).astype(np.float32)
        return gguf.dequantize(blocks, kind)


def is_decodable(kind):
    try:
        dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def random_rows(kind, rows, columns):
    """Random valid blocks. One byte in sixteen is 0x00 or 0x80, so that zeros of both signs are common."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count, random = rows * columns // weights, np.random.default_rng(kind.value)
    blocks = random.integers(0, 256, (4 * count, size), np.uint8)
    blocks[random.random(blocks.shape) < 1 / 16] &= 0x80
    if kind == Type.NVFP4:
        blocks[:, :4] %= 0x7F
    valid = np.isfinite(dequantize(blocks, kind)).all(axis=1)
    return blocks[valid][:count].reshape(rows, -1)


def with_tensor(source, out, rows, kind):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(out, "llama")
    for key, field in reader.fields.items():
        if key.startswith(("llama.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        data, stored = (rows, kind) if tensor.name == TESTED else (tensor.data, None)
        writer.add_tensor(tensor.name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def model(tmp_path_factory, small_tokenizer):
    """A checkpoint and its F32 GGUF."""
    folder = tmp_path_factory.mktemp("types")
    checkpoint = make_tiny(folder / "tiny", LLAMA | SHAPE, small_tokenizer)
    denforge("convert", checkpoint, "-o", folder / "f32.gguf", "--type", "f32")
    return checkpoint, folder / "f32.gguf"


@pytest.mark.parametrize("kind", list(filter(is_decodable, Type)), ids=lambda kind: kind.name)
def test_random_blocks_decode_to_the_same_bits(model, tmp_path, kind):
    stored, widened = tmp_path / "stored.gguf", tmp_path / "widened.gguf"
    rows = random_rows(kind, SHAPE["hidden_size"], SHAPE["intermediate_size"])
    with_tensor(model[1], stored, rows, kind)
    denforge("convert", stored, "-o", widened, "--type", "f32")
    found = next(tensor for tensor in gguf.GGUFReader(widened).tensors if tensor.name == TESTED)
    np.testing.assert_array_equal(found.data.view(np.uint32), dequantize(rows, kind).view(np.uint32))


@pytest.mark.parametrize("kind", Type, ids=lambda kind: kind.name)
def test_every_type_has_gguf_pys_name_and_size(model, tmp_path, kind):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rows = np.zeros((SHAPE["hidden_size"], SHAPE["intermediate_size"] // weights * size), np.uint8)
    with_tensor(model[1], tmp_path / "stored.gguf", rows, kind)
    listed = denforge("inspect", tmp_path / "stored.gguf")["tensors"]
    found = next(tensor for tensor in listed if tensor["name"] == TESTED)
    assert (found["type"], found["bytes"]) == (kind.name, rows.size)


@pytest.mark.parametrize("mix", MIXES)
def test_a_file_from_llama_quantize_verifies_and_runs(model, logits, tmp_path, mix):
    (checkpoint, f32), theirs = model, tmp_path / "theirs.gguf"
    llama("llama-quantize", f32, theirs, mix)
    # Random weights lose far more than trained ones; llama.cpp's logits are the close check.
    flags = ["--text", EVALUATION_TEXT, "--ctx", 128, "--windows", 2, "--max-kld", 4]
    report = denforge("verify", theirs, "--reference", checkpoint, *flags)
    assert report["passed"] and report["kld"]["mean"] > 0
    assert denforge("run", theirs, "-p", "The", "-n", 4, "--temp", 0)["generated_ids"]
    expected = logits.llama(theirs)
    # llama.cpp rounds the activations to eight bits.
    assert (logits.denforge(theirs) - expected).std() < 0.03 * expected.std()
