"""Runs denforge and the outside judges. Shared by the conformance suite and the benchmark."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
ORACLES = Path(os.environ.get("DENFORGE_ORACLES", Path.home() / ".cache/denforge/oracles"))
LLAMA_SOURCE = ORACLES / "llama.cpp"
DENFORGE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/denforge"
# The judges run on the CPU, so denforge must too, whatever cards the machine has.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# What each of the SmolLM2 releases has.
CHECKPOINT_FILES = [
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "README.md",
    "model.safetensors",
]
# gguf-py comes from the same llama.cpp as the programs.
sys.path.insert(0, str(LLAMA_SOURCE / "gguf-py"))


def run(*command: object, codes: tuple[int, ...] = (0,)) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode not in codes:
        shown = " ".join(words)[:500]
        raise RuntimeError(f"{shown} exited with {done.returncode}\n{done.stdout}{done.stderr[-3000:]}")
    return done


def denforge(*arguments: object) -> Any:
    return json.loads(run(DENFORGE, *arguments, "--json").stdout)


def measured(*arguments: object) -> tuple[Any, int]:
    """The report, and the largest resident set. A child of this process would start from its size."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    )
    done = run(sys.executable, "-c", script, DENFORGE, *arguments, "--json")
    return json.loads(done.stdout), 1024 * int(done.stderr.split()[-1])


def verdict(file: Path, reference: Path, *flags: object) -> Any:
    """What `verify` reports, whether the file passes or fails."""
    done = run(DENFORGE, "verify", file, "--reference", reference, *flags, "--json", codes=(0, 1))
    return json.loads(done.stdout)


def llama(program: str, *arguments: object) -> str:
    programs = ORACLES / "build/bin"
    return run("env", f"LD_PRELOAD={programs / 'drain_log.so'}", programs / program, *arguments).stdout


def llama_convert(checkpoint: Path, out: Path, kind: str, *flags: str, splitter: str | None = None) -> None:
    """The converter knows splitters by their vocabulary, so one trained here needs its `splitter` named."""
    script = LLAMA_SOURCE / "convert_hf_to_gguf.py"
    named = (
        f"import runpy, sys; sys.path[:0] = {[str(LLAMA_SOURCE), str(LLAMA_SOURCE / 'gguf-py')]!r}\n"
        f"from conversion.base import TextModel; TextModel.get_vocab_base_pre = lambda *_: {splitter!r}\n"
        # For DeepSeek V3.2 it insists on the release's add_bos_token.
        "from conversion.deepseek import DeepseekV32Model as V32; V32.set_vocab = V32._set_vocab_gpt2\n"
        f"runpy.run_path({str(script)!r}, run_name='__main__')"
    )
    program = ["-c", named] if splitter else [str(script)]
    run(sys.executable, *program, checkpoint, "--outtype", kind, "--outfile", out, *flags)


def llama_nvfp4(source: Path, out: Path) -> None:
    """llama.cpp's own NVFP4, with the same tensor types as denforge's default."""
    types = ["--tensor-type", "blk=nvfp4", "--token-embedding-type", "q8_0"]
    llama("llama-quantize", *types, source, out, "Q8_0")


def llama_benchmark_imatrix(model: Path, text: Path, out: Path, threads: int | None) -> None:
    """The importance matrix that the benchmarks give llama.cpp: 32 windows of 512 tokens."""
    llama("llama-imatrix", "-m", model, "-f", text, "-o", out, "-c", 512, "--chunks", 32, "-t", threads)


def llama_store_logits(model: Path, text: Path, logits: Path, *flags: object) -> None:
    llama("llama-perplexity", "-m", model, "-f", text, "--kl-divergence-base", logits, *flags)


def llama_kld(model: Path, logits: Path, *flags: object) -> float:
    output = llama("llama-perplexity", "-m", model, "--kl-divergence-base", logits, "--kl-divergence", *flags)
    found = re.search(r"Mean\s+KLD:\s+(\S+)", output)
    if found is None:
        raise RuntimeError(f"llama-perplexity printed no mean KLD:\n{output}")
    return float(found[1])


def vllm(out: Path, *arguments: object) -> Any:
    """What vllm_judge.py found for each folder."""
    script = Path(__file__).with_name("vllm_judge.py")
    run("env", f"PYTHONPATH={ORACLES / 'vllm'}", sys.executable, script, out, *arguments)
    return json.loads(out.read_text())


def download(model: str) -> Path:
    """Fetches files by name, since not every mirror of the hub can list a repository's tree."""
    from huggingface_hub import hf_hub_download

    paths = [Path(hf_hub_download(model, name)) for name in CHECKPOINT_FILES]
    return paths[0].parent


def checkpoint_folder(model: str) -> Path:
    """Takes a folder or a Hugging Face id."""
    return Path(model) if Path(model).is_dir() else download(model)
