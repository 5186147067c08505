import json
import sys

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM

from judges import LLAMA_SOURCE, ROOT, denforge, download, llama
from make_tiny import LLAMA, make_tiny

# gguf-py comes from the same llama.cpp as the programs.
sys.path.insert(0, str(LLAMA_SOURCE / "gguf-py"))

TRAINING_TEXT = ROOT / "quantize/texts/calibration.txt"
EVALUATION_TEXT = ROOT / "runtime/texts/evaluation.txt"
VOCABULARY = 2048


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


class Logits:
    """Logits of the same tokens, in the same windows, from each implementation."""

    def __init__(self, folder, ids, window):
        self.ids, self.window = np.asarray(ids, np.int32), window
        self.tokens, self.out = folder / "tokens.i32", folder / "logits.f32"
        self.ids.tofile(self.tokens)

    def read(self):
        return np.fromfile(self.out, np.float32).reshape(len(self.ids), -1)

    def transformers(self, checkpoint):
        model = AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=torch.float32, attn_implementation="eager"
        )
        with torch.no_grad():
            windows = torch.tensor(self.ids).long().split(self.window)
            return torch.cat([model(window[None]).logits[0] for window in windows]).numpy()

    def denforge(self, source, *flags):
        denforge("logits", source, "--tokens", self.tokens, "--ctx", self.window, "-o", self.out, *flags)
        return self.read()

    def llama(self, gguf):
        llama("llama_logits", gguf, self.tokens, self.window, self.out)
        return self.read()


@pytest.fixture
def logits(tmp_path):
    return Logits(tmp_path, np.random.default_rng(0).integers(0, VOCABULARY, 800), 600)


@pytest.fixture(scope="session")
def smol():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def small_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_byte_level(folder, pre_tokenizers.ByteLevel(add_prefix_space=False))
    return folder


@pytest.fixture
def tiny(tmp_path, small_tokenizer):
    def make(tokenizer=small_tokenizer, seed=0, **changes):
        return make_tiny(tmp_path / "tiny", LLAMA | {"vocab_size": VOCABULARY} | changes, tokenizer, seed)

    return make
