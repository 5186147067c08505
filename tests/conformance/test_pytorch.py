"""Files from the real torch.save give what the same weights give as safetensors."""

import collections
import fractions
import json
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from judges import denforge

FILE = "pytorch_model.bin"


def take_weights(checkpoint):
    weights = {name: tensor.clone() for name, tensor in load_file(checkpoint / "model.safetensors").items()}
    (checkpoint / "model.safetensors").unlink()
    return weights


def as_slices_of_one_storage(weights, folder):
    parts = torch.cat([tensor.flatten() for tensor in weights.values()]).split(
        [tensor.numel() for tensor in weights.values()]
    )
    views = {name: part.view(weights[name].shape) for name, part in zip(weights, parts, strict=True)}
    torch.save(views, folder / FILE)


def as_strided_views(weights, folder):
    def scattered(tensor):
        return tensor.T.contiguous().T if tensor.ndim == 2 else tensor.repeat_interleave(3)[1::3]

    torch.save({name: scattered(tensor) for name, tensor in weights.items()}, folder / FILE)


def as_parameters_in_the_newest_protocol(weights, folder):
    parameters = collections.OrderedDict((name, torch.nn.Parameter(data)) for name, data in weights.items())
    torch.save(parameters, folder / FILE, pickle_protocol=5)


def as_shards(weights, folder):
    files = {name: f"pytorch_model-{index % 3}.bin" for index, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / f"{FILE}.index.json").write_text(json.dumps({"weight_map": files}))


def repack(path, compression):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


def as_zip64(weights, folder):
    torch.save(weights, folder / FILE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 1000)
        repack(folder / FILE, zipfile.ZIP_STORED)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_state_dict_with_a_tied_head(tiny, logits, dtype):
    checkpoint = tiny(dtype=dtype, tie_word_embeddings=True, attention_bias=True)
    expected = logits.denforge(checkpoint)
    state = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=getattr(torch, dtype)).state_dict()
    assert state["lm_head.weight"].data_ptr() == state["model.embed_tokens.weight"].data_ptr()
    torch.save(state, checkpoint / FILE)
    (checkpoint / "model.safetensors").unlink()
    np.testing.assert_array_equal(logits.denforge(checkpoint), expected)


@pytest.mark.parametrize(
    "save",
    [as_slices_of_one_storage, as_strided_views, as_parameters_in_the_newest_protocol, as_shards, as_zip64],
)
def test_any_layout_converts_to_the_same_file(tiny, tmp_path, save):
    checkpoint, expected, found = tiny(), tmp_path / "expected.gguf", tmp_path / "found.gguf"
    denforge("convert", checkpoint, "-o", expected)
    save(take_weights(checkpoint), checkpoint)
    denforge("convert", checkpoint, "-o", found)
    assert found.read_bytes() == expected.read_bytes()


def test_other_files_are_refused_with_the_reason_unless_safetensors_lie_beside_them(tiny):
    checkpoint = tiny()
    (checkpoint / FILE).write_text("never read")
    denforge("inspect", checkpoint)
    weights = take_weights(checkpoint)

    def refused(reason):
        with pytest.raises(RuntimeError, match=rf"(?s)exited with 2.*{FILE}.*{reason}"):
            denforge("inspect", checkpoint)

    torch.save(weights, checkpoint / FILE, _use_new_zipfile_serialization=False)
    refused("legacy format")
    torch.save(weights | {"extra": fractions.Fraction(1, 3)}, checkpoint / FILE)
    refused("fractions.Fraction")
    torch.save({"state_dict": weights, "step": 1}, checkpoint / FILE)
    refused("no tensors")
    torch.save(weights, checkpoint / FILE)
    (checkpoint / FILE).write_bytes((checkpoint / FILE).read_bytes().replace(b"layers.0", b"layers.1"))
    refused("checksum mismatch")
    torch.save(weights, checkpoint / FILE)
    repack(checkpoint / FILE, zipfile.ZIP_DEFLATED)
    refused("compressed")
