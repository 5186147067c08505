"""The outside judges' results reach the suite whole."""

import os

import pytest

from conftest import EVALUATION_TEXT
from judges import denforge, llama_kld, llama_store_logits


def test_the_result_is_printed_though_the_log_thread_is_starved(tiny, tmp_path):
    model, stored = tmp_path / "f32.gguf", tmp_path / "logits"
    flags = ["-c", 256, "--chunks", 1, "-t", 1]
    denforge("convert", tiny(), "-o", model, "--type", "f32")
    llama_store_logits(model, EVALUATION_TEXT, stored, *flags)

    # On one core under this policy, which children inherit, a thread runs only while the others wait.
    cores, policy, priority = os.sched_getaffinity(0), os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    except OSError:
        pytest.skip("real-time scheduling is not permitted")
    try:
        os.sched_setaffinity(0, {min(cores)})
        assert llama_kld(model, stored, *flags) == pytest.approx(0, abs=1e-4)
    finally:
        os.sched_setaffinity(0, cores)
        os.sched_setscheduler(0, policy, priority)
