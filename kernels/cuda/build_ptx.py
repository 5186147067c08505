"""Compiles the kernels to the PTX that denforge embeds, and assembles it to catch what PTX alone lets by.

    build_ptx.py            rewrite ptx/
    build_ptx.py --check    fail if ptx/ is not what the sources give

Needs the packages in requirements.txt, and neither a driver nor a card.
"""

import argparse
import ctypes
import importlib.util
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Each source is built for any card, and these once more for one kind of card; modules.rs has the same table.
SPECIAL = {"matvec": "compute_90a", "gemm_half": "compute_90a", "gemm_fp4": "compute_120a"}
CARDS = ["sm_80", "sm_90", "sm_120a"]
# modules.rs gives capability 12.1 the code for 12.0 under this other heading.
FOR_12_0, FOR_12_1 = ".version 8.7\n.target sm_120a", ".version 8.8\n.target sm_121a"
# `sincosf` reduces large angles in an array of this many bytes. More is an array that left the registers.
MAX_STACK = 32
OPTIONS = ["--std=c++17", "--fmad=false", "-default-device"]


class BuildError(Exception):
    pass


def packaged(path: str) -> Path:
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or []:
        if Path(folder, path).exists():
            return Path(folder, path)
    raise BuildError(f"nvidia/{path} is missing; run pip install -r {HERE / 'requirements.txt'}")


def compile_to_ptx(nvrtc: ctypes.CDLL, source: Path, target: str) -> str:
    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    options = [option.encode() for option in [*OPTIONS, f"-arch={target}", f"-I{source.parent}"]]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    if (log := fetch("ProgramLog")) or failed:
        raise BuildError(f"{source.name} for {target}:\n{log}")
    # Blank lines and comments are a fifth of the text.
    lines = (line.strip() for line in fetch("PTX").splitlines())
    return "".join(f"{line}\n" for line in lines if line and not line.startswith("//"))


def assemble(ptx: str, name: str, card: str) -> list[str]:
    """Returns each kernel's use of registers. Spills and serialised warpgroup products are errors."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.ptx").write_text(ptx)
        command = [str(packaged("cuda_nvcc/bin/ptxas")), "-v", f"-arch={card}", "in.ptx"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    complaints = re.findall(".*(?:warning|Performance Loss).*", result.stderr)
    if result.returncode or complaints:
        raise BuildError(f"{name} for {card}:\n" + ("\n".join(complaints) or result.stderr))
    pattern = (
        r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    )
    kernels = re.findall(pattern, result.stderr, re.DOTALL)
    if len(kernels) != ptx.count(".entry "):
        raise BuildError(f"{name} for {card}: ptxas did not report on every kernel:\n{result.stderr}")
    if spilling := [
        kernel for kernel, stack, spilled, _ in kernels if int(spilled) or int(stack) > MAX_STACK
    ]:
        raise BuildError(f"{name} for {card}: values spill to local memory in {', '.join(spilling)}")
    return [f"{card:8} {kernel:32} {registers} registers" for kernel, _, _, registers in kernels]


def targets(source: Path) -> dict[str, list[str]]:
    """Each build of a source, with the cards that run it."""
    if special := SPECIAL.get(source.stem):
        card = special.replace("compute", "sm")
        return {"compute_80": [other for other in CARDS if not card.startswith(other)], special: [card]}
    return {"compute_80": CARDS}


def build(nvrtc: ctypes.CDLL, source: Path, target: str, cards: list[str], check: bool) -> list[str]:
    ptx, path = compile_to_ptx(nvrtc, source, target), HERE / "ptx" / target / f"{source.stem}.ptx"
    if not path.exists() or path.read_text() != ptx:
        if check:
            raise BuildError(f"{path} is not what {source.name} gives; run {Path(__file__).name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(ptx)
    lines = [line for card in cards for line in assemble(ptx, source.name, card)]
    if target == "compute_120a":
        lines += assemble(ptx.replace(FOR_12_0, FOR_12_1), source.name, "sm_121a")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="*", type=Path, help="only these .cu files")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--registers", action="store_true", help="list each kernel's use of registers")
    arguments = parser.parse_args()
    ctypes.CDLL(str(packaged("cuda_nvrtc/lib/libnvrtc-builtins.so.12.8")))
    nvrtc = ctypes.CDLL(str(packaged("cuda_nvrtc/lib/libnvrtc.so.12")))
    sources = [source.resolve() for source in arguments.sources] or sorted(HERE.glob("*.cu"))
    with ThreadPoolExecutor(4) as pool:
        jobs = [
            pool.submit(build, nvrtc, source, target, cards, arguments.check)
            for source in sources
            for target, cards in targets(source).items()
        ]
    if errors := [str(error) for job in jobs if (error := job.exception())]:
        raise BuildError("\n".join(errors))
    lines = [line for job in jobs for line in job.result()]
    print("\n".join(lines) if arguments.registers else f"{len(lines)} kernels assembled with no spills")


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(str(error))
