"""Writes a GGUF in the shape of Llama 3 8B, with random NVFP4 weights, for `denforge bench`.

random_llama.py OUT.gguf [LAYERS]
"""

import struct
import sys

import numpy as np

WIDTH, FFN, HEADS, KV_HEADS, VOCABULARY = 4096, 14336, 32, 8, 128256
F32, Q8_0, NVFP4 = 0, 8, 40


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def pair(key: str, value: str | int | float) -> bytes:
    if isinstance(value, str):
        return text(key) + struct.pack("<I", 8) + text(value)
    return text(key) + (
        struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)
    )


def values(kind: int, count: int) -> bytes:
    if kind == F32:
        return np.ones(count, np.float32).tobytes()
    weights, size, scales = (32, 34, b"\x00\x0a") if kind == Q8_0 else (64, 36, b"\x02\x03\x04\x03")
    blocks = np.random.default_rng(0).integers(0, 256, (count // weights, size), np.uint8)
    blocks[:, : len(scales)] = list(scales)
    return blocks.tobytes()


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    layers, kv_width = int(sys.argv[2]) if len(sys.argv) == 3 else 32, WIDTH // HEADS * KV_HEADS
    keys: dict[str, str | int | float] = {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": 8192,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": FFN,
        "llama.vocab_size": VOCABULARY,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    # Sizes are innermost first.
    block = {
        "attn_norm": [WIDTH],
        "attn_q": [WIDTH, WIDTH],
        "attn_k": [WIDTH, kv_width],
        "attn_v": [WIDTH, kv_width],
        "attn_output": [WIDTH, WIDTH],
        "ffn_norm": [WIDTH],
        "ffn_gate": [WIDTH, FFN],
        "ffn_up": [WIDTH, FFN],
        "ffn_down": [FFN, WIDTH],
    }
    shapes = {"token_embd": [WIDTH, VOCABULARY], "output_norm": [WIDTH], "output": [WIDTH, VOCABULARY]}
    shapes |= {f"blk.{layer}.{stem}": shape for layer in range(layers) for stem, shape in block.items()}

    header = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(keys))
    header += b"".join(pair(key, value) for key, value in keys.items())
    made: dict[tuple[int, int], bytes] = {}
    data: list[bytes] = []
    for name, shape in shapes.items():
        kind = F32 if len(shape) == 1 else NVFP4 if name.startswith("blk.") else Q8_0
        layout = f"<I{len(shape)}QIQ"
        header += text(f"{name}.weight") + struct.pack(layout, len(shape), *shape, kind, sum(map(len, data)))
        like = kind, int(np.prod(shape))
        data.append(made[like] if like in made else made.setdefault(like, values(*like)))
    with open(sys.argv[1], "wb") as file:
        file.writelines([header, bytes(-len(header) % 32), *data])


if __name__ == "__main__":
    main()
