"""llama.cpp's mixes with an importance matrix, beside denforge's ladder of the same sizes.

Whatever is already in the folder is kept, so that a run can go on.
"""

import argparse
import json
import os
from pathlib import Path

from benchmark import header, row
from judges import checkpoint_folder, denforge, llama, llama_benchmark_imatrix, llama_kld, llama_store_logits

THREADS = os.cpu_count()
WINDOWS = ["-c", 512, "--chunks", 8, "-t", THREADS]
MIXES = ["IQ2_M", "Q2_K", "Q3_K_M", "Q4_K_M"]


def make_theirs(checkpoint: Path, folder: Path, calibration: Path) -> None:
    source, matrix = folder / "bf16.gguf", folder / "imatrix.gguf"
    if not matrix.exists():
        denforge("convert", checkpoint, "-o", source, "--force")
        llama_benchmark_imatrix(source, calibration, matrix, THREADS)
    for mix in MIXES:
        if not (out := folder / f"llama.cpp-{mix}.gguf").exists():
            llama("llama-quantize", "--imatrix", matrix, source, out, mix)


def store_logits(checkpoint: Path, folder: Path, text: Path) -> Path:
    logits, f32 = folder / f"{text.stem}.logits", folder / "f32.gguf"
    if not logits.exists():
        denforge("convert", checkpoint, "-o", f32, "--type", "f32", "--force")
        llama_store_logits(f32, text, logits, *WINDOWS)
    return logits


def quality(folder: Path, logits: list[Path]) -> None:
    """Writes results.json: for each file, its size and its KLD on each text."""
    stored = folder / "results.json"
    results: dict[str, list[float]] = json.loads(stored.read_text()) if stored.exists() else {}
    header("file", "MB", *(f"KLD on {path.stem}" for path in logits))
    for name in (f"{tool}-{mix}" for mix in MIXES for tool in ("llama.cpp", "denforge")):
        file = folder / f"{name}.gguf"
        if name not in results:
            results[name] = [file.stat().st_size, *(llama_kld(file, path, *WINDOWS) for path in logits)]
            stored.write_text(json.dumps(results))
        row(name, f"{results[name][0] / 1e6:.1f}", *(f"{kld:.4f}" for kld in results[name][1:]))


def speed(folder: Path) -> None:
    header("tokens/s", "prefill 512", "decode 64", "llama-bench's prefill", "and decode")
    for mix in ("Q4_K_M", "Q2_K", "IQ2_M"):
        file = folder / f"llama.cpp-{mix}.gguf"
        report = denforge("bench", file, "--repetitions", 1)
        ours = [report[f"{phase}_tokens_per_second"] for phase in ("prefill", "decode")]
        tests = llama("llama-bench", "-m", file, "-p", 512, "-n", 64, "-t", THREADS, "-r", 1, "-o", "json")
        row(mix, *(f"{rate:.1f}" for rate in ours + [test["avg_ts"] for test in json.loads(tests)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a checkpoint folder")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calib", type=Path, required=True, help="for the importance matrix")
    parser.add_argument("--calib-tokens", type=int, help="for denforge, in place of its default")
    parser.add_argument("--text", type=Path, action="append", required=True, help="may be repeated")
    parser.add_argument("--speed", action="store_true", help="also time both runtimes on llama.cpp's files")
    options = parser.parse_args()
    checkpoint = checkpoint_folder(options.model)
    folder: Path = options.folder
    folder.mkdir(exist_ok=True)
    make_theirs(checkpoint, folder, options.calib)
    if not (folder / f"denforge-{MIXES[-1]}.gguf").exists():
        flags = ["--type", ",".join(MIXES), "--no-verify"]
        if options.calib_tokens:
            flags += ["--calib-tokens", options.calib_tokens]
        denforge("quantize", checkpoint, "-o", folder / "denforge.gguf", *flags)
    quality(folder, [store_logits(checkpoint, folder, text) for text in options.text])
    if options.speed:
        speed(folder)


if __name__ == "__main__":
    main()
