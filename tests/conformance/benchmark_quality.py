"""Size, time and mean KLD of denforge's files and llama.cpp's, all judged by llama-perplexity."""

import argparse
import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmark import header, row, seconds
from judges import (
    checkpoint_folder,
    denforge,
    llama,
    llama_benchmark_imatrix,
    llama_convert,
    llama_kld,
    llama_nvfp4,
    llama_store_logits,
    run,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a checkpoint folder")
    parser.add_argument("folder", type=Path, help="keeps stored logits and results, so that a run can go on")
    parser.add_argument("--calib", type=Path, required=True)
    parser.add_argument("--text", type=Path, action="append", required=True, help="may be repeated")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--only", default="", help="run the rows whose label matches this pattern")
    parser.add_argument("--llm-compressor", type=Path, metavar="PYTHON", help="one that has it installed")
    options = parser.parse_args()
    checkpoint = checkpoint_folder(options.model)
    folder: Path = options.folder
    f32, matrix, stored = folder / "f32.gguf", folder / "imatrix.gguf", folder / "results.json"
    windows = ["-c", 512, "--chunks", options.windows, "-t", os.cpu_count()]
    if not stored.exists():
        folder.mkdir(exist_ok=True)
        llama_convert(checkpoint, f32, "f32")
        for text in options.text:
            llama_store_logits(f32, text, folder / f"{text.name}.logits", *windows)
        taken = seconds(lambda: llama_benchmark_imatrix(f32, options.calib, matrix, os.cpu_count()))
        stored.write_text(json.dumps({"llama-imatrix": [matrix.stat().st_size, taken]}))
    results: dict[str, list[float]] = json.loads(stored.read_text())

    def theirs(kind: str, out: Path) -> None:
        llama("llama-quantize", "--imatrix", matrix, "--token-embedding-type", "q8_0", f32, out, kind)

    def ours(flags: list[object], out: Path) -> None:
        denforge("quantize", checkpoint, "-o", out, "--no-verify", "--force", *flags)

    def same_size(out: Path) -> None:
        ours(["--target-size", results["llama.cpp Q4_K_M, imatrix"][0]], out)

    def gptq(out: Path) -> None:
        script, saved = Path(__file__).with_name("llm_compressor.py"), folder / "llm-compressor"
        run(options.llm_compressor, script, checkpoint, options.calib, saved)
        denforge("convert", saved, "-o", out, "--tensor-type", "token_embd=q8_0", "--no-verify", "--force")

    recipes: dict[str, Callable[[Path], None]] = {
        "llama.cpp NVFP4": partial(llama_nvfp4, f32),
        "llama.cpp IQ4_NL, imatrix": partial(theirs, "IQ4_NL"),
        "llama.cpp Q4_K_M, imatrix": partial(theirs, "Q4_K_M"),
        "denforge NVFP4": partial(ours, []),
        "denforge NVFP4, --calib": partial(ours, ["--calib", options.calib]),
        "denforge NVFP4, --method fast": partial(ours, ["--method", "fast"]),
        "denforge --target-size of Q4_K_M": same_size,
    }
    if options.llm_compressor:
        recipes["llm-compressor NVFP4 GPTQ, 16384 tokens"] = gptq
        same_calibration: list[object] = ["--calib", options.calib, "--calib-tokens", 16384]
        recipes["denforge NVFP4, --calib, 16384 tokens"] = partial(ours, same_calibration)
    print(f"llama-imatrix took {results['llama-imatrix'][1]:.0f} s, which the rows leave out")
    header("file", "MB", "seconds", *(f"KLD on {text.name}" for text in options.text))
    for label, make in recipes.items():
        out = folder / ("".join(letter for letter in label if letter.isalnum()) + ".gguf")
        if label not in results and re.search(options.only, label):
            taken = seconds(partial(make, out))
            klds = [llama_kld(out, folder / f"{text.name}.logits", *windows) for text in options.text]
            results[label] = [out.stat().st_size, taken, *klds]
            stored.write_text(json.dumps(results))
        if label in results:
            size, taken, *klds = results[label]
            row(label, f"{size / 1e6:.1f}", f"{taken:.0f}", *(f"{kld:.4f}" for kld in klds))


if __name__ == "__main__":
    main()
