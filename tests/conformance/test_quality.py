"""Guards on the KLD that calibration reaches on trained weights, those of SmolLM2-135M-Instruct."""

import platform

import gguf
import pytest

from judges import denforge

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the figures are for AVX2")

# Mean KLDs, with the options of the tests below. They hold for the text that the model writes today.
RECORDED_DEFAULT = 0.0613
RECORDED_MIX = 0.1219
# The solver's products follow the processor, and their last bits change some roundings.
SLACK = 1.04


@pytest.fixture(autouse=True)
def same_calibration_text(monkeypatch):
    """The model writes most of the text, and other kernels would sample other tokens."""
    monkeypatch.setenv("DENFORGE_ISA", "avx2")


def test_the_default_method_is_no_worse_than_recorded(smol, tmp_path):
    report = denforge("quantize", smol, "-o", tmp_path / "a.gguf", "--calib-tokens", 4096)
    print(report["kld"], report["control"])
    assert report["bytes"] < 92.5e6 and report["kld"]["mean"] < SLACK * RECORDED_DEFAULT


def test_a_mix_under_four_bits_is_no_worse_than_recorded(smol, tmp_path):
    """Only the rows of ffn_down fit such types. The rest is held in Q8_0, so the KLD is the mix's own."""
    file, held = tmp_path / "a.gguf", "attn|ffn_gate|ffn_up|token_embd=q8_0"
    flags = ["--target-size", "126.6MB", "--tensor-type", held, "--calib-tokens", 2048]
    report = denforge("quantize", smol, "-o", file, *flags)
    mixed = [tensor for tensor in gguf.GGUFReader(file).tensors if "ffn_down" in tensor.name]
    bits = 8 * sum(tensor.n_bytes for tensor in mixed) / sum(tensor.n_elements for tensor in mixed)
    types = {tensor.tensor_type.name for tensor in mixed}
    print(report["kld"], report["control"], bits, types)
    assert bits < 3.05 and len(types) > 2 and report["kld"]["mean"] < SLACK * RECORDED_MIX
