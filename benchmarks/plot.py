"""Draws the ratios in a benchmark's JSON, one bar a case: `python -m benchmarks.plot results.json plot.svg`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_GROUPS = {"gemm": "cuBLAS", "attention": "cuDNN", "backward": "cuDNN"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    document = json.loads(options.results.read_text())
    groups = {name: document["groups"][name]["cases"] for name in _GROUPS if name in document["groups"]}
    if not groups:
        parser.error(f"{options.results} has none of the groups {', '.join(_GROUPS)}")

    figure = Figure(figsize=(4.6 * len(groups), 5), layout="constrained")
    for axes, (name, cases) in zip(figure.subplots(1, len(groups), squeeze=False)[0], groups.items()):
        bars = axes.barh([case["case"] for case in cases], [case["ratio"] or 0 for case in cases], color="#4878a8")
        axes.bar_label(bars, fmt="%.2f", padding=-28, color="white")
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.set(title=name, xlabel=f"speed, where {_GROUPS[name]} is 1")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"wavegen on an {document['card']}, bf16")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "wavegen"}):
        figure.savefig(options.picture, metadata={"Date": None} if options.picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
