"""`--den-compat` files, read by `den_reader` and judged by gguf-py, llama.cpp and transformers."""

import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from conftest import VOCABULARY, Logits, assert_close
from den_reader import Den, Floats, decode_tiles
from judges import denforge
from make_tiny import FULL, LINEAR, QWEN35, QWEN35MOE, Config, make_tiny

# Rows of 256 and 512 fill tiles; the delta net's output, with 192, does not.
WIDE: Config = {"vocab_size": VOCABULARY, "hidden_size": 256, "layer_types": [LINEAR, FULL] * 2}
SHAPES = {
    "dense": QWEN35 | WIDE | {"intermediate_size": 512, "tie_word_embeddings": True},
    "experts": QWEN35MOE | WIDE | {"moe_intermediate_size": 256, "num_experts": 4},
}


@pytest.fixture(scope="module", params=SHAPES)
def checkpoint(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory, small_tokenizer: Path
) -> Path:
    return make_tiny(tmp_path_factory.mktemp(request.param), SHAPES[request.param], small_tokenizer)


@pytest.fixture
def short(tmp_path: Path) -> Logits:
    return Logits(tmp_path, np.random.default_rng(0).integers(0, VOCABULARY, 100), 100)


def as_gguf(path: Path) -> Path:
    """What Den's loader hands its engine: the slots' tensors under the companion's keys."""
    companion, out = gguf.GGUFReader(path.with_suffix(".vocab.gguf")), path.with_suffix(".read.gguf")
    assert not companion.tensors
    writer = gguf.GGUFWriter(out, companion.fields["general.architecture"].contents())
    for key, field in companion.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for name, values in Den(path).tensors.items():
        writer.add_tensor(name, values)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return out


def values_of(path: Path) -> dict[str, Floats]:
    """A GGUF's tensors by gguf-py, with their scales applied, the experts fused and no draft block."""
    stored = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for tensor in gguf.GGUFReader(path).tensors
    }
    values = {name: tensor for name, tensor in stored.items() if not name.startswith("blk.4.")}
    for name in [name for name in values if name.endswith(".scale")]:
        scales, weight = values.pop(name), name.replace(".scale", ".weight")
        values[weight] = values[weight] * (scales[:, None, None] if "_exps" in name else scales)
    for name in [name for name in values if "_gate_exps" in name]:
        halves = [values.pop(name), values.pop(name.replace("_gate_", "_up_"))]
        values[name.replace("_gate_", "_gate_up_")] = np.concatenate(halves, axis=1)
    return values


def test_the_reader_decodes_the_notes_worked_example() -> None:
    nibbles = bytes.fromhex("8091a2b3c4d5e6f7170f").ljust(128, b"\0")
    tile = b"\x40\x2c".ljust(16, b"\0") + nibbles + bytes.fromhex("00000000100000000000803e00000000")
    rising = [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3]
    expected = [*rising, *(-value for value in rising), 0.5625, -0.5625, *[0] * 6, 0.046875, *[0] * 231]
    assert decode_tiles(tile).tolist() == expected


def test_an_unrounded_file_computes_what_transformers_does(
    checkpoint: Path, short: Logits, tmp_path: Path
) -> None:
    den = tmp_path / "model.den"
    denforge("convert", checkpoint, "-o", den, "--den-compat")
    assert_close(
        short.transformers(checkpoint), {"ours": short.denforge(den), "reader": short.llama(as_gguf(den))}
    )

    header, sparse = Den(den).header, checkpoint.name.startswith("experts")
    expected = {
        **{"arch": 1 + sparse, "flags": 0, "n_layers": 4, "n_heads": 4, "n_kv_heads": 2, "hidden_size": 256},
        **{"ffn_size": 192 if sparse else 512, "vocab_size": VOCABULARY, "max_seq_len": 65536, "n_rot": 16},
        **{"n_experts": 4 * sparse, "n_experts_used": 2 * sparse, "rope_theta": 1e7, "mtp_layer_count": 0},
        **{"ssm_state_size": 32, "ssm_conv_kernel": 4, "ssm_inner_size": 192, "ssm_group_count": 2},
        **{"ssm_time_step_rank": 6, "full_attention_interval": 2, "rms_norm_eps": np.float32(1e-6)},
    }
    assert {field: header[field] for field in expected} == expected


