"""Runs compressed-tensors folders in transformers and in denforge, and prints each one's KLD by both."""

import argparse
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

import exported
from benchmark import header, row
from judges import checkpoint_folder, verdict

WINDOW = 512


def scored(model: Any, windows: Any) -> Any:
    """At the positions that llama-perplexity and denforge score."""
    with torch.no_grad():
        logits = [model(window[None], logits_to_keep=WINDOW // 2).logits[0, :-1] for window in windows]
    return torch.cat(logits).log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a checkpoint folder")
    parser.add_argument("folders", type=Path, nargs="+", help="quantized from it")
    parser.add_argument("--text", type=Path, action="append", required=True)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--only-transformers", action="store_true")
    options = parser.parse_args()
    checkpoint = checkpoint_folder(options.model)
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    ids = {text: tokenizer.encode(text.read_text()).ids[: options.windows * WINDOW] for text in options.text}
    windows = {text: torch.tensor(own).view(-1, WINDOW) for text, own in ids.items()}
    model = exported.load(checkpoint)
    references = {text: scored(model, windows[text]) for text in options.text}
    header("folder", "text", "KLD by transformers", "by denforge")
    for folder in options.folders:
        model = exported.load(folder)
        for text, reference in references.items():
            theirs = (reference.exp() * (reference - scored(model, windows[text]))).sum(1).mean()
            ours = ""
            if not options.only_transformers:
                report = verdict(folder, checkpoint, "--text", text, "--windows", options.windows)
                ours = f"{report['kld']['mean']:.5f}"
            row(folder.name, text.name, f"{theirs:.5f}", ours)


if __name__ == "__main__":
    main()
