"""Tests and times denforge on an NVIDIA card, with no network, and prints a report to attach to a bug.

A step is `selftest`, `tests`, or a model to generate, quantize and verify: llama-3-8b, qwen3.6-27b or
qwen3.6-35b-a3b. `MODEL:4` has only four layers. The exit code is 1 if any step did not pass.
"""

import argparse
import ctypes
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from random_checkpoint import RELEASES, ROOT, Config, checkpoint_bytes, write_checkpoint

USUAL_STEPS = ["selftest", "tests", "llama-3-8b", "qwen3.6-35b-a3b:4"]
# The source, the output and calibration's work files together take about this many times the source.
DISK_FOR_EACH_BYTE = 2
LAST_LINES = 15


def say(text: str = "") -> None:
    print(text, flush=True)


def say_table(rows: list[list[str]]) -> None:
    say()
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        say("| " + " | ".join(row) + " |")
    say()


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip() or "unknown"
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"


def say_machine(denforge: str) -> None:
    fields = "name,compute_cap,memory.total,memory.free,driver_version"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    say("# denforge on a card\n")
    say(f"- Version: {output_of(denforge, '--version')}")
    say(f"- Card ({fields}): {output_of('nvidia-smi', f'--query-gpu={fields}', '--format=csv,noheader')}")
    say(f"- Host: {platform.platform()}, {len(os.sched_getaffinity(0))} cores, {memory / 1e9:.0f} GB")


