"""Releases that also take images or sound, with their true names and shapes as transformers lists them."""

import math

import pytest

from judges import denforge
from releases import GEMMA4_26B, GEMMA4_E2B, QWEN35_9B, QWEN35_35B, write_release


@pytest.mark.parametrize(
    ("config", "billions", "towers"),
    [
        (QWEN35_9B, 9, {"vision"}),
        (QWEN35_35B, 35, {"vision"}),
        (GEMMA4_E2B, 5, {"vision", "audio"}),
        (GEMMA4_26B, 25, {"vision"}),
    ],
    ids=["Qwen3.5-9B", "Qwen3.5-35B-A3B", "Gemma-4-E2B", "Gemma-4-26B-A4B"],
)
def test_a_dry_run_keeps_the_text_model_and_names_each_tower(tmp_path, config, billions, towers):
    tensors = write_release(tmp_path / "release", config)
    text = {name for name in tensors if name.startswith(("model.language_model.", "lm_head."))}
    plan = denforge("quantize", tmp_path / "release", "-o", tmp_path / "out.gguf", "--dry-run")
    dropped = {
        entry["name"]: entry["rule"] for entry in plan["dropped"] if not entry["name"].startswith("mtp.")
    }
    assert dropped.keys() == {name for name in tensors if name not in text and not name.startswith("mtp.")}
    assert set(dropped.values()) == {f"the {tower} tower is not part of the text model" for tower in towers}

    # The experts' own factors become tensor scales, and the table of frequencies is new.
    weights = sum(math.prod(tensors[name][1]) for name in text if not name.endswith("per_expert_scale"))
    others = ("rope_freqs.", f"blk.{config['num_hidden_layers']}.")
    planned = sum(
        math.prod(tensor["shape"]) for tensor in plan["tensors"] if not tensor["name"].startswith(others)
    )
    assert planned == weights and round(weights / 1e9) == billions
