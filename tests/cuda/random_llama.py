"""Writes a GGUF with random NVFP4 weights, for `denforge bench`.

It has the shape of Llama 3 8B, or with --experts that of Qwen3-30B-A3B.
"""

import argparse
import struct

import numpy as np

HEADS, HEAD_DIM, EXPERTS, USED_EXPERTS = 32, 128, 128, 8
F32, Q8_0, NVFP4 = 0, 8, 40


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def pair(key: str, value: str | int | float) -> bytes:
    if isinstance(value, str):
        return text(key) + struct.pack("<I", 8) + text(value)
    return text(key) + (
        struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)
    )


def values(kind: int, count: int, is_router: bool) -> bytes:
    if is_router:
        return np.random.default_rng(0).normal(0, 0.02, count).astype(np.float32).tobytes()
    if kind == F32:
        return np.ones(count, np.float32).tobytes()
    weights, size, scales = (32, 34, b"\x00\x0a") if kind == Q8_0 else (64, 36, b"\x02\x03\x04\x03")
    blocks = np.random.default_rng(0).integers(0, 256, (count // weights, size), np.uint8)
    blocks[:, : len(scales)] = list(scales)
    return blocks.tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("layers", type=int, nargs="?")
    parser.add_argument("--experts", action="store_true")
    options = parser.parse_args()
    name, depth, width, ffn, kv_heads, vocabulary = (
        ("qwen3moe", 48, 2048, 768, 4, 151936) if options.experts else ("llama", 32, 4096, 14336, 8, 128256)
    )
    layers = options.layers or depth
    sizes: dict[str, int | float] = {
        "block_count": layers,
        "context_length": 8192,
        "embedding_length": width,
        "feed_forward_length": ffn,
        "vocab_size": vocabulary,
        "attention.head_count": HEADS,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    # Sizes are innermost first.
    block = {
        "attn_norm": [width],
        "attn_q": [width, HEADS * HEAD_DIM],
        "attn_k": [width, kv_heads * HEAD_DIM],
        "attn_v": [width, kv_heads * HEAD_DIM],
        "attn_output": [HEADS * HEAD_DIM, width],
        "ffn_norm": [width],
    }
    projections = {"ffn_gate": [width, ffn], "ffn_up": [width, ffn], "ffn_down": [ffn, width]}
    if options.experts:
        sizes |= {
            "expert_count": EXPERTS,
            "expert_used_count": USED_EXPERTS,
            "expert_feed_forward_length": ffn,
        }
        block |= {"attn_q_norm": [HEAD_DIM], "attn_k_norm": [HEAD_DIM], "ffn_gate_inp": [width, EXPERTS]}
        projections = {f"{stem}_exps": [*shape, EXPERTS] for stem, shape in projections.items()}
    block |= projections
    keys: dict[str, str | int | float] = {"general.architecture": name}
    keys |= {f"{name}.{key}": value for key, value in sizes.items()}
    shapes = {"token_embd": [width, vocabulary], "output_norm": [width], "output": [width, vocabulary]}
    shapes |= {f"blk.{layer}.{stem}": shape for layer in range(layers) for stem, shape in block.items()}

    header = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(keys))
    header += b"".join(pair(key, value) for key, value in keys.items())
    made: dict[tuple[int, int, bool], bytes] = {}
    data: list[bytes] = []
    for name, shape in shapes.items():
        is_router = name.endswith("gate_inp")
        kind = F32 if len(shape) == 1 or is_router else NVFP4 if name.startswith("blk.") else Q8_0
        layout = f"<I{len(shape)}QIQ"
        header += text(f"{name}.weight") + struct.pack(layout, len(shape), *shape, kind, sum(map(len, data)))
        like = kind, int(np.prod(shape)), is_router
        data.append(made[like] if like in made else made.setdefault(like, values(*like)))
    with open(options.out, "wb") as file:
        file.writelines([header, bytes(-len(header) % 32), *data])


if __name__ == "__main__":
    main()
