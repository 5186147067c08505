"""Seeded damage to a Llama GGUF, of the kinds that faulty converters and broken copies cause."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import judges  # noqa: F401  # It puts gguf-py on the path.

import gguf  # isort: skip

# Where a block keeps the F16 numbers that scale all of it, if not at its start alone.
SCALE_OFFSETS = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q2_K": [80, 82]}
SCALE_OFFSETS |= {"Q3_K": [108], "Q6_K": [208]}


def blocks(tensor: Any) -> Any:
    """The tensor's bytes, by row and block."""
    block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
    rows = np.atleast_2d(tensor.data).view(np.uint8)
    return rows.reshape(len(rows), -1, block_bytes)


def scale(tensor: Any, factor: float) -> None:
    if tensor.data.dtype != np.uint8:
        tensor.data[:] *= factor
        return
    for offset in SCALE_OFFSETS.get(tensor.tensor_type.name, [0]):
        blocks(tensor)[..., offset : offset + 2].view(np.float16)[:] *= factor


class Damager:
    """Each public method does one kind of damage, and returns the names of the tensors that it changed."""

    def __init__(self, path: Path, seed: int) -> None:
        self.reader = gguf.GGUFReader(path, "r+")
        self.random = np.random.default_rng(seed)
        self.tensors = {tensor.name: tensor for tensor in self.reader.tensors}
        self.count = int(self.random.choice([1, 1, 2, 2, 3, 6]))

    def _pick(self, *stems: str) -> list[Any]:
        """Half of the time the tensors are neighbours, which is how a fold would look."""
        names = [name for name in self.tensors if not stems or name.split(".")[-2] in stems]
        count = min(self.count, len(names))
        if self.random.random() < 0.5:
            start = self.random.integers(len(names) - count + 1)
            return [self.tensors[name] for name in names[start : start + count]]
        return [self.tensors[name] for name in self.random.choice(names, count, replace=False)]

    def _each(self, tensors: list[Any], change: Callable[[Any], object]) -> list[str]:
        for tensor in tensors:
            change(tensor)
        return [tensor.name for tensor in tensors]

    def zeroed(self) -> list[str]:
        return self._each(self._pick(), lambda tensor: tensor.data.fill(0))

    def swapped(self) -> list[str]:
        changed: list[str] = []
        for first in self._pick("attn_norm", "attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"):
            alike = [
                other
                for other in self.tensors.values()
                if (other.data.shape, other.tensor_type) == (first.data.shape, first.tensor_type)
                and other.name not in [first.name, *changed]
            ]
            if alike and first.name not in changed:
                second = alike[self.random.integers(len(alike))]
                first.data[:], second.data[:] = second.data.copy(), first.data.copy()
                changed += [first.name, second.name]
        return changed

    def scaled(self) -> list[str]:
        factor = float(self.random.choice([-1, 0.25, 0.5, 0.8, 0.9, 0.95, 1.05, 1.1, 1.25, 2]))
        return self._each(self._pick(), lambda tensor: scale(tensor, factor))

    def transposed(self) -> list[str]:
        def transpose(tensor: Any) -> None:
            # gguf-py encodes few types, so it is the blocks that change places.
            whole = blocks(tensor)
            whole[:] = whole.transpose(1, 0, 2).copy().reshape(whole.shape)

        return self._each(self._pick("attn_q", "attn_output", "ffn_gate", "ffn_down"), transpose)

    def unpermuted(self) -> list[str]:
        pairs = self.reader.fields["llama.rope.dimension_count"].contents() // 2

        def unpermute(tensor: Any) -> None:
            heads = tensor.data.reshape(-1, pairs, 2, tensor.data.shape[1])
            tensor.data[:] = heads.swapaxes(1, 2).copy().reshape(tensor.data.shape)

        queries = self._pick("attn_q")
        keys = [self.tensors[query.name.replace("attn_q", "attn_k")] for query in queries]
        return self._each(queries + keys, unpermute)

    def shifted(self) -> list[str]:
        def shift(tensor: Any) -> None:
            whole = blocks(tensor).reshape(-1, blocks(tensor).shape[2])
            start = self.random.choice([0, len(whole) // 2, len(whole) * 9 // 10])
            whole[start:] = np.roll(whole[start:], 1, axis=0)

        return self._each(self._pick(), shift)

    def rows_lost(self) -> list[str]:
        def lose(tensor: Any) -> None:
            count = self.random.choice([1, 2, 16])
            start = self.random.integers(len(tensor.data) - count)
            tensor.data[start : start + count] = 0

        return self._each(self._pick(), lose)

    def wrong_key(self) -> list[str]:
        keys = ["llama.rope.freq_base", "llama.attention.layer_norm_rms_epsilon"]
        field = self.reader.fields[self.random.choice(keys)]
        field.parts[-1][0] *= self.random.choice([0.1, 10])
        return []

    def wrong_token(self) -> list[str]:
        tokens = self.reader.fields["tokenizer.ggml.tokens"]
        kinds = self.reader.fields["tokenizer.ggml.token_type"]
        word = self.random.integers(300, 1000)
        match self.random.integers(3):
            case 0:
                self.reader.fields["tokenizer.ggml.eos_token_id"].parts[-1][0] = word
            case 1:
                tokens.parts[tokens.data[word]][-1] = ord("~")
            case _:
                kinds.parts[kinds.data[1]][0] = gguf.TokenType.NORMAL
        return []


KINDS = [name for name in vars(Damager) if not name.startswith("_")]


def damaged_copy(sound: Path, copy: Path, kind: str, seed: int) -> list[str]:
    """Returns the names of the tensors that were changed."""
    shutil.copyfile(sound, copy)
    damager = Damager(copy, seed)
    changed: list[str] = getattr(damager, kind)()
    damager.reader.data.flush()
    return changed
