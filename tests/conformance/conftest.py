import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GemmaTokenizer,
)

from judges import ROOT, denforge, download, llama, llama_convert
from make_dsv4 import DEEPSEEK4, make_dsv4
from make_tiny import LLAMA, make_tiny

TRAINING_TEXT = ROOT / "quantize/texts/calibration.txt"
EVALUATION_TEXT = ROOT / "runtime/texts/evaluation.txt"
VOCABULARY = 2048
TOLERANCE = 2e-3
# A relative change of the embedding. It moves the logits about ten times as far as rounding errors do.
NUDGE = 5e-6
# llama.cpp's kernels for AMX crash on some tiny models. The benchmarks leave them on.
os.environ["LLAMA_ARG_REPACK"] = "0"


def train_byte_level(folder, splitter, settings=None, **model_options):
    tokenizer = Tokenizer(models.BPE(**model_options))
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 20,
        special_tokens=["<|begin|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(TRAINING_TEXT), str(EVALUATION_TEXT)], trainer)
    tokenizer.add_tokens(["<think>"])
    for name, value in (settings or {}).items():
        setattr(tokenizer, name, value)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<|begin|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    return tokenizer


def reference_model(checkpoint):
    has_text_class = type(AutoConfig.from_pretrained(checkpoint)) in MODEL_FOR_CAUSAL_LM_MAPPING
    return (AutoModelForCausalLM if has_text_class else AutoModelForImageTextToText).from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def without_near_ties(embedding, judge):
    """For models with an indexer. Gives `judge()`'s logits, with the rows masked that hang on a near tie.

    Where two scores differ by a rounding error, implementations choose different entries. So the judge runs
    again with its `embedding` nudged one way and then the other. Smooth changes cancel, while a near tie
    flips in one of the two runs. The program under test has no say in which rows are left out.
    """
    expected, original = judge(), embedding.copy()
    nudge = NUDGE * original * np.random.default_rng(0).standard_normal(original.shape, np.float32)
    jumps = -2 * expected
    for nudged in (original + nudge, original - nudge):
        embedding[:] = nudged
        jumps += judge()
    tied = np.abs(jumps).max(axis=1, keepdims=True) > TOLERANCE / 2
    print(f"{tied.sum()} of {len(tied)} rows hang on a near tie")
    # One tie can move most later rows of its window, through attention.
    assert tied.mean() < 0.5
    return np.ma.masked_array(expected, np.broadcast_to(tied, expected.shape))


class Logits:
    """Logits of the same tokens, in the same windows, from each implementation."""

    def __init__(self, folder, ids, window):
        self.ids, self.window = np.asarray(ids, np.int32), window
        self.tokens, self.out = folder / "tokens.i32", folder / "logits.f32"
        self.ids.tofile(self.tokens)

    def read(self):
        return np.fromfile(self.out, np.float32).reshape(len(self.ids), -1)

    def transformers(self, checkpoint):
        return self.of_model(reference_model(checkpoint))

    def of_model(self, model):
        with torch.no_grad():
            windows = torch.tensor(self.ids).long().split(self.window)
            return torch.cat([model(window[None]).logits[0] for window in windows]).numpy()

    def denforge(self, source, *flags):
        self.out.unlink(missing_ok=True)
        denforge("logits", source, "--tokens", self.tokens, "--ctx", self.window, "-o", self.out, *flags)
        return self.read()

    def llama(self, gguf):
        llama("llama_logits", gguf, self.tokens, self.window, self.out)
        return self.read()

    def transformers_without_near_ties(self, checkpoint):
        model = reference_model(checkpoint)
        embedding = model.get_input_embeddings().weight.detach().numpy()
        return without_near_ties(embedding, lambda: self.of_model(model))

    def llama_without_near_ties(self, file):
        from gguf import GGUFReader  # judges puts it on the path

        copy = shutil.copyfile(file, self.out.with_name("nudged.gguf"))
        tensors = {tensor.name: tensor.data for tensor in GGUFReader(copy, "r+").tensors}
        return without_near_ties(tensors["token_embd.weight"], lambda: self.llama(copy))


@pytest.fixture
def short_logits(tmp_path):
    """Fewer tokens have fewer near ties."""
    return Logits(tmp_path, np.random.default_rng(0).integers(0, VOCABULARY, 400), 300)


@pytest.fixture
def logits(tmp_path):
    return Logits(tmp_path, np.random.default_rng(0).integers(0, VOCABULARY, 800), 600)


@pytest.fixture(scope="session")
def smol():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def small_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = train_byte_level(folder, pre_tokenizers.ByteLevel(add_prefix_space=False))
    # Mistral 3's mmproj needs the first, and llama.cpp looks for the second.
    tokenizer.add_special_tokens(["[IMG_BREAK]", "[IMG_END]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def glm_tokenizer(tmp_path_factory):
    """With the tokens that llama.cpp's converter looks for."""
    folder = tmp_path_factory.mktemp("glm_tokenizer")
    tokenizer = train_byte_level(folder, pre_tokenizers.ByteLevel(add_prefix_space=False))
    tokenizer.add_special_tokens(["<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    ends = [tokenizer.token_to_id(end) for end in ("<|endoftext|>", "<|user|>", "<|observation|>")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder


@pytest.fixture(scope="session")
def gemma4_tokenizer(tmp_path_factory):
    """Saved by transformers' own class. As in the release, line breaks join only each other."""
    trained, folder = Tokenizer(models.BPE()), tmp_path_factory.mktemp("gemma4_tokenizer")
    lines, words = (
        pre_tokenizers.Split(Regex("\n+"), "isolated"),
        pre_tokenizers.Metaspace(prepend_scheme="never"),
    )
    trained.pre_tokenizer = pre_tokenizers.Sequence([lines, words])
    marks = ["<|turn>", "<turn|>", "<|channel>"]
    reserved = [
        "<pad>",
        "<eos>",
        "<bos>",
        "<unk>",
        "<mask>",
        *marks,
        *(f"<0x{byte:02X}>" for byte in range(256)),
    ]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=reserved, limit_alphabet=150, show_progress=False
    )
    trained.train_from_iterator([TRAINING_TEXT.read_text(), EVALUATION_TEXT.read_text()], trainer)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    GemmaTokenizer(model["vocab"], merges, extra_special_tokens=marks).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def known_tokenizer(smol, tmp_path_factory):
    """One that llama.cpp's converter recognises. It has 49,152 tokens."""
    folder = tmp_path_factory.mktemp("known_tokenizer")
    for file in smol.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    return folder


@pytest.fixture
def tiny(tmp_path, small_tokenizer):
    def make(tokenizer=small_tokenizer, seed=0, base=LLAMA, **changes):
        return make_tiny(tmp_path / "tiny", base | {"vocab_size": VOCABULARY} | changes, tokenizer, seed)

    return make


@pytest.fixture
def tiny_dsv4(tmp_path, small_tokenizer):
    """Gives a checkpoint, and its twin in plain F32 for transformers."""

    def make(storage="native", tokenizer=small_tokenizer, seed=0, **changes):
        config, twin = DEEPSEEK4 | {"vocab_size": VOCABULARY} | changes, tmp_path / "twin"
        return make_dsv4(tmp_path / "tiny", config, tokenizer, storage, seed, twin), twin

    return make


def assert_close(expected, found):
    """`found` maps a label to logits."""
    assert expected.std() > 1
    errors = {label: np.abs(logits - expected).max() for label, logits in found.items()}
    print("largest errors:", {label: f"{error:.1e}" for label, error in errors.items()})
    assert all(error < TOLERANCE for error in errors.values()), errors


def logits_everywhere(checkpoint, logits, folder):
    gguf, den = folder / "ours.gguf", folder / "ours.den"
    denforge("convert", checkpoint, "-o", gguf, "--type", "f32")
    denforge("convert", checkpoint, "-o", den)
    return {
        "checkpoint": logits.denforge(checkpoint),
        "gguf": logits.denforge(gguf),
        "den": logits.denforge(den),
        "den, token by token": logits.denforge(den, "--token-by-token"),
        "llama.cpp": logits.llama(gguf),
    }


def check_everywhere(checkpoint, logits, folder, expected=None):
    found = logits_everywhere(checkpoint, logits, folder)
    assert_close(logits.transformers(checkpoint) if expected is None else expected, found)


def check_refused_for_gguf_only(checkpoint, logits, folder, reason, expected=None):
    with pytest.raises(RuntimeError, match=f"(?s)exited with 2.*{reason}.*llama.cpp"):
        denforge("convert", checkpoint, "-o", folder / "ours.gguf")
    assert not (folder / "ours.gguf").exists()
    denforge("convert", checkpoint, "-o", folder / "ours.den")
    expected = logits.transformers(checkpoint) if expected is None else expected
    assert_close(expected, {"den": logits.denforge(folder / "ours.den")})
    with pytest.raises(RuntimeError, match=f"(?s)exited with 2.*{reason}"):
        denforge("convert", folder / "ours.den", "-o", folder / "ours.gguf")


def converted_by_llama_cpp(checkpoint, folder):
    """Its converter gets a copy, with what it needs of the releases and our tiny models lack."""
    copy = shutil.copytree(checkpoint, folder / "for_llama_cpp")
    config = json.loads((copy / "config.json").read_text())
    if "-" in config.get("hybrid_override_pattern", ""):
        # From Nemotron's class it would take the defaults for experts, and write a file that does not load.
        edit_config(copy, model_type="llama", rms_norm_eps=config["layer_norm_epsilon"])
    if config["model_type"] == "phi3":
        settings = json.loads((copy / "tokenizer_config.json").read_text())
        (copy / "tokenizer_config.json").write_text(
            json.dumps(settings | {"tokenizer_class": "GPT2Tokenizer"})
        )
    if config["model_type"].startswith("qwen4"):
        # transformers would rename the attention layers, and the converter then drops their indexers.
        text = {"linear_conv_kernel_dim": 4} | config["text_config"]
        edit_config(copy, model_type="unknown", text_config=text, image_token_id=248056)
    if config["model_type"] == "qwen3_vl_moe":
        tensors = load_file(copy / "model.safetensors")
        released = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
        save_file(tensors | released, copy / "model.safetensors")
    llama_convert(copy, folder / "theirs.gguf", "f32", splitter="gpt-2")
    return folder / "theirs.gguf"


def check_their_file(theirs, checkpoint, logits, expected):
    assert_close(expected, {"llama.cpp's file": logits.denforge(theirs)})
    assert denforge("verify", theirs, "--reference", checkpoint, "--windows", 1)["kld"]["mean"] < 1e-6


def edit_config(checkpoint, **changes):
    path = checkpoint / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
