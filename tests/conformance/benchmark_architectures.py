"""Speed of DeepSeek V4, Cohere2-MoE and Mamba-2 on mid-sized random models, beside llama.cpp."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmark import header, row
from judges import ROOT, denforge, download, llama, run
from make_tiny import Config
from releases import CODESTRAL_MAMBA, NORTH_MINI_CODE, V4_FLASH, write_release

VOCABULARY: Config = {"vocab_size": 49152}
MODELS: dict[str, Config] = {
    "DeepSeek V4": V4_FLASH
    | VOCABULARY
    | {
        "hidden_size": 1024,
        "num_hidden_layers": 8,
        "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128],
        "num_attention_heads": 16,
        "q_lora_rank": 512,
        "o_groups": 4,
        "o_lora_rank": 512,
        "index_topk": 64,
        "n_routed_experts": 64,
        "moe_intermediate_size": 512,
        "num_hash_layers": 0,
        "num_nextn_predict_layers": 0,
    },
    "Cohere2-MoE": NORTH_MINI_CODE
    | VOCABULARY
    | {
        "hidden_size": 1024,
        "num_hidden_layers": 9,
        "layer_types": NORTH_MINI_CODE["layer_types"][:9],
        "num_attention_heads": 16,
        "sliding_window": 256,
        "num_experts": 64,
        "intermediate_size": 512,
    },
    "Mamba-2": CODESTRAL_MAMBA
    | VOCABULARY
    | {
        "hidden_size": 1024,
        "num_hidden_layers": 48,
        "intermediate_size": 2048,
        "num_heads": 32,
        "n_groups": 1,
    },
}


def models(threads: int, repetitions: int) -> None:
    tokenizer = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    header("tokens/s", "MB", "prefill 512", "llama-bench", "decode 64", "llama-bench")
    for name, config in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            release, file = Path(scratch) / "release", Path(scratch) / "model.gguf"
            write_release(release, config, filled=True)
            # `convert` gives DeepSeek V4 its MXFP4 experts with BF16 around them.
            for label, *recipe in [("NVFP4", "quantize", "--method", "fast"), ("as converted", "convert")]:
                flags = ["--tokenizer", tokenizer, "--no-verify", "--force"]
                size = denforge(*recipe, release, "-o", file, *flags)["bytes"]
                os.sync()
                ours = denforge("bench", file, "--repetitions", repetitions, "--threads", threads)
                theirs = llama(
                    "llama-bench",
                    "-m",
                    file,
                    "-p",
                    512,
                    "-n",
                    64,
                    "-t",
                    threads,
                    "-r",
                    repetitions,
                    "-o",
                    "json",
                )
                prefill, decode = (test["avg_ts"] for test in json.loads(theirs))
                rates = ours["prefill_tokens_per_second"], prefill, ours["decode_tokens_per_second"], decode
                row(f"{name}, {label}", round(size / 1e6), *(f"{rate:.1f}" for rate in rates))


def indexer(threads: int, _: int) -> None:
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    example = [
        "cargo",
        "run",
        "--release",
        "--manifest-path",
        ROOT / "Cargo.toml",
        "-p",
        "denforge-kernels",
        "--example",
        "indexer",
    ]
    header("queries, keys", "fused GFLOP/s", "composed", "ggml's operator", "ggml composed")
    for queries, keys in [(1, 16384), (512, 1024), (512, 8192)]:
        ours, theirs = run(*example, queries, keys).stdout, llama("ggml_indexer", queries, keys, threads)
        row(f"{queries}, {keys}", *ours.split(), *theirs.split())


def main() -> None:
    parts = {part.__name__: part for part in (models, indexer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repetitions", type=int, default=3)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.threads, options.repetitions)


if __name__ == "__main__":
    main()
