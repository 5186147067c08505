"""Split and edited files as llama.cpp reads them, parts under a real Slurm, and the release archive."""

import shutil
import sys

import gguf
import numpy as np

from conftest import assert_close
from judges import DENFORGE, ROOT, denforge, llama, run

FAST = ["--method", "fast", "--no-verify"]


def test_llama_cpp_loads_our_shards_and_we_load_its_own(tiny, logits, tmp_path):
    checkpoint, whole = tiny(), tmp_path / "whole.gguf"
    denforge("quantize", checkpoint, "-o", whole, *FAST)
    expected = logits.llama(whole)
    # At the smaller size, the keys and every tensor have a file to themselves.
    for size in [whole.stat().st_size // 3, 1]:
        ours = denforge(
            "quantize", checkpoint, "-o", tmp_path / "ours.gguf", "--split-size", size, "--force", *FAST
        )
        assert ours["shards"] > 2
        np.testing.assert_array_equal(logits.llama(ours["file"]), expected)
    llama("llama-gguf-split", "--merge", ours["file"], tmp_path / "merged.gguf")
    assert denforge("diff", whole, tmp_path / "merged.gguf")["identical"]

    # This parts some weights from their scales.
    llama("llama-gguf-split", "--split-max-tensors", 3, whole, tmp_path / "theirs")
    theirs = min(tmp_path.glob("theirs-*"))
    assert denforge("diff", whole, theirs)["identical"]
    denforge("edit", theirs, "--set", "general.name=other")
    np.testing.assert_array_equal(logits.llama(theirs), expected)


def test_an_edit_keeps_every_tensor_of_another_tools_file(tiny, logits, tmp_path):
    f32, theirs, edited = (tmp_path / f"{name}.gguf" for name in ["f32", "theirs", "edited"])
    denforge("convert", tiny(), "-o", f32, "--type", "f32")
    llama("llama-quantize", f32, theirs, "Q4_K_M")
    (tmp_path / "a.jinja").write_text("{{ messages[0].content }}")
    denforge("edit", theirs, "-o", edited, "--chat-template", tmp_path / "a.jinja", "--stop-token", 7)
    before, after = gguf.GGUFReader(theirs), gguf.GGUFReader(edited)
    assert after.fields["tokenizer.chat_template"].contents() == "{{ messages[0].content }}"
    assert after.fields["tokenizer.ggml.eos_token_id"].contents() == 7
    assert after.data[after.data_offset :].tobytes() == before.data[before.data_offset :].tobytes()
    assert_close(logits.llama(theirs), {"edited": logits.llama(edited)})


def test_a_job_array_on_slurm_gives_the_bytes_of_a_single_run(tiny, tmp_path, monkeypatch):
    checkpoint, single, merged = (
        tiny(num_hidden_layers=3),
        tmp_path / "single.gguf",
        tmp_path / "on slurm.gguf",
    )
    denforge("quantize", checkpoint, "-o", single, *FAST)
    monkeypatch.setenv("DENFORGE", str(DENFORGE))
    submit = [
        ROOT / "scripts/slurm/quantize.sh",
        checkpoint,
        merged,
        3,
        "--method",
        "fast",
        "--",
        "--windows",
        2,
    ]
    wait = '"$@" && while [ -n "$(squeue --noheader)" ]; do sleep 0.5; done'
    run(ROOT / "scripts/slurm/with-one-node.sh", "timeout", 300, "sh", "-c", wait, "-", *submit)
    (folder,) = tmp_path.glob("*.parts-*")
    assert sorted(path.name for path in folder.iterdir()) == ["1.log", "2.log", "3.log", "merge.log"]
    assert "mean KLD" in (folder / "merge.log").read_text()
    assert merged.read_bytes() == single.read_bytes()


def test_the_archive_runs_the_main_job_from_an_empty_folder(tiny, tmp_path, monkeypatch):
    checkpoint, empty = tiny(), tmp_path / "empty"
    shutil.unpack_archive(
        run(ROOT / "scripts/package.sh", tmp_path).stdout.strip(), tmp_path / "unpacked", filter="data"
    )
    (root,) = (tmp_path / "unpacked").iterdir()
    run("bash", "-n", root / "completions/denforge.bash")
    empty.mkdir()
    monkeypatch.chdir(empty)
    done = run("env", "-i", root / "denforge", "quantize", checkpoint, "-o", "a.gguf", "--calib-tokens", 1024)
    assert done.stdout.startswith("PASSED") and [path.name for path in empty.iterdir()] == ["a.gguf"]


def test_the_wheel_installs_the_program_into_a_fresh_environment(tiny, tmp_path, monkeypatch):
    checkpoint = tiny()
    monkeypatch.chdir(ROOT)
    run(sys.executable, "-m", "maturin", "build", "--release", "--out", tmp_path / "dist")
    monkeypatch.chdir(tmp_path)
    run(sys.executable, "-m", "venv", "fresh")
    run("fresh/bin/pip", "install", "--no-index", "--find-links", "dist", "denforge")
    done = run(
        "env", "-i", "fresh/bin/denforge", "quantize", checkpoint, "-o", "a.gguf", "--calib-tokens", 1024
    )
    assert done.stdout.startswith("PASSED")
