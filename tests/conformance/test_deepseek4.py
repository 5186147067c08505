"""DeepSeek V4 against transformers and llama.cpp. The 600 tokens pass every window, ratio and top-k."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from conftest import assert_close, check_everywhere, check_refused_for_gguf_only, check_their_file
from judges import denforge, llama, llama_convert
from make_dsv4 import DEEPSEEK4

SHAPES = {
    "native": ("native", {}),
    "base_ragged_blocks": ("base", {"hidden_size": 192, "q_lora_rank": 160, "moe_intermediate_size": 96}),
    "plain_like_pro": (
        "plain",
        {
            "compress_ratios": [128, 128, 4, 0],
            "num_hidden_layers": 3,
            "num_hash_layers": 1,
            "num_attention_heads": 36,
            "head_dim": 96,
            "o_groups": 3,
            "sliding_window": 128,
            "index_topk": 70,
            "routed_scaling_factor": 2.5,
        },
    ),
    "no_hash_no_yarn_few_iterations": (
        "native",
        {
            "num_hash_layers": 0,
            "rope_scaling": None,
            "hc_sinkhorn_iters": 2,
            "hc_eps": 0.01,
            "num_experts_per_tok": 1,
        },
    ),
}


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny_dsv4, logits, tmp_path, seed, shape):
    storage, changes = SHAPES[shape]
    checkpoint, twin = tiny_dsv4(storage, seed=seed, **changes)
    check_everywhere(checkpoint, logits, tmp_path, logits.transformers(twin))


@pytest.mark.parametrize("original", [True, False])
def test_save_pretrained(tiny_dsv4, logits, tmp_path, original):
    _, twin = tiny_dsv4()
    AutoModelForCausalLM.from_pretrained(twin).save_pretrained(
        tmp_path / "saved", save_original_format=original
    )
    assert_close(logits.transformers(twin), {"saved": logits.denforge(tmp_path / "saved")})


@pytest.mark.parametrize(
    ("reason", "changes"),
    [
        ("index_head_dim", {"head_dim": 64}),
        ("scoring_func", {"scoring_func": "sigmoid"}),
        ("beta_fast", {"rope_scaling": DEEPSEEK4["rope_scaling"] | {"beta_fast": 4, "beta_slow": 0.2}}),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_for_gguf(tiny_dsv4, logits, tmp_path, reason, changes):
    checkpoint, twin = tiny_dsv4(**changes)
    check_refused_for_gguf_only(checkpoint, logits, tmp_path, reason, logits.transformers(twin))


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def test_llama_cpps_own_file_and_its_experts(known_tokenizer, tiny_dsv4, logits, tmp_path):
    checkpoint, twin = tiny_dsv4("mxfp4", known_tokenizer, vocab_size=49152)
    theirs, ours, nvfp4 = (tmp_path / f"{name}.gguf" for name in ("theirs", "ours", "nvfp4"))
    llama_convert(checkpoint, theirs, "f32")
    check_their_file(theirs, checkpoint, logits, logits.transformers(twin))

    denforge("convert", checkpoint, "-o", ours)
    assert "larger than as MXFP4" in denforge("quantize", checkpoint, "-o", nvfp4, "--dry-run")["notes"][0]
    denforge("quantize", checkpoint, "-o", nvfp4, "--calib-tokens", 256, "--no-verify")
    kept, repacked = tensors_of(ours), tensors_of(nvfp4)
    experts = {name: tensor for name, tensor in tensors_of(theirs).items() if "_exps" in name}
    assert len(experts) == 15
    for name, tensor in experts.items():
        assert kept[name].tensor_type == gguf.GGMLQuantizationType.MXFP4
        np.testing.assert_array_equal(kept[name].data, tensor.data)
        values = gguf.dequantize(repacked[name].data, gguf.GGMLQuantizationType.NVFP4)
        scales = repacked[name.replace(".weight", ".scale")].data[:, None, None]
        np.testing.assert_array_equal(values * scales, gguf.dequantize(tensor.data, tensor.tensor_type))


def rewrite(source, out, fields, weight):
    """Copies a GGUF. A field set to None is left out; `weight` gives each tensor's data and type."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(out, "deepseek4")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "denforge.")) and key != "general.architecture" and key not in fields:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, *value)
    for tensor in reader.tensors:
        data, kind = weight(tensor)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_file_shaped_like_those_of_ds4(tiny_dsv4, logits, tmp_path):
    """IQ2_XXS and Q2_K experts, F16 routers and mixers, and a draft block that is declared but absent."""
    checkpoint, _ = tiny_dsv4(moe_intermediate_size=256, num_nextn_predict_layers=0)
    f32, matrix, coarse, ds4, widened = (
        tmp_path / f"{name}.gguf" for name in ("f32", "imatrix", "coarse", "ds4", "widened")
    )
    denforge("convert", checkpoint, "-o", f32, "--type", "f32")
    importance = gguf.GGUFWriter(matrix, "imatrix")
    importance.add_array("imatrix.datasets", ["flat"])
    importance.add_uint32("imatrix.chunk_count", 1)
    importance.add_uint32("imatrix.chunk_size", 512)
    for name in (name for name in tensors_of(f32) if "_exps" in name):
        importance.add_tensor(f"{name}.in_sum2", np.ones((8, 256), np.float32))
        importance.add_tensor(f"{name}.counts", np.ones((8, 1), np.float32))
    importance.write_header_to_file()
    importance.write_kv_data_to_file()
    importance.write_tensors_to_file()
    importance.close()
    types = ["--tensor-type", "ffn_(gate|up)_exps=iq2_xxs", "--tensor-type", "ffn_down_exps=q2_k"]
    llama("llama-quantize", "--imatrix", matrix, *types, f32, coarse, "Q8_0")
    exact = tensors_of(f32)

    def weight(tensor):
        if (
            any(part in tensor.name for part in ("token_embd", "gate_inp", "_fn", "compressor", "indexer"))
            and tensor.data.ndim == 2
        ):
            return exact[tensor.name].data.astype(np.float16), None
        return tensor.data, tensor.tensor_type

    kinds = gguf.GGUFValueType
    quirks = {
        "deepseek4.nextn_predict_layers": (1, kinds.UINT32),
        "deepseek4.swiglu_clamp_shexp": None,
        "deepseek4.embedding_length_out": None,
        "deepseek4.attention.compress_ratios": (DEEPSEEK4["compress_ratios"], kinds.ARRAY, kinds.UINT32),
        "deepseek4.rope.scaling.original_context_length": (256, kinds.UINT64),
    }
    rewrite(coarse, ds4, quirks, weight)
    assert {"IQ2_XXS", "Q2_K", "Q8_0", "F16"} <= {
        tensor.tensor_type.name for tensor in tensors_of(ds4).values()
    }

    def widen(tensor):
        return tensor.data if "tid2eid" in tensor.name else gguf.dequantize(
            tensor.data, tensor.tensor_type
        ), None

    rewrite(ds4, widened, {"deepseek4.rope.scaling.original_context_length": (256, kinds.UINT32)}, widen)
    assert_close(logits.llama(widened), {"ds4": logits.denforge(ds4)})
    assert denforge("verify", ds4)["passed"]
    report = denforge("verify", ds4, "--reference", checkpoint, "--windows", 1, "--max-kld", 2)
    assert report["passed"] and report["kld"]["mean"] > 0.01
    assert len(denforge("run", ds4, "-p", "The", "-n", 3)["generated_ids"]) == 3

    denforge("convert", ds4, "-o", tmp_path / "trip.den")
    denforge("convert", tmp_path / "trip.den", "-o", tmp_path / "back.gguf")
    before, after = (
        {name: t.data.tobytes() for name, t in tensors_of(path).items()}
        for path in (ds4, tmp_path / "back.gguf")
    )
    assert before == after


def test_a_vision_tower_is_left_out(tiny_dsv4, logits, tmp_path):
    checkpoint, twin = tiny_dsv4("plain")
    tower = {name: torch.ones(4, 4) for name in ["vision.blocks.0.attn.wqkv.weight", "aligner.w1.weight"]}
    save_file(load_file(checkpoint / "model.safetensors") | tower, checkpoint / "model.safetensors")
    plan = denforge("convert", checkpoint, "-o", tmp_path / "ours.gguf", "--dry-run")
    assert tower.keys() <= {entry["name"] for entry in plan["dropped"]}
    assert_close(logits.transformers(twin), {"text model": logits.denforge(checkpoint)})
