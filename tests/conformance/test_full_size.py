"""The released models' true names and shapes, as transformers lists them."""

import math
import os
import shutil

import pytest

from judges import denforge, measured
from releases import (
    CODESTRAL_MAMBA,
    GRANITE_H_SMALL,
    NEMOTRON_NANO_9B,
    NEMOTRON_NANO_30B,
    NORTH_MINI_CODE,
    QWEN4_35B,
    V3,
    V4_FLASH,
    V4_PRO,
    V32,
    V41_FLASH,
    write_release,
)

GIGABYTE = 10**9


RELEASES = {
    "V4-Flash": (V4_FLASH, 284),
    "V4-Pro": (V4_PRO, 1573),
    "North-Mini-Code": (NORTH_MINI_CODE, 30),
    "Codestral-Mamba": (CODESTRAL_MAMBA, 7),
    "V3": (V3, 684),
    "V3.2": (V32, 685),
    "V4.1-Flash": (V41_FLASH, 748),
    "Granite-4.0-H-Small": (GRANITE_H_SMALL, 32),
    "Nemotron-Nano-9B": (NEMOTRON_NANO_9B, 9),
    "Nemotron-3-Nano": (NEMOTRON_NANO_30B, 32),
}


@pytest.mark.parametrize("release", RELEASES)
def test_a_dry_run_accounts_for_every_tensor(tmp_path, small_tokenizer, release):
    config, billions = RELEASES[release]
    tensors = write_release(tmp_path / "release", config, tokenizer=small_tokenizer)
    drafts = {name for name in tensors if name.startswith("mtp.")}
    mixer = {name for name in drafts if "hc_head" in name}
    sizes = {
        name: math.prod(shape) * (2 if dtype == "I8" else 1)
        for name, (dtype, shape) in tensors.items()
        # Scales are no weights, and a file has the product of Engram's two gate weights.
        if name not in mixer and dtype != "F8_E8M0" and not name.endswith(("_scale_inv", ".k_weight"))
    }
    weights = sum(sizes.values())
    assert round(sum(size for name, size in sizes.items() if name not in drafts) / 1e9) == billions
    for command in ("convert", "quantize"):
        plan = denforge(command, tmp_path / "release", "-o", tmp_path / "out.gguf", "--dry-run")
        print(command, {key: plan[key] for key in ("bytes", "peak_memory_bytes", "seconds")})
        assert {dropped["name"] for dropped in plan["dropped"]} == mixer
        assert sum(math.prod(tensor["shape"]) for tensor in plan["tensors"]) == weights
        # Only F32 holds FP8 exactly where its scales are F32.
        widest = 4.01 if command == "convert" and "kv_lora_rank" in config else 2.01
        assert weights * 4.25 / 8 < plan["bytes"] < weights * widest
        # Calibration needs the square of this model's wide networks.
        assert (
            0 < plan["peak_memory_bytes"] < (8 * GIGABYTE if release == "Nemotron-Nano-9B" else plan["bytes"])
        )
    assert os.listdir(tmp_path) == ["release"]


def test_qwen4s_table_of_20_billion_weights_is_streamed(tmp_path):
    tensors = write_release(tmp_path / "release", QWEN4_35B)
    assert (
        round(sum(math.prod(shape) for name, (_, shape) in tensors.items() if ".shard_" in name) / 1e9) == 20
    )
    for flags in ([], ["--bits", 4.5]):
        plan = denforge(
            "quantize",
            tmp_path / "release",
            "-o",
            tmp_path / "out.gguf",
            "--dry-run",
            "--mmproj",
            "none",
            *flags,
        )
        print({key: plan[key] for key in ("bytes", "peak_memory_bytes")})
        assert plan["peak_memory_bytes"] < 16 * GIGABYTE


def test_flash_meets_90_gb(tmp_path):
    write_release(tmp_path / "release", V4_FLASH)
    flags = ["--target-size", "90GB", "--dry-run"]
    plan = denforge("quantize", tmp_path / "release", "-o", tmp_path / "out.gguf", *flags)
    print({key: plan[key] for key in ("bytes", "peak_memory_bytes", "calibration", "label")})
    assert 89.5 * GIGABYTE < plan["bytes"] <= 90 * GIGABYTE


@pytest.fixture
def scratch(tmp_path):
    if shutil.disk_usage(tmp_path).free < 14 * GIGABYTE:
        pytest.skip("a full-size block needs 14 GB of disk")
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_one_flash_block_converts_and_runs_in_8_gb(scratch, small_tokenizer):
    block = V4_FLASH | {
        "num_hidden_layers": 1,
        "compress_ratios": [4],
        "num_hash_layers": 0,
        "num_nextn_predict_layers": 0,
    }
    release, out = scratch / "release", scratch / "out.gguf"
    write_release(release, block, filled=True)
    convert = ["convert", release, "-o", out, "--tokenizer", small_tokenizer, "--windows", 1, "--ctx", 128]
    plan, (report, converting) = denforge(*convert, "--dry-run"), measured(*convert)
    generated, running = measured("run", out, "-p", "One block of many", "-n", 4, "--temp", 0)
    print(f"planned {plan['peak_memory_bytes']}, converting {converting}, running {running}")
    assert report["bytes"] == plan["bytes"] and report["kld"]["mean"] < 1e-6
    assert len(generated["generated_ids"]) == 4
    assert max(converting, running) < 8 * GIGABYTE
    assert converting == pytest.approx(plan["peak_memory_bytes"], rel=0.25)
