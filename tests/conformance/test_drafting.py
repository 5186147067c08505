"""Draft heads against llama.cpp. transformers has none."""

from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt
import pytest
import torch
from safetensors.torch import load_file, save_file

from conftest import VOCABULARY, Logits, assert_close, edit_config
from families import GLM4, GLM5_NEXT, GLM_FLASH, GLM_SHARED, QWEN3_NEXT, QWEN4
from judges import denforge, llama, llama_convert
from make_dsv4 import DEEPSEEK4, make_dsv4
from make_tiny import (
    COHERE2MOE,
    DEEPSEEK3,
    DEEPSEEK32,
    FULL,
    LINEAR,
    QWEN35,
    QWEN35MOE,
    Config,
    draw,
    make_tiny,
)

Floats = npt.NDArray[np.float32]
DEPTH = 3


def add_tensors(checkpoint: Path, extra: dict[str, torch.Tensor]) -> None:
    file = checkpoint / "model.safetensors"
    save_file(load_file(file) | {name: tensor.clone() for name, tensor in extra.items()}, file)


def favour_few_tokens(checkpoint: Path, head: str) -> None:
    """A random head then often guesses right."""
    rows = load_file(checkpoint / "model.safetensors")[head]
    rows /= 2
    rows[100:104] *= 32
    add_tensors(checkpoint, {head: rows})


def cohere2moe(out: Path, tokenizer: Path, changes: Config, own: list[str]) -> Path:
    config = COHERE2MOE | {"vocab_size": VOCABULARY, "tie_word_embeddings": False} | changes
    tensors = load_file(make_tiny(out, config, tokenizer) / "model.safetensors")
    shapes = {
        name[15:]: tuple(tensor.shape)
        for name, tensor in tensors.items()
        if name.startswith("model.layers.4.")
    }
    stems = {"eh_proj": (128, 256), "enorm": (128,), "hnorm": (128,)}
    stems |= {stem: (128,) if stem.endswith("norm") else (config["vocab_size"], 128) for stem in own}
    shapes |= {f"{stem}.weight": shape for stem, shape in stems.items()}
    add_tensors(out, {f"model.layers.5.{name}": draw(name, shape, config) for name, shape in shapes.items()})
    edit_config(out, num_nextn_predict_layers=1)
    favour_few_tokens(out, "lm_head.weight")
    if "shared_head.head" in own:
        head = load_file(out / "model.safetensors")["lm_head.weight"]
        add_tensors(out, {"model.layers.5.shared_head.head.weight": head.flip(1)})
    return out


def chained(model: Path, head: Path, logits: Logits, depth: int) -> Floats:
    """llama.cpp's logits for each token but the first, and for each guess that is made from there."""
    llama("llama_draft", model, head, logits.tokens, depth, logits.out)
    return np.fromfile(logits.out, np.float32).reshape(len(logits.ids) - 1, depth, -1)


def ours(source: Path, logits: Logits) -> Floats:
    denforge("logits", source, "--tokens", logits.tokens, "-o", logits.out, "--draft-head", "--force")
    return np.fromfile(logits.out, np.float32).reshape(len(logits.ids) - 1, -1)


def check_head(checkpoint: Path, folder: Path, judged: Path | None = None) -> int:
    """llama.cpp runs the head in `judged`, or else in our GGUF, over a text that we draft.

    Returns the most right guesses in one round.
    """
    file, den = folder / "ours.gguf", folder / "ours.den"
    denforge("convert", checkpoint, "-o", file, "--type", "f32")
    denforge("convert", checkpoint, "-o", den)
    run = denforge("run", file, "-p", "The first few words", "-n", 100, "--temp", 2, "--draft", DEPTH)
    text = run["prompt_ids"] + run["generated_ids"]
    logits = Logits(folder, text, len(text))
    expected = chained(file, judged or file, logits, DEPTH)
    assert_close(expected[:, 0], {source.name: ours(source, logits) for source in (checkpoint, file, den)})

    # Later guesses have no logits of their own in any output, but they decide the tally.
    last, rounds, accepted, deepest = len(run["prompt_ids"]), 0, 0, 0
    while last < len(text) - 1:
        kept, confidence = 0, 1.0
        for row in expected[last - 1, : len(text) - last - 2]:
            if confidence < 0.5 or row.argmax() != text[last + 1 + kept]:
                break
            kept, confidence = kept + 1, confidence / np.exp(row - row.max()).sum()
        last, rounds, accepted, deepest = last + kept + 1, rounds + 1, accepted + kept, max(deepest, kept)
    assert (run["draft"]["rounds"], run["draft"]["accepted"]) == (rounds, accepted)
    return deepest


@pytest.mark.parametrize(
    ("changes", "own"),
    [
        ({}, []),
        (
            {"num_shared_experts": 1, "rms_norm_eps": None},
            ["embed_tokens", "shared_head.head", "shared_head.norm"],
        ),
    ],
)
def test_cohere2moe(small_tokenizer: Path, tmp_path: Path, changes: Config, own: list[str]) -> None:
    assert check_head(cohere2moe(tmp_path / "tiny", small_tokenizer, changes, own), tmp_path) > 1


