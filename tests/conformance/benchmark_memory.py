"""Time and peak memory under a capped heap, on a Llama and on one made ten times its size. Linux only."""

import argparse
import json
import os
import resource
import shutil
import struct
import subprocess
import time
from pathlib import Path
from typing import Any

from benchmark import header, row
from judges import DENFORGE, checkpoint_folder


def deepen(source: Path, out: Path, factor: int) -> None:
    """Repeats the blocks, with a shard for each round, until the checkpoint is `factor` times as large."""
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source / "config.json").read_text())
    depth, weights = config["num_hidden_layers"], source / "model.safetensors"
    with weights.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        listed: dict[str, Any] = json.loads(file.read(length))
        listed.pop("__metadata__", None)
        sizes = {name: entry["data_offsets"][1] - entry["data_offsets"][0] for name, entry in listed.items()}
        block = sum(size for name, size in sizes.items() if name.startswith("model.layers.0."))
        total = depth - (1 - factor) * sum(sizes.values()) // block
        rounds = -(-total // depth)
        for turn in range(rounds):
            shard, starts, end = {}, [], 0
            for name, entry in listed.items():
                words = name.split(".")
                if words[1] == "layers" and (layer := turn * depth + int(words[2])) < total:
                    words[2] = str(layer)
                elif words[1] == "layers" or turn > 0:
                    continue
                shard[".".join(words)] = entry | {"data_offsets": [end, end + sizes[name]]}
                starts.append((8 + length + entry["data_offsets"][0], sizes[name]))
                end += sizes[name]
            text = json.dumps(shard).encode()
            text += b" " * (-len(text) % 8)
            with (out / f"model-{turn + 1:05}-of-{rounds:05}.safetensors").open("wb") as target:
                target.write(struct.pack("<Q", len(text)) + text)
                target.writelines(os.pread(file.fileno(), size, start) for start, size in starts)
    (out / "config.json").write_text(json.dumps(config | {"num_hidden_layers": total}))


def measure(inputs: list[Path], cap: int, *command: object) -> tuple[float, int]:
    """Seconds and peak resident bytes. Inputs start outside the page cache, and outputs end on the disk."""
    os.sync()
    for path in inputs:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    job = subprocess.Popen(
        [str(word) for word in command],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    _, status, usage = os.wait4(job.pid, 0)
    if status != 0:
        raise RuntimeError(f"{command} failed")
    os.sync()
    return time.perf_counter() - started, 1024 * usage.ru_maxrss


def run_all(checkpoint: Path, scratch: Path) -> None:
    weights, out = sorted(checkpoint.glob("model*.safetensors")), scratch / "out.gguf"
    gigabytes, small = sum(path.stat().st_size for path in weights) / 1e9, 256_000_000
    fast = ["--method", "fast", "--no-verify"]
    gate = ["--reference", checkpoint, "--ctx", 128, "--windows", 1, "--max-kld", 100]
    jobs: list[tuple[str, int, list[object]]] = [
        ("cp", small, ["sh", "-c", 'cat "$@" >"$0"', out, *weights]),
        ("convert", small, [DENFORGE, "convert", checkpoint, "-o", out]),
        ("fast", small, [DENFORGE, "quantize", checkpoint, "-o", out, *fast]),
        ("verify", 1_000_000_000, [DENFORGE, "verify", out, *gate]),
    ]
    for name, cap, command in jobs:
        if name != "verify":
            out.unlink(missing_ok=True)
        limit = ["--max-memory", cap] if command[0] == DENFORGE else []
        taken, peak = measure(weights + [out] * out.exists(), cap, *command, *limit)
        row(name, f"{gigabytes:.1f}", f"{taken / gigabytes:.2f}", f"{peak / 1e6:.0f}")
    out.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a checkpoint folder, with one file of weights")
    parser.add_argument("scratch", type=Path, help="a new folder, with room for twice the larger model")
    parser.add_argument("--factor", type=int, default=10)
    options = parser.parse_args()
    source, deep = checkpoint_folder(options.model), options.scratch / "deep"
    options.scratch.mkdir()
    header("job", "source, GB", "seconds a GB", "peak MB")
    run_all(source, options.scratch)
    deepen(source, deep, options.factor)
    run_all(deep, options.scratch)
    shutil.rmtree(options.scratch)


if __name__ == "__main__":
    main()
