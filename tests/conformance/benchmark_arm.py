"""Counts the instructions of a matrix product on Arm under qemu, in denforge and in llama.cpp's ggml."""

import argparse
import subprocess
from pathlib import Path

from benchmark import header, row
from judges import ORACLES

ROWS = 384
COLUMNS = 2048
ARCHITECTURES = {"neon-i8mm": "armv8.6-a+dotprod+fp16+i8mm", "neon-dotprod": "armv8.2-a+dotprod+fp16"}
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-d", "in_asm,exec,nochain", "-D", "/dev/stdout"]
NOT_REPACKED = 3


def build_peer(folder: Path, architecture: str) -> Path:
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_C_COMPILER": "aarch64-linux-gnu-gcc",
        "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CMAKE_BUILD_TYPE": "Release",
        "BUILD_SHARED_LIBS": "OFF",
        "GGML_NATIVE": "OFF",
        "GGML_OPENMP": "OFF",
        "GGML_CPU_ARM_ARCH": architecture,
    }
    settings |= {f"LLAMA_BUILD_{part}": "OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "APP")}
    source = ORACLES / "llama.cpp"
    flags = [f"-D{name}={value}" for name, value in settings.items()]
    program = folder / "ggml_product"
    libraries = [f"-L{folder}/ggml/src", "-lggml-cpu", "-lggml-base"]
    own = [str(Path(__file__).with_name("ggml_product.cpp")), f"-I{source}/ggml/include", "-o", str(program)]
    for command in (
        ["cmake", "-S", f"{source}/", "-B", str(folder), "-G", "Ninja", *flags],
        ["ninja", "-C", str(folder), "ggml-cpu", "ggml-base"],
        ["aarch64-linux-gnu-g++", "-O1", *own, *libraries],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return program


def executed(command: list[str]) -> int | None:
    """qemu lists each block of code as it translates it, and names it again whenever it runs."""
    lengths: dict[int, int] = {}
    block = None
    total = 0
    with subprocess.Popen([*QEMU, *command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as qemu:
        for line in qemu.stdout or []:
            if line.startswith(b"Trace"):
                total += lengths[int(line.split(b"/")[1], 16)]
            elif line.startswith(b"IN:"):
                block = None
            elif line.startswith(b"0x"):
                address = int(line.split(b":")[0], 16)
                block = block or address
                lengths[block] = (address - block) // 4 + 1
    if qemu.returncode not in (0, NOT_REPACKED):
        raise RuntimeError(f"{command} ended with {qemu.returncode}")
    return None if qemu.returncode else total


def per_weight(program: Path, way: str, encoding: str, tokens: int) -> str:
    """The second product's instructions, which leaves out starting and repacking."""
    command = [str(part) for part in (program, way, encoding, tokens, ROWS, COLUMNS)]
    once = executed([*command, "1"])
    twice = executed([*command, "2"])
    return f"{(twice - once) / (tokens * ROWS * COLUMNS):.3f}" if once and twice else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("product", type=Path, help="the kernels' example of that name, built for Arm")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--types", nargs="+", default=["NVFP4", "Q8_0", "Q4_K"])
    options = parser.parse_args()
    header("instructions", "type", "tokens", "denforge", "ggml, as stored", "ggml, repacked")
    for isa, architecture in ARCHITECTURES.items():
        peer = build_peer(options.scratch / isa, architecture)
        ways = [(options.product, isa), (peer, "stored"), (peer, "repacked")]
        for encoding in options.types:
            for tokens in (1, 64):
                row(isa, encoding, tokens, *(per_weight(*way, encoding, tokens) for way in ways))


if __name__ == "__main__":
    main()
