"""The backward pass against PyTorch's, on models that between them use every adjoint."""

import json

import numpy as np
import pytest
import torch

import families
import make_tiny
from conftest import VOCABULARY, reference_model
from judges import DENFORGE, run

MODELS = {
    "llama": make_tiny.LLAMA,
    "softmax router": make_tiny.MIXTRAL,
    "centred norms and a sigmoid router": make_tiny.COHERE2MOE,
    "delta rule and gates": make_tiny.QWEN35MOE,
    "scan": make_tiny.MAMBA2,
    "squared relu": make_tiny.NEMOTRON_MOE,
    "latent attention": make_tiny.DEEPSEEK3,
    "indexer": make_tiny.DEEPSEEK32 | {"index_topk": 16, "index_n_heads": 16},
    "gelu and soft cap": make_tiny.GEMMA4MOE,
    "lent keys": make_tiny.GEMMA4_SMALL,
    "sinks and clamps": families.GPT_OSS,
    "growing rotation": families.MISTRAL3,
}
# Their matrices have the same rows in both programs, if in another order.
SAME_ROWS = ("llama", "softmax router")


def first_layer(model):
    modules = model.named_modules()
    return next(own for name, own in modules if name.endswith("layers") and "tower" not in name)[0]


def by_pytorch(model, windows, loss):
    """The gradient of the first layer's input. The parameters get theirs too."""
    inputs = []

    def keep(_, arguments):
        # A copy, because Gemma 4 also makes its per-layer inputs of this tensor.
        own = arguments[0].clone()
        own.retain_grad()
        inputs.append(own)
        return (own, *arguments[1:])

    first_layer(model).register_forward_pre_hook(keep)
    logits = torch.cat([model(torch.tensor([window]), use_cache=False).logits[0] for window in windows])
    (logits * torch.tensor(loss)).sum().backward()
    return torch.cat([own.grad[0] for own in inputs]).numpy()


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_pytorchs(name, tiny, gemma4_tokenizer, small_tokenizer, tmp_path):
    is_gemma = MODELS[name]["model_type"].startswith("gemma4")
    checkpoint = tiny(gemma4_tokenizer if is_gemma else small_tokenizer, base=MODELS[name])
    random = np.random.default_rng(0)
    windows = [random.integers(0, VOCABULARY, length).tolist() for length in (110, 1, 30)]
    loss = random.integers(-3, 4, (141, VOCABULARY))
    given = tmp_path / "given.json"
    given.write_text(json.dumps({"windows": windows, "loss": loss.ravel().tolist()}))
    found = json.loads(run(DENFORGE.with_name("denforge-gradients"), checkpoint, given).stdout)

    model = reference_model(checkpoint)
    expected = by_pytorch(model, windows, loss)
    # Some models carry more than the residual from stage to stage.
    of_input = np.reshape(found["input"], (len(expected), -1))[:, : expected.shape[1]]
    assert distance(of_input, expected) < 1e-3
    if name in SAME_ROWS:
        matrices = [own for key, own in model.named_parameters() if own.dim() > 1 and "embed" not in key]
        rows = torch.cat([(own * own.grad).sum(-1).ravel() for own in matrices]).detach().numpy()
        # denforge gives none for an expert that no token reached.
        of_rows = np.pad(found["rows"], (0, len(rows) - len(found["rows"])))
        assert distance(np.sort(of_rows), np.sort(rows)) < 1e-3
