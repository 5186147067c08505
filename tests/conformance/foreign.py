"""Sound files from llama.cpp's tools, as other people publish them."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from judges import ROOT, llama, llama_convert

import gguf  # isort: skip  # judges puts it on the path.

# Every type that llama-quantize lists, but for its aliases.
TYPES = """
    F16 BF16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4_MOE NVFP4 Q3_K_L
    Q3_K_M Q3_K_S IQ3_M IQ3_S IQ3_XS IQ3_XXS Q2_K Q2_K_S IQ2_M IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S Q2_0 Q1_0
    TQ2_0 TQ1_0
""".split()  # noqa: SIM905
# llama-quantize refuses to make these without an importance matrix.
NEED_IMATRIX = {"IQ3_XS", "IQ3_XXS", "Q2_K_S", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"}
# These make no use of one.
IGNORE_IMATRIX = {"F16", "BF16", "Q8_0", "MXFP4_MOE", "NVFP4", "Q2_0", "Q1_0", "TQ2_0", "TQ1_0"}


def imatrix_choices(kind: str) -> list[bool]:
    if kind in NEED_IMATRIX:
        return [True]
    return [False] if kind in IGNORE_IMATRIX else [False, True]


def fold_scales(path: Path, spread: float) -> None:
    """Moves a random scale for each channel between neighbouring tensors of an F32 Llama, as AWQ does."""
    reader = gguf.GGUFReader(path, "r+")
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    head_size = reader.fields["llama.rope.dimension_count"].contents()
    random = np.random.default_rng(0)
    for block in range(reader.fields["llama.block_count"].contents()):
        own = {name.split(".")[2]: data for name, data in tensors.items() if name.startswith(f"blk.{block}.")}
        for giver, takers in [
            ("attn_norm", ["attn_q", "attn_k", "attn_v"]),
            ("ffn_norm", ["ffn_gate", "ffn_up"]),
            ("ffn_up", ["ffn_down"]),
            ("attn_v", ["attn_output"]),
        ]:
            scales = (spread ** random.uniform(-1, 1, len(own[giver]))).astype(np.float32)
            own[giver].T[:] /= scales
            if giver == "attn_v":
                # Several heads read each head of values.
                sharers = own["attn_output"].shape[1] // len(scales)
                scales = scales.reshape(-1, head_size).repeat(sharers, axis=0).ravel()
            for taker in takers:
                own[taker] *= scales
    reader.data.flush()


class Publisher:
    """Makes each file once, and keeps it in `folder`."""

    def __init__(self, checkpoint: Path, folder: Path, splitter: str | None = None) -> None:
        self.checkpoint = checkpoint
        self.folder = folder
        self.splitter = splitter
        folder.mkdir(parents=True, exist_ok=True)

    def unquantized(self, fold: float | None = None) -> Path:
        path = self.folder / (f"folded-{fold}.gguf" if fold else "f32.gguf")
        draft = self.folder / "draft.gguf"
        if path.exists():
            return path
        if fold:
            shutil.copyfile(self.unquantized(), draft)
            fold_scales(draft, fold)
        else:
            llama_convert(self.checkpoint, draft, "f32", splitter=self.splitter)
        return draft.rename(path)

    def imatrix(self) -> Path:
        path = self.folder / "imatrix.gguf"
        if not path.exists():
            text = ROOT / "quantize/texts/calibration.txt"
            llama("llama-imatrix", "-m", self.unquantized(), "-f", text, "-o", path, "-c", 512, "--chunks", 4)
        return path

    def quantized(self, kind: str, imatrix: bool = False, fold: float | None = None) -> Path:
        path = self.folder / f"{kind}{'-imatrix' * imatrix}{f'-folded-{fold}' if fold else ''}.gguf"
        if path.exists():
            return path
        source = self.unquantized(fold)
        flags: list[object] = ["--imatrix", self.imatrix()] if imatrix else []
        if kind == "NVFP4":
            flags += ["--tensor-type", "blk=nvfp4"]
        draft = self.folder / "draft.gguf"
        llama("llama-quantize", *flags, source, draft, "Q8_0" if kind == "NVFP4" else kind)
        return draft.rename(path)


def is_judged_sound(report: Any) -> bool:
    """It passes, or its type ruins the model and nothing else is blamed."""
    subjects = [failure["subject"] for failure in report["failures"]]
    return not subjects or (subjects == ["types"] and report["same_top_token"] < 0.5)
