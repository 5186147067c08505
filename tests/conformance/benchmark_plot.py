"""Draws the README's plot from the folders of benchmark_ladder.py. It needs matplotlib."""

import argparse
import json
from pathlib import Path
from statistics import mean

from matplotlib import pyplot, ticker

COLOURS = {"llama.cpp": "#999999", "denforge": "#3b7dd8"}
LABELS = {"llama.cpp": "llama.cpp, importance matrix", "denforge": "denforge"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("folders", type=Path, nargs="+", help="each is named after its model")
    options = parser.parse_args()
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, panels = pyplot.subplots(1, len(options.folders), figsize=(9, 3.4), squeeze=False)
    for panel, folder in zip(panels[0], options.folders, strict=True):
        results: dict[str, list[float]] = json.loads((folder / "results.json").read_text())
        for tool, colour in COLOURS.items():
            own = {name.removeprefix(f"{tool}-"): row for name, row in results.items() if tool in name}
            points = sorted((size / 1e6, mean(klds), mix) for mix, (size, *klds) in own.items())
            sizes, klds, _ = zip(*points, strict=True)
            panel.plot(sizes, klds, "o-", color=colour, label=LABELS[tool])
            for size, kld, mix in points if tool == "llama.cpp" else []:
                side = "right" if size == sizes[0] else "left"
                panel.annotate(mix, (size, kld), xytext=(0, 6), textcoords="offset points", ha=side)
        panel.set(title=folder.name, xlabel="size in MB", ylabel="mean KLD (lower is better)", yscale="log")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_locator(ticker.NullLocator())
        panel.margins(0.18)
        panel.grid(color="#eeeeee")
    panels[0][0].legend(loc="lower left", frameon=False)
    figure.tight_layout()
    figure.savefig(options.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
