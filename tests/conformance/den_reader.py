"""Reads a `.den` as the notes on Den's loader say that it does. It shares nothing with denforge."""

import struct
from pathlib import Path

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]

HEADER = struct.Struct("<14I2f8I8x2I2Q")
FIELDS = """magic version arch flags n_layers n_heads n_kv_heads hidden_size ffn_size vocab_size max_seq_len
    n_rot n_experts n_experts_used rope_theta rms_norm_eps ssm_state_size ssm_conv_kernel ssm_inner_size
    ssm_group_count ssm_time_step_rank full_attention_interval mtp_layer_count ssm_value_size tensor_count
    index_offset data_offset total_data_size"""
ENTRY = struct.Struct("<4I4q3Q56x")
TYPES = {1: "NVFP4", 2: "BF16", 3: "F32", 4: "F16"}
GLOBAL_SLOTS = ["token_embd", "output_norm", "output"]
LAYER_SLOTS = {
    **dict(enumerate(["attn_q", "attn_k", "attn_v", "attn_output", "attn_q_norm", "attn_k_norm"], 1)),
    **dict(enumerate(["ffn_gate_inp", "ffn_gate", "ffn_up", "ffn_down", "ffn_gate_up_exps"], 7)),
    **dict(enumerate(["ssm_alpha", "attn_gate", "ssm_out", "ssm_a", "ssm_dt.bias", "ssm_conv1d"], 12)),
    **dict(enumerate(["ssm_norm", "attn_norm", "post_attention_norm"], 19)),
    **dict(enumerate(["attn_qkv", "ssm_beta", "ffn_down_exps"], 24)),
    **dict(enumerate(["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp", "ffn_gate_inp_shexp"], 27)),
}
MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def decode_tiles(raw: bytes) -> Floats:
    """Layout S: sixteen scale bytes, 128 of nibbles, a tag and a norm."""
    tiles = np.frombuffer(raw, np.uint8).reshape(-1, 160)
    assert (tiles[:, 144:152] == [0, 0, 0, 0, 0x10, 0, 0, 0]).all() and (tiles[:, :16] < 0x7F).all()
    exponent, mantissa = (tiles[:, :16] >> 3).astype(np.int32), (tiles[:, :16] & 7).astype(np.float32)
    scales = np.where(exponent == 0, np.ldexp(mantissa, -9), np.ldexp(8 + mantissa, exponent - 10))
    pairs = tiles[:, 16:144].reshape(-1, 16, 8)
    nibbles = np.concatenate([pairs & 15, pairs >> 4], axis=2)
    elements = np.where(nibbles & 8, -MAGNITUDES[nibbles & 7], MAGNITUDES[nibbles & 7])
    values = elements * (scales * tiles[:, 152:156].copy().view("<f4"))[:, :, None]
    return np.asarray(values, np.float32).ravel()


def decode(kind: str, raw: bytes) -> Floats:
    if kind == "NVFP4":
        return decode_tiles(raw)
    if kind == "BF16":
        return np.frombuffer(np.frombuffer(raw, "<u2").astype("<u4") << 16, np.float32)
    return np.frombuffer(raw, "<f4" if kind == "F32" else "<f2").astype(np.float32)


class Den:
    """Fails on anything that the loader would skip or misread."""

    def __init__(self, path: Path) -> None:
        data = path.read_bytes()
        self.header = header = dict(zip(FIELDS.split(), HEADER.unpack_from(data), strict=True))
        assert (header["magic"], header["version"], header["index_offset"]) == (0x4E454400, 0x50000, 4096)
        index_end, start = 4096 + 128 * header["tensor_count"], header["data_offset"]
        assert 1 <= header["tensor_count"] <= 4096 and start + header["total_data_size"] == len(data)
        assert not any(data[HEADER.size : 4096] + data[index_end:start])

        self.tensors: dict[str, Floats] = {}
        self.types: dict[str, str] = {}
        unread = bytearray(data[start:])
        for slot, number, rank, _, *dims, count, offset, _ in ENTRY.iter_unpack(data[4096:index_end]):
            name = self.name_of(slot)
            kind = "BF16" if "ssm_conv1d" in name else TYPES[number]
            assert name not in self.tensors and (kind != "NVFP4" or dims[rank - 1] % 256 == 0)
            size = count // 256 * 160 if kind == "NVFP4" else count * (4 if kind == "F32" else 2)
            self.tensors[name] = decode(kind, bytes(unread[offset : offset + size])).reshape(dims[:rank])
            self.types[name], unread[offset : offset + size] = kind, bytes(size)
        assert unread.count(0) == len(unread)

    def name_of(self, slot: int) -> str:
        if slot < 3:
            return f"{GLOBAL_SLOTS[slot]}.weight"
        layer, sub = divmod(slot - 3, 32)
        assert layer < self.header["n_layers"]
        return f"blk.{layer}.{LAYER_SLOTS[sub]}" + ("" if sub in (15, 16) else ".weight")
