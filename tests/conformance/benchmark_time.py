"""Gives `quantize --time` the time that llama.cpp's three steps take, and compares the files' KLDs."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmark import header, row, seconds
from judges import DENFORGE, checkpoint_folder, denforge, llama, llama_benchmark_imatrix, llama_convert, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a checkpoint folder")
    parser.add_argument("--calib", type=Path, required=True, help="for llama.cpp's importance matrix")
    parser.add_argument("--text", type=Path, action="append", required=True, help="may be repeated")
    parser.add_argument("--file", type=Path, action="append", default=[], help="another file to score")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    checkpoint = checkpoint_folder(options.model)
    threads = ["--threads", options.threads]
    with tempfile.TemporaryDirectory() as scratch:
        f32, matrix, theirs, ours = (
            Path(scratch, f"{name}.gguf") for name in ("f32", "matrix", "iq4", "ours")
        )
        quantize = [
            "--imatrix",
            matrix,
            "--token-embedding-type",
            "q8_0",
            f32,
            theirs,
            "IQ4_NL",
            options.threads,
        ]
        allowed = seconds(lambda: llama_convert(checkpoint, f32, "f32"))
        allowed += seconds(lambda: llama_benchmark_imatrix(f32, options.calib, matrix, options.threads))
        allowed += seconds(lambda: llama("llama-quantize", *quantize))
        job = denforge("quantize", checkpoint, "-o", ours, "--time", f"{allowed:.0f}s", *threads)

        scoring = ["--windows", options.windows, "--activations", "int8", *threads]
        verify = ["verify", theirs, ours, *options.file, "--reference", checkpoint, *scoring, "--json"]
        # A file that fails still has its KLD.
        runs = [run(DENFORGE, *verify, "--text", text, codes=(0, 1)) for text in options.text]
    reports = [json.loads(done.stdout) for done in runs]
    labels = ["llama.cpp IQ4_NL, importance matrix", "denforge --time", *(file.name for file in options.file)]
    times = [f"{allowed:.0f}", f"{job['seconds']:.0f}", *[""] * len(options.file)]
    header("file", "seconds", *(f"KLD on {text.name}" for text in options.text))
    for index, (label, taken) in enumerate(zip(labels, times, strict=True)):
        row(label, taken, *(f"{report['files'][index]['kld']['mean']:.4f}" for report in reports))


if __name__ == "__main__":
    main()
