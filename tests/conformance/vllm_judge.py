"""Has vLLM's own code build and load compressed-tensors folders on the CPU, and says what it found.

Its compiled kernels are absent here. So NVFP4 layers use its emulation, attention is PyTorch's, and only
models with neither experts nor recurrent layers are run. It has its own Python packages.
"""

# The environment must be set before vLLM is imported.
# ruff: noqa: E402
import argparse
import json
import os
import sys
import tempfile
import traceback
from collections import Counter
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import transformers.image_processing_utils  # noqa: F401 (it must see that torchvision is absent)
from torch.nn.functional import scaled_dot_product_attention

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR", "TORCHDYNAMO_DISABLE": "1"}
# Models with towers import this for their images, which are never looked at here.
ABSENT = ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"]
ABSENT += ["vllm.tokenizers.mistral", "vllm.transformers_utils.processors.pixtral"]
ABSENT += [
    f"mistral_common{part}"
    for part in ("", ".protocol.instruct.chunk", ".protocol.instruct.messages", ".protocol.instruct.request")
]
for absent in ABSENT:
    sys.modules[absent] = MagicMock(__spec__=ModuleSpec(absent, None))

from vllm import config as configs
from vllm import distributed
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.linear.nvfp4.emulation import EmulationNvFp4LinearKernel
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform

SCHEMES = "vllm.model_executor.layers.quantization.compressed_tensors"


def stand_ins() -> list[Any]:
    """For the choices of kernels, all of which need a GPU."""
    dense = f"{SCHEMES}.schemes.compressed_tensors_"
    experts = f"{SCHEMES}.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4"
    backend = current_platform.get_attn_backend_cls
    return [
        # On a CPU it has no backend for sparse attention. Loading takes any.
        patch.object(
            type(current_platform),
            "get_attn_backend_cls",
            lambda _, chosen, attn_selector_config, **rest: backend(
                chosen, attn_selector_config._replace(use_sparse=False), **rest
            ),
        ),
        patch("vllm.v1.attention.backends.mla.cpu_mla.CPUMLAImpl.is_sparse", True),
        patch("torch.cuda.Event"),
        patch("torch.cuda.Stream"),
        patch("vllm.config.model.processor_has_attr", return_value=False),
        patch.object(type(current_platform), "check_and_update_config"),
        # It would import itself again for each architecture.
        patch("vllm.model_executor.models.registry._run_in_subprocess", lambda work: work()),
        patch(
            f"{dense}w4a4_nvfp4.init_nvfp4_linear_kernel", lambda **_: EmulationNvFp4LinearKernel(MagicMock())
        ),
        patch(f"{dense}w8a16_fp8.init_wfp8_a16_linear_kernel"),
        patch(f"{experts}.select_nvfp4_moe_backend", return_value=(MagicMock(), MagicMock())),
        patch(f"{SCHEMES}.compressed_tensors.CompressedTensorsConfig._check_scheme_supported"),
    ]


def configure(folder: Path, drafts: bool) -> Any:
    model = configs.ModelConfig(
        str(folder),
        # Qwen 4 takes no other type.
        dtype="bfloat16" if "qwen4" in (folder / "config.json").read_text() else "float32",
        skip_tokenizer_init=True,
        max_model_len=1024,
        enforce_eager=True,
        language_model_only=True,
    )
    speculation = (
        configs.SpeculativeConfig(
            method="mtp",
            num_speculative_tokens=1,
            target_model_config=model,
            target_parallel_config=configs.ParallelConfig(),
        )
        if drafts
        else None
    )
    return configs.VllmConfig(
        model_config=model,
        speculative_config=speculation,
        # Or else Qwen 4's table would be in pinned memory.
        engram_config=configs.EngramConfig(cpu_offload=False)
        if "qwen4" in model.hf_config.model_type
        else None,
        # This refuses a checkpoint that leaves any parameter without a value.
        load_config=configs.LoadConfig(
            model_loader_extra_config={"enable_weights_track": True}, use_tqdm_on_load=False
        ),
        compilation_config=configs.CompilationConfig(custom_ops=["none"]),
    )


