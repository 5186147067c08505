"""Acceptance rate and speed-up of a model drafted by a smaller one. Prints a Markdown table."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from benchmark import header, row
from judges import checkpoint_folder, denforge

PROMPTS = {
    "code": "Write a Python function that merges two sorted lists, with a docstring and an example.",
    "explanation": "Explain how a refrigerator keeps food cold.",
    "story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}


def quantized(source: str, out: Path) -> Path:
    if Path(source).is_file():
        return Path(source)
    checkpoint = checkpoint_folder(source)
    denforge("quantize", checkpoint, "-o", out, "--method", "fast", "--no-verify")
    return out


def measure(model: Path, drafter: Path, guesses: list[int], flags: list[object]) -> None:
    """Each prompt runs with every setting in turn, so that a slow spell of the machine hits all alike."""
    totals: dict[int, Counter[str]] = {count: Counter() for count in [0, *guesses]}
    seconds: dict[int, dict[str, float]] = {count: {} for count in totals}
    for kind, prompt in PROMPTS.items():
        texts = set()
        for count, total in totals.items():
            drafting = ["--draft-model", drafter, "--draft", count]
            report = denforge("run", model, "--chat", "-p", prompt, *flags, *drafting)
            texts.add(tuple(report["generated_ids"]))
            seconds[count][kind] = report["draft"].pop("seconds")
            # The first token comes with the prompt, and a stop token is drawn but not listed.
            total.update(
                report["draft"], tokens=len(report["generated_ids"]) - (report["stop"] != "stop_token")
            )
        if len(texts) > 1:
            print(f"Drafting changed the text of the {kind} prompt.\n")

    header(
        "Most guesses",
        "Accepted",
        "Tokens a pass",
        "Tokens/s",
        "Speed-up",
        *(f"on {kind}" for kind in PROMPTS),
    )
    for count, total in totals.items():
        spent = sum(seconds[count].values())
        row(
            count,
            f"{total['accepted'] / total['drafted']:.0%}" if count else "",
            f"{1 + total['accepted'] / max(total['rounds'], 1):.2f}",
            f"{total['tokens'] / spent:.1f}",
            f"{sum(seconds[0].values()) / spent:.2f}",
            *(f"{seconds[0][kind] / seconds[count][kind]:.2f}" for kind in PROMPTS),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = "a file, or an id or folder to quantize by --method fast"
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help=kinds)
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=kinds)
    parser.add_argument("--guesses", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--temp", type=float, default=0.0)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = quantized(given.model, Path(scratch, "model.gguf"))
        drafter = quantized(given.drafter, Path(scratch, "drafter.gguf"))
        flags = ["-n", given.tokens, "--temp", given.temp, "--threads", given.threads]
        measure(model, drafter, given.guesses, flags)


if __name__ == "__main__":
    main()
