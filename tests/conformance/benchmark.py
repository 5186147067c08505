"""Measures denforge beside llama.cpp, in one run and on the same threads. Prints Markdown tables."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from judges import (
    checkpoint_folder,
    denforge,
    llama,
    llama_convert,
    llama_kld,
    llama_store_logits,
    run,
)


@dataclass
class Setup:
    checkpoint: Path
    scratch: Path
    texts: list[Path]
    windows: int
    threads: int
    repetitions: int

    def ours(self, *arguments: object) -> dict[str, float]:
        report: dict[str, float] = denforge(*arguments, "--threads", self.threads)
        return report

    def theirs(self) -> list[object]:
        return ["-c", 512, "--chunks", self.windows, "-t", self.threads]

    def verify(self, file: Path, text: Path) -> float:
        flags = ["--text", text, "--windows", self.windows, "--activations", "int8"]
        report = denforge("verify", file, "--reference", self.checkpoint, *flags, "--threads", self.threads)
        return float(report["kld"]["mean"])


def row(*cells: object) -> None:
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def seconds(work: Callable[[], object]) -> float:
    # Writes that an earlier step left in flight would slow this one.
    os.sync()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def writing_seconds(work: Callable[[], object], out: Path, runs: int) -> float:
    """The best of several runs, each to a file that does not exist yet."""
    times = []
    for _ in range(runs):
        times.append(seconds(work))
        out.unlink()
    return min(times)


def convert(setup: Setup) -> None:
    out, weights = setup.scratch / "out.gguf", sorted(setup.checkpoint.glob("model*.safetensors"))
    copy = sum(writing_seconds(partial(run, "cp", file, out), out, 3) for file in weights)
    ours = writing_seconds(lambda: setup.ours("convert", setup.checkpoint, "-o", out), out, 3)
    theirs = writing_seconds(lambda: llama_convert(setup.checkpoint, out, "bf16"), out, 2)
    header("to BF16 GGUF", "seconds", "over denforge's")
    for name, taken in [("denforge convert", ours), ("cp", copy), ("convert_hf_to_gguf.py", theirs)]:
        row(name, f"{taken:.2f}", f"{taken / ours:.2f}")


def speed(setup: Setup) -> None:
    """Verification, prefill and decode, all on one NVFP4 file."""
    f32, nvfp4, den, q4, logits = (
        setup.scratch / name for name in ("f32.gguf", "nvfp4.gguf", "nvfp4.den", "q4_0.gguf", "logits")
    )
    text = setup.texts[0]
    setup.ours("quantize", setup.checkpoint, "-o", nvfp4, "--method", "fast", "--no-verify")
    setup.ours("convert", nvfp4, "-o", den)
    steps = {
        "denforge verify": seconds(lambda: setup.verify(nvfp4, text)),
        "llama.cpp: make the F32 GGUF": seconds(lambda: llama_convert(setup.checkpoint, f32, "f32")),
        "llama.cpp: store logits": seconds(lambda: llama_store_logits(f32, text, logits, *setup.theirs())),
        "llama.cpp: compare": seconds(lambda: llama_kld(nvfp4, logits, *setup.theirs())),
    }
    steps["llama.cpp: all three"] = sum(steps.values()) - steps["denforge verify"]
    header(f"KLD over {setup.windows} windows", "seconds", "over denforge's")
    for name, taken in steps.items():
        row(name, f"{taken:.1f}", f"{taken / steps['denforge verify']:.2f}")

    llama("llama-quantize", "--token-embedding-type", "q8_0", f32, q4, "Q4_0")
    header("tokens/s", "prefill 512", "decode 64")
    for name, file in [("denforge, NVFP4 GGUF", nvfp4), ("denforge, NVFP4 .den", den)]:
        report = setup.ours("bench", file, "--repetitions", setup.repetitions)
        row(name, *(f"{report[f'{phase}_tokens_per_second']:.1f}" for phase in ("prefill", "decode")))
    for name, file in [("llama-bench, NVFP4", nvfp4), ("llama-bench, Q4_0", q4)]:
        flags = ["-p", 512, "-n", 64, "-t", setup.threads, "-r", setup.repetitions, "-o", "json"]
        row(name, *(f"{test['avg_ts']:.1f}" for test in json.loads(llama("llama-bench", "-m", file, *flags))))


def main() -> None:
    parts = {part.__name__: part for part in (convert, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a checkpoint folder")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--text", type=Path, action="append", required=True, help="may be repeated")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repetitions", type=int, default=3)
    options = parser.parse_args()
    checkpoint = checkpoint_folder(options.model)
    print(f"{options.model}, {options.threads} threads")
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            counts = options.windows, options.threads, options.repetitions
            parts[part](Setup(checkpoint, Path(scratch), options.text, *counts))


if __name__ == "__main__":
    main()
