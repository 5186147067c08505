"""A power cut cannot be staged, so this watches the order of the system calls."""

from pathlib import Path

import pytest

from judges import DENFORGE, denforge, run


@pytest.mark.parametrize("flags", [[], ["--split-size", "1MB"]])
def test_data_is_on_disk_before_it_replaces_an_older_output(tiny, tmp_path, flags):
    spy = tmp_path / "flush_log.so"
    run("c++", "-shared", "-fPIC", Path(__file__).with_name("flush_log.cpp"), "-o", spy, "-ldl")
    command = ["convert", tiny(), "-o", tmp_path / "a.gguf", "--force"]
    denforge(*command)
    calls = run("env", f"LD_PRELOAD={spy}", DENFORGE, *command, *flags).stderr.splitlines()
    moves = [
        index for index, call in enumerate(calls) if call.startswith("RENAME") and call.endswith(".gguf")
    ]
    assert len(moves) == len(list(tmp_path.glob("*.gguf"))) > len(flags) // 2
    for index in moves:
        assert f"FLUSH {calls[index].split()[1]}" in calls[: moves[0]]
    assert f"FLUSH {tmp_path}" in calls[moves[-1] :]
