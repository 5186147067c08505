"""NVFP4 by llm-compressor's GPTQ. It needs an older transformers, so it has its own Python."""

import argparse
import shutil
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "text", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--scheme", choices=["NVFP4A16", "NVFP4"], default="NVFP4A16")
    parser.add_argument("--smooth", type=float, help="SmoothQuant's strength")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.checkpoint)
    ids = tokenizer(options.text.read_text()).input_ids
    windows = [ids[index * WINDOW :][:WINDOW] for index in range(options.windows)]
    # F32 is its fastest type on a processor without BF16 instructions.
    model = AutoModelForCausalLM.from_pretrained(options.checkpoint, dtype=torch.float32)
    recipe = [GPTQModifier(targets="Linear", scheme=options.scheme, ignore=["lm_head"])]
    if options.smooth:
        # It has no mapping for Granite's experts, whose router is no linear layer.
        attention = [[["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"], "re:.*input_layernorm"]]
        mappings = attention if model.config.model_type == "granitemoe" else None
        recipe.insert(0, SmoothQuantModifier(smoothing_strength=options.smooth, mappings=mappings))
    oneshot(
        model=model,
        tokenizer=tokenizer,
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * WINDOW] * len(windows)}),
        recipe=recipe,
        num_calibration_samples=len(windows),
        output_dir=str(options.out),
    )
    # transformers saves SmolLM2's tokenizer without its rule for digits, which denforge's gate refuses.
    shutil.copyfile(options.checkpoint / "tokenizer.json", options.out / "tokenizer.json")


if __name__ == "__main__":
    main()
