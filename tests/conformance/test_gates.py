"""The gates that need a trained model, and the figures of the others against transformers."""

import json
import subprocess

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from conftest import EVALUATION_TEXT, Logits
from judges import DENFORGE, denforge

SHORT = ["--ctx", 256, "--kv-tail", 16, "--kv-sink", 4]


def test_needle_finds_codes_through_a_packed_cache_and_negative_shows_that_it_can_fail(smol):
    report = denforge("gate", "negative", smol, *SHORT)
    outcomes = {row["damage"]: row["failure"] for row in report["rows"] if row["gate"] == "needle"}
    assert outcomes["none"] is None
    assert "found 0 codes" in outcomes["weights"] and "found 0 codes" in outcomes["cache"]


def test_needle_fails_on_a_file_that_has_lost_its_attention(smol, tmp_path):
    file = tmp_path / "a.gguf"
    denforge("convert", smol, "-o", file)
    # The same weights under another rotation keep only what is near.
    key = b"llama.rope.freq_base\x06\0\0\0"
    data = bytearray(file.read_bytes())
    at = data.index(key) + len(key)
    data[at : at + 4] = np.float32(10).tobytes()
    file.write_bytes(data)
    command = [DENFORGE, "gate", "needle", file, "--reference", smol, "--ctx", "160", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    retrieved = json.loads(done.stdout)["retrieved"]
    assert done.returncode == 1 and retrieved["candidate"] < retrieved["reference"]


def test_the_figures_of_kv_and_baseline_follow_from_the_logits_of_transformers(smol, tmp_path):
    ids = AutoTokenizer.from_pretrained(smol)(EVALUATION_TEXT.read_text()).input_ids[:256]
    logits, cache = Logits(tmp_path, ids, 256), ["--kv", "nvfp4", *SHORT[2:]]
    exact, packed = (
        torch.tensor(rows).double() for rows in (logits.transformers(smol), logits.denforge(smol, *cache))
    )

    report = denforge("gate", "kv", smol, "--ctx", 256, *cache, "--max-kld", 1)
    p, q = exact[20:-1].log_softmax(-1), packed[20:-1].log_softmax(-1)
    assert report["kld"]["mean"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-2)
    cosine = torch.cosine_similarity(exact[20:-1], packed[20:-1]).mean().item()
    assert report["cosine"]["mean"] == pytest.approx(cosine, abs=1e-4)

    report = denforge(
        "gate", "baseline", smol, "--ctx", 256, "--kv", "f32", "--baseline", tmp_path / "b.json"
    )
    rows, following = exact[128:-1], torch.tensor(ids[129:])
    assert report["perplexity"] == pytest.approx(
        torch.nn.functional.cross_entropy(rows, following).exp().item(), rel=1e-4
    )
    assert report["accuracy"] == pytest.approx((rows.argmax(-1) == following).double().mean().item())
