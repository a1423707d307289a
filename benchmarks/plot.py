"""Draw the chart in docs/performance.md from the JSON that speed.py writes."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

KERNELS = {
    "int8_fp8": ("attnsel int8_fp8", "#0b5cad"),
    "int8": ("attnsel int8", "#7db4e6"),
    "flash3": ("FlashAttention 3", "#777777"),
    "sage": ("SageAttention 2", "#c98a2b"),
    "kitchen": ("comfy-kitchen", "#9c5ba8"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    run = json.loads(options.results.read_text())
    times = {result["name"]: result["ms"] for result in run["results"]}

    figure, axes = pyplot.subplots(figsize=(12, 4), layout="constrained")
    for index, (kernel, (label, colour)) in enumerate(KERNELS.items()):
        speeds = {
            i: ms["cudnn"] / ms[kernel] for i, ms in enumerate(times.values()) if kernel in ms
        }
        places = [place + (index - 2) * 0.18 for place in speeds]
        bars = axes.bar(places, list(speeds.values()), 0.17, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="cuDNN", zorder=0)
    axes.set_xticks(range(len(times)), list(times))
    axes.set(ylabel="Speed relative to cuDNN", title=f"Whole calls in bfloat16, {run['card']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
