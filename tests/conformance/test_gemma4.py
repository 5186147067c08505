"""Gemma 4, dense and with experts, against transformers and llama.cpp."""

from contextlib import ExitStack

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from conftest import (
    assert_close,
    check_refused_for_gguf_only,
    check_their_file,
    logits_everywhere,
    reference_model,
)
from judges import denforge, llama_convert
from make_tiny import FULL, GEMMA4, GEMMA4_SMALL, GEMMA4MOE, SLIDING

# What is left of llama.cpp's error once GELU is rounded as there: a few values still round the other way.
GELU_TOLERANCE = 0.02
# That error may swap two experts whose scores are this close.
NEAR_TIE = 5e-3
SHAPES = {
    "dense": GEMMA4,
    "experts": GEMMA4MOE,
    "small": GEMMA4_SMALL,
    "unified": GEMMA4
    | {
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "model_type": "gemma4_unified",
        "hidden_size_per_layer_input": None,
        "vision_config": {"mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
    },
    "text_alone_separate_experts_defaults": GEMMA4MOE
    | dict.fromkeys(
        ["vision_config", "layer_types", "rope_parameters", "global_head_dim", "final_logit_softcapping"]
    )
    | {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "hidden_size": 90,
        "num_hidden_layers": 7,
        "moe_intermediate_size": 37,
        "attention_k_eq_v": None,
        "tie_word_embeddings": False,
    },
}


def fuse_experts(checkpoint):
    """transformers reads this architecture's experts only as stacks."""
    tensors = load_file(checkpoint / "model.safetensors")
    for stem in {name.partition(".experts.0.")[0] for name in tensors if ".experts.0." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}.experts.{expert}.{part}_proj.weight") for expert in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {
            f"{stem}.experts.gate_up_proj": torch.cat([gate, up], 1),
            f"{stem}.experts.down_proj": down,
        }
    save_file(tensors, checkpoint / "model.safetensors")


def round_as_ggml(gelu, inputs, output):
    """On a CPU, it looks GELU up in F16."""
    return torch.where(inputs[0].abs() < 10, gelu.forward(inputs[0].half().float()).half().float(), output)


def logits_with_swaps(model, logits, swaps):
    """Each of `swaps` is a router and a row, where the best expert not chosen wins a near tie."""

    def favour(router):
        windows = iter(range(0, len(logits.ids), logits.window))

        def hook(_module, _inputs, scores):
            first = next(windows)
            for row in (row - first for own, row in swaps if own is router):
                if 0 <= row < len(scores):
                    scores[row, scores[row].topk(router.config.top_k_experts + 1).indices[-1]] += NEAR_TIE

        return router.proj.register_forward_hook(hook)

    with ExitStack() as hooks:
        for router in {router for router, _ in swaps}:
            hooks.enter_context(favour(router))
        return logits.of_model(model)


def assert_close_to_llama_cpp(checkpoint, logits, found, tolerance=GELU_TOLERANCE):
    """In every row. Where the first one that is off has a near tie, transformers settles it the other way."""
    model = reference_model(checkpoint)
    for gelu in {module.act_fn for module in model.modules() if hasattr(module, "act_fn")}:
        gelu.register_forward_hook(round_as_ggml)
    routers = [module.router for module in model.modules() if hasattr(module, "router")]

    def errors(swaps):
        return np.abs(found - logits_with_swaps(model, logits, swaps)).max(axis=1)

    swaps = []
    while not (is_close := errors(swaps) < tolerance).all():
        row = int(is_close.argmin())
        mending = [router for router in routers if errors([*swaps, (router, row)])[row] < tolerance]
        assert mending, f"row {row} is off by {errors(swaps)[row]}, and no near tie explains it"
        swaps.append((mending[0], row))
    print(f"llama.cpp's largest error: {errors(swaps).max():.1e}, with {len(swaps)} near ties swapped")


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_logits(tiny, logits, tmp_path, seed, shape):
    checkpoint = tiny(base=SHAPES[shape], seed=seed)
    found = logits_everywhere(checkpoint, logits, tmp_path)
    fuse_experts(checkpoint)
    assert_close_to_llama_cpp(checkpoint, logits, found.pop("llama.cpp"))
    assert_close(logits.transformers(checkpoint), found)


def test_sharing_that_llama_cpp_would_get_wrong_is_refused_for_gguf(tiny, logits, tmp_path):
    checkpoint = tiny(base=GEMMA4_SMALL, layer_types=[SLIDING, FULL, SLIDING, FULL, SLIDING, FULL])
    check_refused_for_gguf_only(checkpoint, logits, tmp_path, "num_kv_shared_layers")


def test_llama_cpps_own_file(gemma4_tokenizer, tiny, logits, tmp_path):
    """With fused experts under their scales, and the unused keys that the small releases keep."""
    experts = {key: GEMMA4MOE[key] for key in GEMMA4MOE.keys() - GEMMA4.keys()}
    checkpoint, theirs = tiny(gemma4_tokenizer, base=GEMMA4_SMALL | experts), tmp_path / "theirs.gguf"
    tensors = load_file(checkpoint / "model.safetensors")
    for stem in ("k_proj", "v_proj", "k_norm"):
        own, shared = (f"model.language_model.layers.{layer}.self_attn.{stem}.weight" for layer in (2, 5))
        tensors[shared] = tensors[own].flip(0)
    save_file(tensors, checkpoint / "model.safetensors")
    llama_convert(checkpoint, theirs, "f32")
    names = {tensor.name for tensor in gguf.GGUFReader(theirs).tensors}
    assert {"blk.0.ffn_gate_up_exps.weight", "blk.0.ffn_down_exps.scale", "blk.5.attn_k.weight"} <= names
    check_their_file(theirs, checkpoint, logits, logits.transformers(checkpoint))


def test_llama_cpp_applies_the_scales_of_experts_that_keep_their_type(tiny, logits, tmp_path):
    checkpoint, ours = (
        tiny(base=GEMMA4MOE, num_hidden_layers=2, layer_types=[SLIDING, FULL]),
        tmp_path / "ours.gguf",
    )
    denforge("convert", checkpoint, "-o", ours, "--type", "f32", "--tensor-type", "ffn_down_exps=bf16")
    assert "blk.0.ffn_down_exps.scale" in {tensor.name for tensor in gguf.GGUFReader(ours).tensors}
    # ggml also rounds the inputs of a BF16 matrix.
    assert_close_to_llama_cpp(checkpoint, logits, logits.llama(ours), tolerance=0.05)


def test_save_pretrained(tiny, logits, tmp_path):
    checkpoint = tiny(base=GEMMA4MOE)
    AutoModelForCausalLM.from_pretrained(checkpoint).save_pretrained(tmp_path / "saved")
    assert "per_layer_config" in (tmp_path / "saved/config.json").read_text()
    assert_close(logits.transformers(checkpoint), {"saved": logits.denforge(tmp_path / "saved")})
