"""NVFP4 weights by llm-compressor's GPTQ. It needs an older transformers, so it has its own Python."""

import argparse
import shutil
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "text", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--windows", type=int, default=32)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.checkpoint)
    ids = tokenizer(options.text.read_text()).input_ids
    windows = [ids[index * WINDOW :][:WINDOW] for index in range(options.windows)]
    # F32 is its fastest type on a processor without BF16 instructions.
    model = AutoModelForCausalLM.from_pretrained(options.checkpoint, dtype=torch.float32)
    oneshot(
        model=model,
        tokenizer=tokenizer,
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * WINDOW] * len(windows)}),
        recipe=GPTQModifier(targets="Linear", scheme="NVFP4A16", ignore=["lm_head"]),
        num_calibration_samples=len(windows),
        output_dir=str(options.out),
    )
    # transformers saves SmolLM2's tokenizer without its rule for digits, which denforge's gate refuses.
    shutil.copyfile(options.checkpoint / "tokenizer.json", options.out / "tokenizer.json")


if __name__ == "__main__":
    main()
