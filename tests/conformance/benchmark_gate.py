"""How well `verify` tells sound files of llama.cpp's from damaged ones, on trained weights."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from damage import KINDS, damaged_copy
from foreign import TYPES, Publisher, imatrix_choices, is_judged_sound
from judges import checkpoint_folder, verdict

# The files that are damaged, in turn.
VICTIMS = [("Q4_K_M", True), ("Q8_0", False), ("Q4_0", False), ("Q2_K", True)]
FOLDED = [("BF16", 2.0), ("Q8_0", 1.25), ("Q4_0", 2.0), ("Q4_K_M", 1.25), ("Q4_K_M", 2.0), ("Q2_K", 2.0)]
# A damaged file may pass only if its KLD is within this many times the sound file's.
HARMLESS = 1.5


def judge_sound(publisher: Publisher, kinds: list[str], flags: list[object]) -> int:
    """Returns the number of wrong verdicts."""
    if json.loads((publisher.checkpoint / "config.json").read_text())["hidden_size"] % 128:
        # llama-quantize has no fallback for this one.
        kinds = [kind for kind in kinds if kind != "Q1_0"]
    files = [publisher.quantized(kind, imatrix) for kind in kinds for imatrix in imatrix_choices(kind)]
    files += [publisher.quantized(kind, fold=spread) for kind, spread in FOLDED if kind in kinds]
    wrong = 0
    for file in files:
        report = verdict(file, publisher.checkpoint, *flags)
        wrong += not is_judged_sound(report)
        control = report["control"] or {"kld": 0.0}
        figures = f"KLD {report['kld']['mean']:.4f}, control {control['kld']:.4f}, limit {report['max_kld']}"
        failures = [f"{failure['subject']}: {failure['problem']}" for failure in report["failures"]]
        print(f"{file.stem:24} {figures}, top token {report['same_top_token']:.2f} {failures[:2] or ''}")
    print(f"{len(files)} sound files, {wrong} judged wrongly")
    return wrong


def judge_damaged(publisher: Publisher, seeds: range, flags: list[object]) -> int:
    """Returns the number of harmful files that passed."""
    copy = publisher.folder / "damaged.gguf"
    outcomes: Counter[str] = Counter()
    for seed in seeds:
        kind = KINDS[seed % len(KINDS)]
        sound = publisher.quantized(*VICTIMS[seed % len(VICTIMS)])
        changed = damaged_copy(sound, copy, kind, seed)
        report = verdict(copy, publisher.checkpoint, *flags)
        outcome = "failed"
        remark = f"named {len(set(changed) & {failure['subject'] for failure in report['failures']})}"
        if report["passed"]:
            ratio = report["kld"]["mean"] / verdict(sound, publisher.checkpoint, *flags)["kld"]["mean"]
            outcome = "passed, harmless" if ratio <= HARMLESS else "passed, harmful"
            remark = f"{ratio:.2f} times the KLD"
        outcomes[outcome] += 1
        print(f"{seed:3} {sound.stem:16} {kind:12} {len(changed):2} tensors: {outcome}, {remark}")
    print(dict(outcomes))
    return outcomes["passed, harmful"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Llama, as a Hugging Face id or a checkpoint folder")
    parser.add_argument("folder", type=Path, help="keeps llama.cpp's files for the next run")
    parser.add_argument("--types", nargs="*", default=TYPES, help="the sound files to judge")
    parser.add_argument("--damaged", type=int, default=100, help="how many damaged files to judge")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ctx", type=int, default=256)
    parser.add_argument("--windows", type=int, default=4)
    options = parser.parse_args()
    publisher = Publisher(checkpoint_folder(options.model), options.folder)
    flags: list[object] = ["--ctx", options.ctx, "--windows", options.windows]
    wrong = judge_sound(publisher, options.types, flags)
    wrong += judge_damaged(publisher, range(options.seed, options.seed + options.damaged), flags)
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
