"""What llama.cpp says that it allocates for a file, or for a plan that is too large to write."""

import math
import re
from pathlib import Path
from typing import Any

from judges import ORACLES, denforge, run


def write_hollow(checkpoint: Path, plan: Any, out: Path) -> Path:
    """A sparse file with the plan's keys and tensors, whose weights are all zeros."""
    import gguf
    import numpy as np

    keys = denforge("inspect", checkpoint)["metadata"]
    name = keys.pop("general.architecture")
    writer = gguf.GGUFWriter(out, name)
    vocabulary = next(tensor for tensor in plan["tensors"] if tensor["name"] == "token_embd.weight")["shape"][
        0
    ]
    keys = {key: value for key, value in keys.items() if key.startswith(f"{name}.")}
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
    }
    for key, value in (keys | {f"{name}.vocab_size": vocabulary, "tokenizer.ggml.model": "none"}).items():
        adders.get(type(value), writer.add_array)(key, value)
    data = 0
    for tensor in plan["tensors"]:
        kind = gguf.GGMLQuantizationType[tensor["type"]]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(tensor["shape"]) // block * block_bytes
        writer.add_tensor_info(tensor["name"], tensor["shape"], np.dtype(np.float32), size, kind)
        data += -(-size // 32) * 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with out.open("r+b") as file:
        file.truncate(-(-out.stat().st_size // 32) * 32 + data)
    return out


def allocated(file: Path, context: int) -> dict[str, int]:
    """In bytes, from the pass in which llama.cpp only counts."""
    done = run(ORACLES / "build/bin/llama_memory", file, context)
    found = re.search(r"weights (\d+) state (\d+) working (\d+)", done.stdout)
    if found is None:
        raise RuntimeError(f"llama_memory printed no sizes:\n{done.stdout}")
    return dict(zip(("weights", "state", "working"), map(int, found.groups()), strict=True))
