"""Seeded damage to a checkpoint before it is rounded, so that the file's checksums and records are valid.

Each kind is plainly beyond the error of any type from Q2_K up. It returns whether it could be done.
"""

from collections.abc import Callable
from typing import Any

import torch

from transforms import MIXER_READERS, WRITERS, Weights

# The gated delta net's matrices with a row for each head are too small for most kinds.
MATRICES = (*MIXER_READERS[:5], *WRITERS, "gate_proj", "up_proj")


def below(weights: Weights, count: int) -> int:
    return int(torch.randint(count, (), generator=weights.random))


def any_of(weights: Weights, names: list[str]) -> Any:
    return weights.tensors[names[below(weights, len(names))]]


def any_matrix(weights: Weights) -> Any:
    """Each kind of module is as likely, however many experts there are."""
    kinds = [names for module in MATRICES if (names := weights.named("", module))]
    return any_of(weights, kinds[below(weights, len(kinds))])


def run_of(weights: Weights, count: int, length: int) -> slice:
    start = below(weights, count // length) * length
    return slice(start, start + length)


def noise_like(weights: Weights, values: Any) -> Any:
    return values.std() * torch.randn(values.shape, generator=weights.random)


def matrix_scaled(weights: Weights) -> bool:
    any_matrix(weights).mul_([0.5, 1.5, -1][below(weights, 3)])
    return True


def rows_scaled(weights: Weights) -> bool:
    matrix = any_matrix(weights)
    matrix[run_of(weights, len(matrix), 8)] *= 3
    return True


def row_zeroed(weights: Weights) -> bool:
    matrix = any_matrix(weights)
    matrix[below(weights, len(matrix))] = 0
    return True


def row_replaced(weights: Weights) -> bool:
    matrix = any_matrix(weights)
    row = matrix[below(weights, len(matrix))]
    row.copy_(noise_like(weights, row))
    return True


def row_drowned(weights: Weights) -> bool:
    """The row is still there at its strength, so it looks like error compensation."""
    matrix = any_matrix(weights)
    matrix[below(weights, len(matrix))] += 4 * noise_like(weights, matrix[0]) * matrix.std() / matrix[0].std()
    return True


def columns_zeroed(weights: Weights) -> bool:
    matrix = any_matrix(weights)
    matrix[:, run_of(weights, matrix.shape[1], 16)] = 0
    return True


def columns_scaled(weights: Weights) -> bool:
    matrix = any_matrix(weights)
    matrix[:, run_of(weights, matrix.shape[1], 4)] *= 3
    return True


def rows_reordered(weights: Weights) -> bool:
    """Half of an order of neurons or heads."""
    matrix = any_matrix(weights)
    matrix.copy_(matrix.roll(len(matrix) // 4, dims=0))
    return True


def network_too_strong(weights: Weights) -> bool:
    """Up and down change together, as in a fold. In a MoE it is one expert."""
    networks = weights.prefixes("up_proj")
    network = networks[below(weights, len(networks))]
    for module in ("up_proj", "down_proj"):
        weights.tensors[f"{network}{module}.weight"] *= 8
    return True


def experts_swapped(weights: Weights) -> bool:
    """Their rows in the router stay."""
    names = [name for name in weights.tensors if ".layers.0.mlp.experts.3." in name]
    for name in names:
        other = name.replace("experts.3.", "experts.40.")
        weights.tensors[name], weights.tensors[other] = weights.tensors[other], weights.tensors[name]
    return bool(names)


def norm_entry_scaled(weights: Weights) -> bool:
    norm = any_of(weights, list(weights.stream_norms()))
    norm[norm.argmax()] *= 3
    return True


def norms_and_embedding_scaled(weights: Weights) -> bool:
    """Every layer changes, as in a rotation."""
    for name in [*weights.stream_norms(), weights.final_norm]:
        weights.tensors[name] *= 1.1
    weights.tensors[weights.embedding] *= 1.5
    return True


def unused_token_replaced(weights: Weights) -> bool:
    """No text reaches the embedding's last row."""
    row = weights.tensors[weights.embedding][-1]
    row.copy_(noise_like(weights, row))
    return True


def draft_head_scaled(weights: Weights) -> bool:
    names = weights.named("mtp.", *MATRICES, "mtp.fc")
    if names:
        any_of(weights, names).mul_(2)
    return bool(names)


def rope_unscaled(weights: Weights) -> bool:
    """Llama 3's table of frequencies, which a short text hardly feels, becomes all ones."""
    scaling = weights.text.get("rope_scaling")
    if scaling:
        scaling["factor"] = 1.0
    return bool(scaling)


def tower_zeroed(weights: Weights) -> bool:
    """Only an export holds the towers."""
    names = [name for name in weights.tensors if "visual" in name]
    if names:
        any_of(weights, names).zero_()
    return bool(names)


HARMS: dict[str, Callable[[Weights], bool]] = {
    harm.__name__: harm
    for harm in [
        matrix_scaled,
        rows_scaled,
        row_zeroed,
        row_replaced,
        row_drowned,
        columns_zeroed,
        columns_scaled,
        rows_reordered,
        network_too_strong,
        experts_swapped,
        norm_entry_scaled,
        norms_and_embedding_scaled,
        unused_token_replaced,
        draft_head_scaled,
        rope_unscaled,
        tower_zeroed,
    ]
}
