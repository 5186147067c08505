"""Crosses each kind of damage with each transform, on four tiny models, and has `verify` judge every file."""

import argparse
import itertools
import json
import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harms import HARMS
from judges import denforge, download, llama, verdict
from make_tiny import FULL, LINEAR, LLAMA, QWEN3MOE, QWEN35, Config, make_tiny
from transforms import TRANSFORMS, Weights

# Rows of 256 fit every type.
SIZES: Config = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 2048}
LLAMA3_ROPE: Config = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
HYBRID: Config = QWEN35 | SIZES | {"layer_types": [LINEAR, FULL], "linear_num_value_heads": 8}
MODELS: dict[str, Config] = {
    "dense": LLAMA
    | SIZES
    | {"tie_word_embeddings": True, "attention_bias": True, "rope_scaling": LLAMA3_ROPE},
    "experts": QWEN3MOE | SIZES | {"num_hidden_layers": 1, "num_experts": 64, "num_experts_per_tok": 4},
    "hybrid": HYBRID,
    "export": HYBRID | {"mtp_num_hidden_layers": 0},
}
CALIBRATED = ["--calib-tokens", "1024"]
# denforge's own files, by their flags. Any other name is a type of llama-quantize.
OWN = {
    "fast": ["--method", "fast"],
    "best": CALIBRATED,
    "best Q2_K": [*CALIBRATED, "--type", "q2_k"],
    "with scales": [*CALIBRATED, "--activations", "fp4"],
}
GGUF_MAKERS = ["BF16", "Q8_0", "best", "Q4_K_M", "with scales", "Q2_K", "fast", "best Q2_K", "Q4_0"]
EXPORT_MAKERS = ["fast", "best", "with scales"]
FLAGS: list[object] = ["--ctx", 64, "--windows", 4]


@dataclass(frozen=True)
class Case:
    model: str
    transform: str
    maker: str
    harm: str | None
    seed: int


def cases(seed: int) -> list[Case]:
    """A sound file from every maker, and each harm under each transform from the makers in turn."""
    found: list[Case] = []
    for model in MODELS:
        makers = EXPORT_MAKERS if model == "export" else GGUF_MAKERS
        # Qwen3.5's heads cannot be rotated.
        transforms = [
            name for name in TRANSFORMS if name != "head rotations" or model in ("dense", "experts")
        ]
        harms = [name for name in HARMS if name != "tower_zeroed" or model == "export"]
        for (row, transform), maker in itertools.product(enumerate(transforms), makers):
            found.append(Case(model, transform, maker, None, seed + row))
        for (row, transform), (column, harm) in itertools.product(enumerate(transforms), enumerate(harms)):
            maker = makers[(seed + row + column) % len(makers)]
            found.append(Case(model, transform, maker, harm, 1000 * seed + len(found)))
    return found


class Campaign:
    def __init__(self, folder: Path, tokenizer: Path) -> None:
        self.folder = folder
        self.sources = {}
        for name, config in MODELS.items():
            weights = Weights(make_tiny(folder / "random", config, tokenizer), seed=0)
            # With flatter logits, no type is too coarse for a random model.
            weights.tensors[weights.final_norm] *= 0.25
            self.sources[name] = weights.save(folder / name, "bfloat16")

    def checkpoint(self, case: Case, dtype: str) -> Path | None:
        """`None` if the model lacks what the harm needs."""
        weights = Weights(self.sources[case.model], case.seed)
        for transform in TRANSFORMS[case.transform]:
            transform(weights)
        if case.harm and not HARMS[case.harm](weights):
            return None
        return weights.save(self.folder / "changed", dtype)

    def file(self, case: Case, checkpoint: Path) -> Path:
        out = self.folder / "file.gguf"
        common = ["--no-verify", "--force", "--mmproj", "none"]
        if case.model == "export":
            out = self.folder / "file"
            shutil.rmtree(out, ignore_errors=True)
            common = ["--no-verify", "--format", "compressed-tensors"]
        if case.maker in OWN:
            denforge("quantize", checkpoint, "-o", out, *OWN[case.maker], *common)
        else:
            denforge("convert", checkpoint, "-o", self.folder / "f32.gguf", "--type", "f32", *common)
            llama("llama-quantize", self.folder / "f32.gguf", out, case.maker)
        return out

    def judge(self, case: Case) -> tuple[bool, Any] | None:
        """Whether the verdict is right, and the report. Damage must be found with no help from the KLD."""
        checkpoint = self.checkpoint(case, "bfloat16" if case.seed % 2 else "float32")
        if checkpoint is None:
            return None
        flags = [*FLAGS, "--max-kld", 1e9] if case.harm else FLAGS
        report = verdict(self.file(case, checkpoint), self.sources[case.model], *flags)
        return report["passed"] != bool(case.harm), report


def small_tokenizer(folder: Path) -> Path:
    """SmolLM2's first tokens, which leave the embedding's last rows unused."""
    tokenizer = json.loads((download("HuggingFaceTB/SmolLM2-135M-Instruct") / "tokenizer.json").read_text())
    model = tokenizer["model"]
    model["vocab"] = {token: number for token, number in model["vocab"].items() if number < 2000}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    model["merges"] = [
        pair for pair in pairs if all(token in model["vocab"] for token in [*pair, "".join(pair)])
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the files, of which only the last is kept")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="takes the cases whose description has this")
    options = parser.parse_args()
    torch.set_num_threads(1)
    campaign = Campaign(options.folder, small_tokenizer(options.folder / "tokenizer"))
    outcomes: Counter[str] = Counter()
    for case in cases(options.seed):
        judged = campaign.judge(case) if options.only in str(case) else None
        if judged is None:
            continue
        is_right, report = judged
        outcome = "passed" if report["passed"] else "failed"
        outcomes[f"{'damaged' if case.harm else 'sound'}, {outcome}"] += 1
        if not is_right:
            print(
                case,
                [f"{failure['subject']}: {failure['problem']}" for failure in report["failures"][:3]],
                flush=True,
            )
    print(dict(outcomes))
    sys.exit(outcomes["damaged, passed"] + outcomes["sound, failed"] > 0)


if __name__ == "__main__":
    main()
