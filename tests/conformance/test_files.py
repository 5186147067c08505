"""Every type that denforge writes, as llama.cpp and gguf-py see it."""

import struct

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from conftest import EVALUATION_TEXT, TRAINING_TEXT
from judges import denforge, llama, llama_kld, llama_nvfp4, llama_store_logits

QUICK = ["--ctx", 128, "--windows", 8]
INTEGER_TYPES = ["q4_k", "q5_k", "q6_k", "q5_0", "iq4_nl", "iq4_xs"]
RECIPES = {
    "f32": ["--type", "f32"],
    "f16": ["--type", "f16"],
    "bf16": ["--type", "bf16"],
    "q8_0": ["--type", "q8_0"],
    "nvfp4_fast": ["--method", "fast"],
    "nvfp4_best": ["--calib-tokens", 4096],
    "nvfp4_everywhere": ["--calib-tokens", 4096, "--tensor-type", ".=nvfp4"],
    "mix": ["--calib-tokens", 4096, "--bits", 6.2],
} | {kind: ["--calib-tokens", 4096, "--type", kind] for kind in INTEGER_TYPES}
# Rows of 256, as the K types need.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}


def dequantized(path):
    tensors = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for tensor in gguf.GGUFReader(path).tensors
    }
    return {
        name: values * tensors.get(name.replace(".weight", ".scale"), np.float32(1))
        if name.endswith(".weight")
        else values
        for name, values in tensors.items()
        if not name.endswith(".scale")
    }


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_llama_cpp_computes_what_denforge_does(tiny, logits, tmp_path, recipe, tied):
    ours = tmp_path / "ours.gguf"
    checkpoint = tiny(attention_bias=True, tie_word_embeddings=tied, **WIDE)
    denforge("quantize", checkpoint, "-o", ours, *RECIPES[recipe], *QUICK)
    expected = logits.llama(ours)
    error = logits.denforge(ours, "--activations", "int8") - expected
    # llama.cpp rounds activations for 16-bit weights too, and int8 roundings flip on tiny differences.
    # For blocks of 256 it rounds them 256 at a time, where denforge keeps to 32.
    share = 0.03 if recipe in ("mix", "q4_k", "q5_k", "q6_k", "iq4_xs") else 0.02
    assert error.std() < share * expected.std()
    completion = llama("llama-completion", "-m", ours, "-p", "The", "-n", 32, "-c", 64, "--ignore-eos")
    assert completion.strip() != "The"


@pytest.mark.parametrize("recipe", RECIPES)
def test_gguf_py_decodes_the_same_bits(tiny, tmp_path, recipe):
    ours, widened = tmp_path / "ours.gguf", tmp_path / "widened.gguf"
    denforge("quantize", tiny(**WIDE), "-o", ours, *RECIPES[recipe], "--no-verify")
    denforge("convert", ours, "-o", widened, "--type", "f32")
    theirs, found = dequantized(ours), dequantized(widened)
    assert list(theirs) == list(found)
    for name, values in theirs.items():
        np.testing.assert_array_equal(found[name], values, name)


@pytest.mark.parametrize("kind", INTEGER_TYPES)
def test_data_free_weights_are_as_close_as_llama_cpps(tiny, tmp_path, kind):
    f32, ours, theirs = (tmp_path / f"{name}.gguf" for name in ("f32", "ours", "theirs"))
    denforge("convert", tiny(**WIDE), "-o", f32, "--type", "f32")
    denforge("convert", f32, "-o", ours, "--type", kind, "--no-verify")
    llama("llama-quantize", "--pure", f32, theirs, kind)
    name = "blk.1.ffn_up.weight"
    assert {t.tensor_type.name for t in gguf.GGUFReader(ours).tensors if t.name == name} == {kind.upper()}
    errors = [(dequantized(path)[name] - dequantized(f32)[name]).std() for path in (ours, theirs)]
    print(f"{kind}: {errors[0] / errors[1]:.3f} of llama.cpp's error")
    assert errors[0] < 1.01 * errors[1]


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_an_importance_matrix_guides_the_rounding(tiny, tmp_path, form):
    checkpoint, f32, matrix = tiny(), tmp_path / "f32.gguf", tmp_path / f"matrix.{form}"
    tensors = load_file(checkpoint / "model.safetensors")
    for name in (name for name in tensors if "layernorm" in name):
        tensors[name] *= torch.where(torch.arange(128) % 16 == 0, 3.5, 0.3)
    save_file(tensors, checkpoint / "model.safetensors")
    denforge("convert", checkpoint, "-o", f32, "--type", "f32")
    flags = ["-f", TRAINING_TEXT, "--output-format", form, "--chunks", 4]
    llama("llama-imatrix", "-m", f32, "-o", matrix, *flags)
    quantize = ["quantize", checkpoint, "-o", tmp_path / "ours.gguf", "--force", *QUICK]
    guided, plain = (
        denforge(*quantize, *flags)["kld"]["mean"] for flags in (["--calib", matrix], ["--method", "fast"])
    )
    assert guided < 0.8 * plain
    with pytest.raises(RuntimeError, match=r"(?s)exited with 2.*made for this model"):
        denforge("quantize", tiny(**WIDE), "-o", tmp_path / "other.gguf", "--calib", matrix)


