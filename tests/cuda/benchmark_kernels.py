"""Measures denforge's matrix kernels beside the card's own copy and cuBLAS, in one run.

    benchmark_kernels.py path/to/denforge

Needs a card, and PyTorch with CUDA. Prints Markdown.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from typing import Any

import torch

SHAPES = [(4096, 14336), (14336, 4096)]
TOKENS = 512
# As in the self-test: products follow one another in a graph, and the median of five rounds counts.
RUNS, ROUNDS = 48, 5


def cublas_flops(rows: int, columns: int) -> float:
    x, weights = (
        torch.randn(count, columns, device="cuda", dtype=torch.bfloat16) for count in (TOKENS, rows)
    )
    out, graph = x @ weights.T, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(RUNS):
            torch.matmul(x, weights.T, out=out)

    def seconds(replays: int) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(replays):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / replays / RUNS

    seconds(2)
    return 2 * TOKENS * rows * columns / statistics.median(seconds(3) for _ in range(ROUNDS))


def rates(report: Any, kind: str, activations: str, field: str) -> dict[str, list[float]]:
    """Each type's rate for each shape."""
    found: dict[str, list[float]] = {}
    for rows, columns in SHAPES:
        for check in report["checks"]:
            if named := re.fullmatch(rf"{kind} (\S+) {rows}x{columns}, \d+ {activations}", check["name"]):
                found.setdefault(named[1], []).append(check[field])
    return found


def print_table(title: str, unit: float, peer: str, peers: list[float], ours: dict[str, list[float]]) -> None:
    print(f"\n| {title} | " + " | ".join(f"{rows} × {columns}" for rows, columns in SHAPES) + " |")
    print("|---" * (1 + len(SHAPES)) + "|")
    print(f"| {peer} | " + " | ".join(f"{rate / unit:.0f}" for rate in peers) + " |")
    for name, own in ours.items():
        cells = (f"{rate / unit:.0f} ({rate / other:.0%})" for rate, other in zip(own, peers, strict=True))
        print(f"| {name} | " + " | ".join(cells) + " |")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    result = subprocess.run([sys.argv[1], "selftest", "--only", "14336", "--json"], stdout=subprocess.PIPE)
    if result.returncode:
        sys.exit("the self-test failed; run `denforge selftest` to see where")
    report = json.loads(result.stdout)
    print(f"{report['device']}, PyTorch {torch.__version__}")
    copies = [report["copy_bytes_per_second"]] * len(SHAPES)
    print_table("One token, GB/s", 1e9, "copy", copies, rates(report, "matvec", "f32", "bytes_per_second"))
    cublas = [cublas_flops(*shape) for shape in SHAPES]
    for activations in ["half", "fp4"]:
        if ours := rates(report, "gemm", activations, "flops_per_second"):
            print_table(f"{TOKENS} tokens, {activations}, TFLOP/s", 1e12, "cuBLAS, BF16", cublas, ours)


if __name__ == "__main__":
    main()
