"""Runs compressed-tensors folders in transformers and in denforge, and prints how far the two agree."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from benchmark import header, row
from judges import checkpoint_folder, denforge

WINDOW = 512


def transformers_logits(folder: Path, windows: Any) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return torch.stack([model(window[None]).logits[0] for window in windows])


def denforge_logits(folder: Path, window: Any) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        tokens, out = Path(scratch, "tokens.i32"), Path(scratch, "logits.f32")
        window.int().numpy().tofile(tokens)
        denforge(
            "logits",
            folder,
            "--tokens",
            tokens,
            "--ctx",
            WINDOW,
            "--activations",
            "f32",
            "-o",
            out,
            "--force",
        )
        return torch.from_numpy(np.fromfile(out, np.float32)).view(WINDOW, -1)


def scored(logits: Any) -> Any:
    """The positions that llama-perplexity and denforge score."""
    return logits[:, WINDOW // 2 : -1].flatten(0, 1).log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a checkpoint folder")
    parser.add_argument("folders", type=Path, nargs="+", help="quantized from it")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=4)
    options = parser.parse_args()
    checkpoint = checkpoint_folder(options.model)
    # Left alone, the weights are rounded once more, to BF16, as they are unpacked.
    nvfp4.unpack_fp4_from_uint8 = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    ids = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(options.text.read_text()).ids
    windows = torch.tensor(ids[: options.windows * WINDOW]).view(-1, WINDOW)
    reference = scored(transformers_logits(checkpoint, windows))
    flags = ["--text", options.text, "--windows", options.windows, "--activations", "f32"]
    header("folder", "KLD by transformers", "by denforge", "largest difference of a logit")
    for folder in options.folders:
        logits = transformers_logits(folder, windows)
        theirs = (reference.exp() * (reference - scored(logits))).sum(1).mean()
        ours = denforge("verify", folder, "--reference", checkpoint, *flags)["kld"]["mean"]
        gap = (logits[0] - denforge_logits(folder, windows[0])).abs().max()
        row(folder.name, f"{theirs:.5f}", f"{ours:.5f}", f"{gap:.1e}")


if __name__ == "__main__":
    main()