def leave_free(gigabytes: float) -> None:
    """Holds the rest of the first card's memory until this process ends."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("there is no NVIDIA driver; install one, or leave out --free-gb")

    def call(name: str, *arguments: Any) -> None:
        if code := getattr(driver, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {code}; leave out --free-gb")

    context, held = ctypes.c_void_p(), ctypes.c_uint64()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    excess = free.value - int(gigabytes * 1e9)
    if excess > 0:
        call("cuMemAlloc_v2", ctypes.byref(held), ctypes.c_size_t(excess))


@dataclass
class Ran:
    passed: bool
    stdout: str

    def json(self) -> Any:
        try:
            return json.loads(self.stdout)
        except ValueError:
            return {}


@dataclass
class Runner:
    options: argparse.Namespace
    logs: Path
    deadline: float
    all_passed: bool = True

    def fail(self, title: str, reason: str) -> Ran:
        say(f"\n## {title}: {reason}")
        self.all_passed = False
        return Ran(False, "")

    def run(self, title: str, command: list[str], environment: dict[str, str] | None = None) -> Ran:
        """Prints the outcome, and the end of the output if that is a failure."""
        started = time.monotonic()
        if started >= self.deadline:
            return self.fail(title, "NOT RUN, because the time is up")
        stdout, stderr = (self.logs / f"{title.replace(' ', '-')}.{kind}" for kind in ("out", "err"))
        with stdout.open("w") as out, stderr.open("w") as err:
            try:
                process = subprocess.Popen(
                    command, stdout=out, stderr=err, env=environment, start_new_session=True
                )
            except OSError as error:
                return self.fail(title, f"NOT RUN ({error})")
            try:
                code = process.wait(self.deadline - started)
                outcome = f"FAILED with exit code {code}" if code else "passed"
            except subprocess.TimeoutExpired:
                outcome = "STOPPED at the time limit"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        say(f"\n## {title}: {outcome}, {time.monotonic() - started:.1f} s")
        if process.returncode:
            self.all_passed = False
            for log in (stdout, stderr):
                for line in log.read_text(errors="replace").splitlines()[-LAST_LINES:]:
                    say(f"    {line[:300]}")
        return Ran(process.returncode == 0, stdout.read_text(errors="replace"))

    def denforge(self, title: str, *arguments: str) -> Ran:
        return self.run(title, [self.options.denforge, *arguments, "--device", self.options.device, "--json"])


def selftest(runner: Runner) -> None:
    report = runner.denforge("selftest", "selftest").json()
    checks = report.get("checks", [])
    failed = [check for check in checks if not check["passed"]]
    if checks:
        say(f"- {len(checks) - len(failed)} of {len(checks)} checks agree with the CPU")
    for check in failed[:LAST_LINES]:
        say(f"- FAILED {check['name']}: error {check['error']}, limit {check['limit']}")
    if report.get("untested"):
        say(f"- Never run: {', '.join(report['untested'])}")


def tests(runner: Runner) -> None:
    options = runner.options
    if options.tests:
        command = [options.tests, "--ignored"]
        environment = os.environ | {"DENFORGE_UNDER_TEST": options.denforge}
    else:
        cargo = ["cargo", "test", "--release", "--offline", "--manifest-path", str(ROOT / "Cargo.toml")]
        command = [*cargo, "--test", "cuda", "--", "--ignored"]
        environment = None
    ran = runner.run("tests", command + shlex.split(options.test_options), environment)
    for line in ran.stdout.splitlines():
        if line.startswith("test "):
            say(f"- {line.removeprefix('test ')}")


def say_job(report: Any) -> None:
    if report.get("kld"):
        say(f"- KLD {report['kld']['mean']} against a limit of {report['max_kld']}")
    for failure in report.get("failures", [])[:LAST_LINES]:
        say(f"- FAILED {failure['subject']}: {failure['problem']}")
    for warning in report.get("warnings", [])[:LAST_LINES]:
        say(f"- Warning: {warning}")
    if not report.get("phases"):
        return
    seconds = sum(phase["seconds"] for phase in report["phases"])
    whole = {"name": "all", "seconds": seconds, "counts": report["counts"]}
    kinds = list(report["counts"] or {})
    rows = [["phase", "seconds", *(kind.replace("_", " ") for kind in kinds)]]
    for phase in [*report["phases"], whole]:
        counts = (f"{phase['counts'][kind]:.3g}" for kind in kinds)
        rows.append([phase["name"], f"{phase['seconds']:.1f}", *counts])
    say_table(rows)


def generate(source: Path, config: Config, cleanup: ExitStack) -> str:
    """Keeps the weights in memory if the disk is too small. Says where they are."""

    def in_memory(path: Path) -> None:
        # Some builds of Python lack os.memfd_create, and /dev/shm is small in a container.
        file = ctypes.CDLL(None).memfd_create(path.name.encode(), 0)
        if file < 0:
            raise OSError("the disk is too small, and the weights cannot be kept in memory")
        cleanup.callback(os.close, file)
        path.symlink_to(f"/proc/{os.getpid()}/fd/{file}")

    fits = shutil.disk_usage(source.parent).free > DISK_FOR_EACH_BYTE * checkpoint_bytes(config)
    write_checkpoint(source, config, None if fits else in_memory)
    return "on disk" if fits else "in memory"


def model(runner: Runner, step: str, config: Config) -> None:
    options = runner.options
    name = step.replace(":", "-")
    started = time.monotonic()
    if started >= runner.deadline:
        runner.fail(name, "NOT RUN, because the time is up")
        return
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=options.work)))
        source, file = folder / name, str(folder / "model.gguf")
        try:
            place = generate(source, config, cleanup)
        except OSError as error:
            runner.fail(f"generate {name}", f"FAILED ({error}); name another folder with --work")
            return
        seconds = time.monotonic() - started
        say(f"\n## generate {name}: {checkpoint_bytes(config) / 1e9:.1f} GB {place}, {seconds:.1f} s")

        quantize = ["quantize", str(source), "-o", file, *shlex.split(options.quantize_options)]
        plan = runner.denforge(f"plan {name}", *quantize, "--dry-run").json()
        say(f"- Calibration: {json.dumps(plan.get('calibration'))}")
        say_job(plan.get("estimate") or {})
        quantized = runner.denforge(f"quantize {name}", *quantize)
        say_job(quantized.json())
        if quantized.passed and not options.skip_verify:
            verify = ["verify", file, "--reference", str(source), *shlex.split(options.verify_options)]
            say_job(runner.denforge(f"verify {name}", *verify).json())


def config_of(step: str) -> Config | None:
    release, has_layers, layers = step.partition(":")
    if release not in RELEASES:
        return None
    if not has_layers:
        return RELEASES[release]
    is_count = layers.isdecimal() and int(layers) > 0
    return RELEASES[release] | {"num_hidden_layers": int(layers)} if is_count else None


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", default=USUAL_STEPS, metavar="STEP", help=f"default: {' '.join(USUAL_STEPS)}")
    add("--denforge", default=str(ROOT / "target/release/denforge"), help="the program")
    add("--tests", help="the program that `cargo test --test cuda --no-run` built, in place of cargo")
    add("--device", default="cuda")
    add("--free-gb", type=float, help="leaves only so much of the first card's memory free")
    add("--minutes", type=float, default=19.0, help="stops what has not finished by then")
    add("--work", help="the folder for models, in place of the temporary one")
    add("--logs", type=Path, help="keeps each step's whole output in this folder")
    add("--skip-verify", action="store_true", help="leaves only the verification that quantize does")
    for step in ("quantize", "verify", "test"):
        add(f"--{step}-options", default="", metavar="TEXT", help=f"as in --{step}-options='--a b'")
    options = parser.parse_intermixed_args()
    for step in options.steps:
        if step not in ("selftest", "tests") and not config_of(step):
            parser.error(f"{step} is not a step; use selftest, tests, or one of {', '.join(RELEASES)}")
    program = shutil.which(options.denforge)
    if not program:
        parser.error(f"{options.denforge} is not a program; build it, or name it with --denforge")
    if options.work and not os.path.isdir(options.work):
        parser.error(f"{options.work} is not a folder; create it")
    options.denforge = os.path.abspath(program)
    return options


def main() -> None:
    options = parse_options()
    started = time.monotonic()
    if options.free_gb is not None:
        leave_free(options.free_gb)
    say_machine(options.denforge)
    with tempfile.TemporaryDirectory() as temporary:
        runner = Runner(options, options.logs or Path(temporary), started + 60 * options.minutes)
        runner.logs.mkdir(parents=True, exist_ok=True)
        for step in options.steps:
            if config := config_of(step):
                model(runner, step, config)
            else:
                {"selftest": selftest, "tests": tests}[step](runner)
    say(f"\n# {'PASSED' if runner.all_passed else 'FAILED'} in {time.monotonic() - started:.0f} s")
    sys.exit(0 if runner.all_passed else 1)


if __name__ == "__main__":
    main()
