"""Speed of the larger architectures on mid-sized random models, beside llama.cpp."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmark import header, row
from families import GLM5_NEXT, GPT_OSS, MINIMAX, MUSE, PHI3, named
from judges import ROOT, denforge, download, llama, run
from make_tiny import FULL, LINEAR, SLIDING, Config, given
from releases import (
    CODESTRAL_MAMBA,
    GRANITE_H_SMALL,
    NEMOTRON_NANO_30B,
    NORTH_MINI_CODE,
    QWEN4_35B,
    V3,
    V4_FLASH,
    V32,
    V41_FLASH,
    write_release,
)

VOCABULARY: Config = {"vocab_size": 49152}
SMALLER_V3: Config = VOCABULARY | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 8,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 512,
    "n_routed_experts": 64,
    "moe_intermediate_size": 512,
    "num_nextn_predict_layers": 0,
}
SMALLER_QWEN: Config = (
    QWEN4_35B
    | VOCABULARY
    | {
        "hidden_size": 1024,
        "num_hidden_layers": 8,
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 2,
        "num_attention_heads": 8,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
        "num_experts": 64,
        "mtp_num_hidden_layers": 0,
        "eos_token_id": 0,
    }
)
SMALLER_DENSE: Config = VOCABULARY | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
SMALLER_SPARSE: Config = SMALLER_DENSE | {
    "num_hidden_layers": 8,
    "intermediate_size": 1024,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
}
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
    "DeepSeek V3": V3 | SMALLER_V3,
    "DeepSeek V3.2": V32 | SMALLER_V3 | {"index_topk": 128},
    "DeepSeek V4.1": V41_FLASH
    | VOCABULARY
    | {
        "hidden_size": 1024,
        "num_hidden_layers": 8,
        "compress_ratios": [0, 0, 2, 2, 2, 1, 1, 1],
        "kv_source_layer_ids": [2, 5],
        "index_source_layer_ids": [2, 5, 7],
        "candidate_source_layer_id": 5,
        "candidate_topk_blocks": 32,
        "num_attention_heads": 16,
        "q_lora_rank": 512,
        "o_groups": 4,
        "o_lora_rank": 512,
        "index_topk": 64,
        "n_routed_experts": 64,
        "moe_intermediate_size": 512,
        "num_nextn_predict_layers": 0,
        "engram_layer_ids": [1],
        "engram_vocab_size": 20_000,
    },
    "Granite 4": GRANITE_H_SMALL
    | VOCABULARY
    | {
        "hidden_size": 1024,
        "num_hidden_layers": 10,
        "layer_types": GRANITE_H_SMALL["layer_types"][:10],
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "mamba_n_heads": 32,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
    },
    "Nemotron-H": NEMOTRON_NANO_30B
    | VOCABULARY
    | {
        "hidden_size": 1024,
        "hybrid_override_pattern": NEMOTRON_NANO_30B["hybrid_override_pattern"][:21],
        "num_attention_heads": 16,
        "mamba_num_heads": 32,
        "n_routed_experts": 64,
        "moe_intermediate_size": 768,
        "moe_shared_expert_intermediate_size": 1536,
    },
    "Qwen 4": SMALLER_QWEN
    | {"hc_lowrank": 128, "indexer_head_dim": 128, "indexer_budget": 128, "ngram_vocab_size_base": 20_000},
    "Qwen3-Next": {
        key: value
        for key, value in SMALLER_QWEN.items()
        if key not in ("vision_config", "rope_parameters", "output_gate_type")
    }
    | named("Qwen3NextForCausalLM", "qwen3_next"),
    "GLM-5.2": V32
    | SMALLER_V3
    | named("GlmMoeDsaForCausalLM", "glm_moe_dsa")
    | {"index_topk": 128, "indexer_types": ["full", "shared", "shared", "shared"] * 2},
    "GLM-5.3-Flash": GLM5_NEXT
    | SMALLER_V3
    | {
        "layer_types": SMALLER_QWEN["layer_types"],
        "mlp_layer_types": ["dense"] + ["sparse"] * 7,
        "linear_attn_config": {"num_heads": 16, "head_dim": 128},
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "num_experts_per_tok": 8,
        "index_head_dim": 128,
        "index_topk": 128,
        "index_kpool": 16,
    },
    "gpt-oss": GPT_OSS | SMALLER_SPARSE | {"layer_types": [SLIDING, FULL] * 4, "sliding_window": 128},
    "MiniMax M2": MINIMAX | SMALLER_SPARSE,
    "Muse Glimmer": MUSE | SMALLER_DENSE | {"layer_types": MUSE["layer_types"] * 4, "sliding_window": 256},
    "Phi-4": PHI3 | SMALLER_DENSE,
}


def models(options: argparse.Namespace) -> None:
    threads, repetitions = options.threads, options.repetitions
    tokenizer = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    header("tokens/s", "MB", "prefill 512", "llama-bench", "decode 64", "llama-bench")
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            release, file = Path(scratch) / "release", Path(scratch) / "model.gguf"
            write_release(release, given(MODELS[name]), filled=True, tokenizer=tokenizer)
            # `convert` gives DeepSeek V4 its MXFP4 experts with BF16 around them.
            for label, *recipe in [("NVFP4", "quantize", "--method", "fast"), ("as converted", "convert")]:
                flags = ["--tokenizer", tokenizer, "--no-verify", "--force", "--mmproj", "none"]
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


def indexer(options: argparse.Namespace) -> None:
    threads = options.threads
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
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
