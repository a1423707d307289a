"""Whole-call time and extra memory of the INT8 kernels, `auto` and `fast`, beside their peers."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import attnsel
from attnsel.core.text import table
from attnsel.diagnose import accuracy
from attnsel.diagnose.bench import SHAPES, parse_shape
from attnsel.planning.autotune import timing
from benchmarks.shared import peers
from benchmarks.shared.calls import DEVICE, extra_bytes, inputs

CHARTED = {
    "int8_fp8": ("attnsel int8_fp8", "#0b5cad"),
    "int8": ("attnsel int8", "#7db4e6"),
    "flash3": ("FlashAttention 3", "#777777"),
    "sage": ("SageAttention 2", "#c98a2b"),
    "kitchen": ("comfy-kitchen", "#9c5ba8"),
}
PEERS = ("sdpa", "cudnn", "flash3", "sage", "kitchen")
PADDED_KEYS = 64  # few, so that a padded call gains nothing from the keys that it skips


def _paddings(batch: int, keys: int) -> dict[str, torch.Tensor]:
    masks = {}
    for place, start in (("end", keys - PADDED_KEYS), ("middle", keys // 8)):
        masks[place] = torch.ones(batch, 1, 1, keys, dtype=torch.bool, device="cuda")
        masks[place][..., start : start + PADDED_KEYS] = False
    return masks


def _sustained_milliseconds(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """For short calls. Each first runs long enough to settle the card's clock."""
    times: dict[str, list[float]] = {label: [] for label in calls}
    for label in timing.in_turns(list(calls), 6):
        timing.seconds_per_call(calls[label], 400, DEVICE)
        times[label].append(1e3 * timing.seconds_per_call(calls[label], 700, DEVICE))
    return {label: statistics.median(each) for label, each in times.items()}


def measure(name: str, sustained: bool, only: list[str]) -> dict[str, Any]:
    shape = parse_shape(name)
    tensors, functions = inputs(shape), peers.candidates()
    functions |= {"sdpa": F.scaled_dot_product_attention, "flash": peers.without_cudnn}
    functions |= {
        name: functools.partial(attnsel.attention, backend=name) for name in ("auto", "fast")
    }
    functions = {label: functions[label] for label in only or functions}
    calls = {label: functools.partial(function, *tensors) for label, function in functions.items()}
    errors = {label: accuracy.relative_error(call(), tensors) for label, call in calls.items()}
    for label in functions.keys() & peers.OURS:
        for place, mask in _paddings(shape.batch, shape.keys).items():
            calls[f"{label} {place}"] = functools.partial(functions[label], *tensors, mask)
    rounds = 16 if shape.queries < 8192 else 10
    times = (
        _sustained_milliseconds(calls) if sustained else timing.milliseconds(calls, DEVICE, rounds)
    )
    input_bytes = sum(tensor.nbytes for tensor in tensors)
    memory = {label: extra_bytes(call) / input_bytes for label, call in calls.items()}
    return {"name": name, "ms": times, "error": errors, "memory": memory}


def render(results: list[dict[str, Any]]) -> str:
    rows = []
    for result in results:
        times = result["ms"]
        for label, error in result["error"].items():
            own = [each for each in times if each.split()[0] == label]
            rows.append(
                [
                    *(result["name"], label, f"{times[label]:.3f}"),
                    *(f"{times[p] / times[label]:.2f}" if p in times else "" for p in PEERS),
                    " ".join(f"{times[each] / times[label]:.3f}" for each in own[1:]),
                    *(f"{max(result['memory'][each] for each in own):.2f}", f"{error:.4f}"),
                ]
            )
    return table(
        ["Shape", "Kernel", "ms", *(f"x {p}" for p in PEERS), "Padded", "Memory", "Error"], rows
    )


def draw(results: list[dict[str, Any]], image: Path) -> None:
    from matplotlib import pyplot

    times = {result["name"]: result["ms"] for result in results}
    figure, axes = pyplot.subplots(figsize=(12, 4), layout="constrained")
    for index, (kernel, (label, colour)) in enumerate(CHARTED.items()):
        speeds = {
            i: ms["cudnn"] / ms[kernel] for i, ms in enumerate(times.values()) if kernel in ms
        }
        places = [place + (index - 2) * 0.18 for place in speeds]
        bars = axes.bar(places, list(speeds.values()), 0.17, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="cuDNN", zorder=0)
    axes.set_xticks(range(len(times)), list(times))
    title = f"Whole calls in bfloat16, {peers.versions()['card']}"
    axes.set(ylabel="Speed relative to cuDNN", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(image, dpi=110)


def tables(options: argparse.Namespace) -> Iterator[str]:
    with torch.inference_mode():
        results = [measure(x, options.sustained, options.only) for x in options.shapes or SHAPES]
    yield render(results)
    if options.charts:
        draw(results, options.charts / "speed.png")
