"""What --fit predicts, against what llama.cpp allocates; and importance matrices, against llama-imatrix's."""

import numpy as np
import pytest

from conftest import TRAINING_TEXT
from judges import DENFORGE, denforge, llama, run
from llama_memory import allocated, write_hollow
from make_tiny import LLAMA, MIXTRAL
from releases import GRANITE_H_SMALL, write_release

GIGABYTE = 10**9
SHARED = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 131072, "num_key_value_heads": 4}
DENSE = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "num_attention_heads": 32,
}
DENSE |= SHARED | {"intermediate_size": 14336, "num_hidden_layers": 40}
MOE = DENSE | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 2048}
MOE |= {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "norm_topk_prob": True}


def plan_of(folder, *flags):
    return denforge("quantize", folder, "-o", folder / "a.gguf", "--dry-run", "--method", "fast", *flags)


@pytest.mark.parametrize(
    ("config", "least"), [(DENSE, 6), (GRANITE_H_SMALL, 16), (MOE, 9)], ids=["dense", "hybrid", "moe"]
)
def test_the_file_fills_the_memory_and_llama_cpp_stays_within_it(tmp_path, config, least):
    write_release(tmp_path / "release", config)
    for context, gigabytes in [(4096, least), (32768, least + 3), (100_000, least + 8)]:
        plan = plan_of(tmp_path / "release", "--fit", f"{gigabytes}GB", "--context", context)
        found = allocated(write_hollow(tmp_path / "release", plan, tmp_path / f"{context}.gguf"), context)
        print(context, found, plan["memory"])
        assert sum(found.values()) <= plan["memory"]["total"] <= gigabytes * GIGABYTE
        assert sum(found.values()) > 0.97 * gigabytes * GIGABYTE


def test_routed_experts_go_to_the_host_a_block_at_a_time(tmp_path):
    from gguf import GGUFReader

    write_release(tmp_path / "release", MOE)
    flags = ["--fit", "5GB+8GB", "--context", 16384]
    plan = plan_of(tmp_path / "release", *flags)
    file = write_hollow(tmp_path / "release", plan, tmp_path / "hollow.gguf")
    blocks = plan["memory"]["cpu_moe_blocks"]

    def is_on_host(name):
        return name == "token_embd.weight" or ("_exps" in name and int(name.split(".")[1]) < blocks)

    on_host = sum(int(tensor.n_bytes) for tensor in GGUFReader(file).tensors if is_on_host(tensor.name))
    on_card = sum(allocated(file, 16384).values()) - on_host
    assert on_host <= 8 * GIGABYTE and on_card <= 5 * GIGABYTE and on_host + on_card > 0.97 * 13 * GIGABYTE
    command = [DENFORGE, "quantize", tmp_path / "release", "-o", tmp_path / "a.gguf", "--dry-run"]
    assert f"-c 16384 -np 1 -fa on -ngl 999 --n-cpu-moe {blocks}" in run(*command, *flags).stdout
    assert "lower --context" in run(*command, "--fit", "2GB+64GB", "--context", 32768, codes=(2,)).stderr
    assert "--fit" in run(*command, "--target-size", "16GB", "--ctx", 32768).stderr


@pytest.mark.parametrize("config", [LLAMA, MIXTRAL], ids=["dense", "moe"])
def test_an_importance_matrix_is_llama_imatrixs_and_llama_quantize_takes_it(tiny, tmp_path, config):
    from gguf import GGUFReader

    checkpoint, source = tiny(base=config), tmp_path / "source.gguf"
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    denforge("convert", checkpoint, "-o", source)
    flags = ["--calib", TRAINING_TEXT, "--calib-tokens", 8192, "--no-verify"]
    denforge("quantize", checkpoint, "-o", tmp_path / "a.gguf", "--save-imatrix", ours, *flags)
    llama("llama-imatrix", "-m", source, "-f", TRAINING_TEXT, "-o", theirs, "-c", 512, "--chunks", 8)
    found, expected = (
        {tensor.name: tensor.data for tensor in GGUFReader(file).tensors} for file in (ours, theirs)
    )
    names = [
        name.removesuffix(".in_sum2") for name in expected if ".in_sum2" in name and "gate_inp" not in name
    ]
    assert len(names) >= 14
    for name in names:
        a, b = (
            np.reshape(data[f"{name}.in_sum2"], (data[f"{name}.counts"].size, -1))
            for data in (found, expected)
        )
        a, b = a / found[f"{name}.counts"].reshape(-1, 1), b / expected[f"{name}.counts"].reshape(-1, 1)
        # The two texts are only partly the same.
        assert np.median(np.abs(np.log(a / b))) < 0.3, name
    assert "importance matrix entries" in llama(
        "llama-quantize", "--imatrix", ours, source, tmp_path / "b.gguf", "IQ4_NL"
    )