@pytest.mark.parametrize(
    "base",
    [
        QWEN35,
        QWEN35MOE | {"layer_types": [LINEAR, FULL, FULL, LINEAR]},
        QWEN3_NEXT,
        QWEN4,
    ],
)
def test_qwen(small_tokenizer: Path, tmp_path: Path, base: Config) -> None:
    checkpoint = make_tiny(
        tmp_path / "tiny", base | {"vocab_size": VOCABULARY}, small_tokenizer, int(base is QWEN4)
    )
    favour_few_tokens(checkpoint, "lm_head.weight")
    assert check_head(checkpoint, tmp_path) > 1


@pytest.mark.parametrize(
    "base",
    [
        DEEPSEEK3,
        DEEPSEEK32 | {"index_topk": 256},
        GLM4,
        GLM_FLASH,
        GLM_SHARED | {"index_topk": 256},
        GLM5_NEXT | {"index_topk": 256},
    ],
)
def test_a_draft_that_follows_the_layers(small_tokenizer: Path, tmp_path: Path, base: Config) -> None:
    config = base | {"vocab_size": VOCABULARY, "num_nextn_predict_layers": 1}
    # With these seeds, some guess is right.
    seed = int(base is GLM_FLASH or base["model_type"] == GLM_SHARED["model_type"])
    checkpoint = make_tiny(tmp_path / "tiny", config, small_tokenizer, seed)
    favour_few_tokens(checkpoint, "lm_head.weight")
    tensors = load_file(checkpoint / "model.safetensors")
    own_head = next(name for name in tensors if name.endswith("shared_head.head.weight"))
    add_tensors(checkpoint, {own_head: tensors["lm_head.weight"]})
    assert check_head(checkpoint, tmp_path) > 0


def test_qwen35_against_the_converters_file(small_tokenizer: Path, tmp_path: Path) -> None:
    config = QWEN35 | {"vocab_size": VOCABULARY, "tie_word_embeddings": True}
    checkpoint, theirs = make_tiny(tmp_path / "tiny", config, small_tokenizer), tmp_path / "theirs.gguf"
    llama_convert(checkpoint, theirs, "f32", splitter="gpt-2")
    logits = Logits(tmp_path, range(100, 160), 60)
    found = {source.name: ours(source, logits) for source in (checkpoint, theirs)}
    assert_close(chained(theirs, theirs, logits, 1)[:, 0], found)


def test_deepseek4_in_one_file(small_tokenizer: Path, tmp_path: Path) -> None:
    """llama.cpp gives the head the model's mixer, so here the two are equal."""
    checkpoint = make_dsv4(
        tmp_path / "tiny", DEEPSEEK4 | {"vocab_size": VOCABULARY}, small_tokenizer, "native", seed=1
    )
    tensors = load_file(checkpoint / "model.safetensors")
    add_tensors(
        checkpoint, {f"mtp.0.{name}": tensors[name] for name in tensors if name.startswith("hc_head")}
    )
    favour_few_tokens(checkpoint, "head.weight")
    assert check_head(checkpoint, tmp_path) > 1

    small = tmp_path / "small.gguf"
    report = denforge("quantize", checkpoint, "-o", small, "--method", "fast", "--windows", 1, "--max-kld", 5)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(small).tensors}
    assert (types["blk.5.ffn_up_exps.weight"], types["blk.5.nextn.eh_proj.weight"]) == ("MXFP4", "Q8_0")
    assert report["draft_head"]["same_top_token"] > 0.7
    logits = Logits(tmp_path, range(40), 40)
    expected = ours(small, logits)
    assert np.median(np.abs(chained(small, small, logits, 1)[:, 0] - expected)) < 0.1 * expected.std()


def test_deepseek4_against_the_converters_side_file(small_tokenizer: Path, tmp_path: Path) -> None:
    """That file has the head's own mixer."""
    config = DEEPSEEK4 | {"vocab_size": VOCABULARY}
    checkpoint = make_dsv4(tmp_path / "tiny", config, small_tokenizer, "mxfp4")
    side, widened = tmp_path / "side.gguf", tmp_path / "widened.gguf"
    # The converter always rounds this matrix to Q8_0, so it gets values that lose nothing.
    for half in "eh":
        codes = torch.randint(-127, 128, (256, 256))
        codes[:, ::32] = 127
        add_tensors(checkpoint, {f"mtp.0.{half}_proj.weight": codes / 1024})
    favour_few_tokens(checkpoint, "head.weight")
    llama_convert(checkpoint, side, "f32", "--mtp", splitter="gpt-2")
    llama("llama-quantize", "--allow-requantize", side, widened, "F32")
    assert check_head(checkpoint, tmp_path, widened) > 0