def load(config: Any, model: Any) -> Any:
    network = initialize_model(config, model_config=model)
    # It makes room for the experts' input scales even where it will not use them.
    for module in network.modules():
        if getattr(getattr(module, "quant_method", None), "use_a16", False):
            del module.w13_input_global_scale, module.w2_input_global_scale
    loader = get_model_loader(config.load_config)
    # This model's loader does not report the experts that it has loaded, so their values must show it.
    if model.hf_config.model_type == "granitemoehybrid":
        experts = {name: weight for name, weight in network.named_parameters() if ".experts." in name}
        for weight in experts.values():
            weight.data.zero_()
        report = network.load_weights

        def is_filled(weight: Any) -> bool:
            return all(expert.float().any() for expert in weight.data)

        network.load_weights = lambda weights: (
            report(weights) | {name for name, weight in experts.items() if is_filled(weight)}
        )
    loader.load_weights(network, model)
    return network


def count_schemes(network: Any) -> Counter[str]:
    """vLLM only warns of fused layers with different scales, and then computes with the wrong ones."""
    counts: Counter[str] = Counter()
    for name, module in network.named_modules():
        own = dict(module.named_parameters(recurse=False))
        for key, scales in own.items():
            is_fused = key in ("weight_global_scale", "input_global_scale") or "w13_" in key
            if is_fused and key.endswith("global_scale") and (scales != scales[..., :1]).any():
                raise ValueError(f"the parts of {name} differ in {key}")
        if "w2_weight_packed" in own:
            counts["wide experts" if module.quant_method.use_a16 else "fp4 experts"] += 1
        elif "weight_packed" in own:
            counts["fp4" if "input_global_scale" in own else "wide"] += 1
        elif "weight_scale" in own:
            counts["fp8"] += 1
    return counts


def attend(layer: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
    q, k, v = (x.reshape(len(x), -1, layer.head_size).transpose(0, 1) for x in (query, key, value))
    mixed = scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.impl.scale, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def logits_of(config: Any, network: Any, tokens: Any) -> Any:
    for module in network.modules():
        if hasattr(module, "scheme"):
            module.scheme.process_weights_after_loading(module)
        module.cpu_linear = torch.nn.functional.linear
    with patch.object(Attention, "forward", attend), set_forward_context(None, config), torch.no_grad():
        return network.compute_logits(network(tokens, torch.arange(len(tokens))))


def judge(folder: Path, tokens: Path | None) -> dict[str, Any]:
    has_draft = "mtp_num_hidden_layers" in (folder / "config.json").read_text()
    config = configure(folder, has_draft)
    with configs.set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        try:
            distributed.initialize_model_parallel()
            network = load(config, config.model_config)
            found = {"schemes": count_schemes(network)}
            if has_draft:
                found["draft"] = count_schemes(load(config, config.speculative_config.draft_model_config))
            if tokens:
                ids = torch.from_numpy(np.fromfile(tokens, np.int32)).long()
                logits_of(config, network, ids).numpy().tofile(folder.with_suffix(".logits"))
            return found
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="for the JSON")
    parser.add_argument("--load", type=Path, nargs="+", default=[])
    parser.add_argument("--run", type=Path, nargs="+", default=[], help="each gets a file FOLDER.logits")
    parser.add_argument("--tokens", type=Path, help="32-bit ids")
    options = parser.parse_args()
    for stand_in in stand_ins():
        stand_in.start()
    results = {}
    for folder in options.load + options.run:
        try:
            results[str(folder)] = judge(folder, options.tokens if folder in options.run else None)
        except Exception:
            results[str(folder)] = {"error": traceback.format_exc()}
    options.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