def test_the_reader_recovers_every_tensor(checkpoint: Path, short: Logits, tmp_path: Path) -> None:
    den, twin, plan, again = (
        tmp_path / name for name in ("model.den", "twin.gguf", "plan.json", "again.den")
    )
    quantize = ["quantize", checkpoint, "--calib-tokens", 512, "--windows", 1, "--ctx", 128, "--max-kld", 2]
    report = denforge(*quantize, "-o", den, "--den-compat", "--save-plan", plan)
    assert report["passed"] and report["kld"]["mean"] > 1e-3
    denforge(*quantize, "-o", twin, "--plan", plan)
    read, expected = Den(den), values_of(twin)
    assert read.tensors.keys() == expected.keys()
    for name, values in expected.items():
        # The three factors are multiplied in another order.
        np.testing.assert_allclose(read.tensors[name], values, rtol=2e-7, err_msg=name)
    # Den's prefill would lose the tensor scale of the others.
    for name, kind in read.types.items():
        if "ffn_" in name and "inp" not in name:
            assert kind == ("BF16" if "_shexp" in name or "ffn_down." in name else "NVFP4"), name
    assert read.types["blk.0.ssm_out.weight"] == read.types["token_embd.weight"] == "BF16"
    assert_close(short.llama(as_gguf(den)), {"ours": short.denforge(den)})

    denforge("convert", twin, "-o", again, "--den-compat", "--no-verify")
    assert again.read_bytes() == den.read_bytes()
    denforge("convert", den, "-o", tmp_path / "back.gguf")
    back = {
        tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "back.gguf").tensors
    }
    assert back == {
        tensor.name: tensor.tensor_type.name
        for tensor in gguf.GGUFReader(twin).tensors
        if "blk.4." not in tensor.name
    }
    np.testing.assert_array_equal(short.llama(tmp_path / "back.gguf"), short.llama(twin))


def test_a_header_as_dens_own_writers_fill_it(checkpoint: Path, short: Logits, tmp_path: Path) -> None:
    """They give some fields another meaning, and may fill a slot that the loader skips."""
    den = tmp_path / "model.den"
    denforge("convert", checkpoint, "-o", den, "--den-compat")
    expected, data = short.denforge(den), bytearray(den.read_bytes())
    count, end = Den(den).header["tensor_count"], Den(den).header["total_data_size"]
    for offset, value in {8: 3, 32: 1024, 44: 128, 72: 64, 80: 2, 88: 1, 104: count + 1}.items():
        struct.pack_into("<I", data, offset, value)
    struct.pack_into("<4I4q3Q", data, 4096 + 128 * count, 3 + 18, 3, 1, 0, 6, 0, 0, 0, 6, end, 24)
    den.write_bytes(data + bytes(24))
    den.with_suffix(".vocab.gguf").unlink()
    np.testing.assert_array_equal(short.denforge(den), expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"layer_types": [LINEAR, FULL, FULL, LINEAR]}, "one interval"),
        ({"linear_value_head_dim": 16}, "as would Den"),
    ],
)
def test_what_den_would_get_wrong_is_refused(
    small_tokenizer: Path, tmp_path: Path, changes: Config, reason: str
) -> None:
    checkpoint = make_tiny(tmp_path / "tiny", QWEN35 | {"vocab_size": VOCABULARY} | changes, small_tokenizer)
    with pytest.raises(RuntimeError, match=f"(?s)exited with 2.*{reason}"):
        denforge("convert", checkpoint, "-o", tmp_path / "model.den", "--den-compat")