def test_llama_cpps_own_nvfp4_passes_and_survives_a_trip_through_den(tiny, tmp_path):
    checkpoint, f32, theirs = tiny(), tmp_path / "f32.gguf", tmp_path / "theirs.gguf"
    denforge("convert", checkpoint, "-o", f32, "--type", "f32")
    llama_nvfp4(f32, theirs)
    assert denforge("verify", theirs, "--reference", checkpoint, *QUICK)["passed"]
    denforge("convert", theirs, "-o", tmp_path / "trip.den")
    denforge("convert", tmp_path / "trip.den", "-o", tmp_path / "back.gguf")

    def contents(path):
        reader = gguf.GGUFReader(path)
        fields = [(key, field.types, field.contents()) for key, field in reader.fields.items()]
        tensors = [(t.name, t.tensor_type, list(t.shape), t.data.tobytes()) for t in reader.tensors]
        return [field for field in fields if field[0] != "denforge.checksums"], tensors

    assert contents(tmp_path / "back.gguf") == contents(theirs)


def test_den_tiles_hold_the_ggufs_values_in_upstreams_slots(tiny, tmp_path):
    """Reads the header, index and tiles as upstream's loader does, with no use of the extension."""
    ours, den = tmp_path / "ours.gguf", tmp_path / "ours.den"
    denforge("quantize", tiny(intermediate_size=320), "-o", ours, "--method", "fast", "--no-verify")
    denforge("convert", ours, "-o", den)
    file, expected = den.read_bytes(), dequantized(ours)
    assert struct.unpack_from("<2I8x4I", file) == (0x4E454400, 0x50000, 3, 4, 2, 128)
    count, index, data = struct.unpack_from("<2IQ", file, 104)
    entries = {e[0]: e[1:] for e in struct.iter_unpack("<4I4q3Q56x", file[index : index + 128 * count])}
    assert count == len(entries) == len(expected)

    elements = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
    for slot, name in [(3 + 1, "blk.0.attn_q.weight"), (3 + 64 + 10, "blk.2.ffn_down.weight")]:
        tier, rank, _, rows, columns, _, _, _, offset, size = entries[slot]
        tiles = np.frombuffer(file, np.uint8, size, data + offset).reshape(-1, 160)
        assert (tier, rank) == (1, 2) and (tiles[:, 148] == 0x10).all()
        exponent, mantissa = tiles[:, :16].astype(int) >> 3, tiles[:, :16] & 7
        scales = np.where(exponent == 0, mantissa / 512, (8 + mantissa) * 2.0 ** (exponent - 10))
        nibbles = tiles[:, 16:144].reshape(-1, 16, 8)
        values = elements[np.concatenate([nibbles & 15, nibbles >> 4], axis=2)] * scales[..., None]
        values = (values * tiles[:, 152:156].copy().view("<f4")[..., None]).reshape(rows, -1)
        np.testing.assert_allclose(values[:, :columns], expected[name], rtol=1e-6)
        assert not values[:, columns:].any()


def test_verify_agrees_with_llama_perplexity_on_real_weights(smol, tmp_path):
    f32, ours, stored = tmp_path / "f32.gguf", tmp_path / "ours.gguf", tmp_path / "logits"
    denforge("convert", smol, "-o", f32, "--type", "f32")
    flags = ["--text", EVALUATION_TEXT, "--ctx", 256, "--windows", 6, "--activations", "int8"]
    report = denforge("quantize", smol, "-o", ours, "--calib-tokens", 2048, *flags)
    llama_store_logits(f32, EVALUATION_TEXT, stored, "-c", 256, "--chunks", 6)
    assert report["kld"]["mean"] == pytest.approx(llama_kld(ours, stored, "-c", 256), rel=0.1)
    question = ["--chat", "-p", "What is the capital of France?", "--temp", 0, "-n", 20]
    assert "Paris" in denforge("run", ours, *question)["text"]
