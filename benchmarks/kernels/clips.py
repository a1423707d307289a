"""Error against speed on real activations, for sparse attention and for comfy-kitchen's."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Iterator

import torch
from matplotlib import pyplot

from attnsel.core.tensors import relative_error
from attnsel.core.text import table
from attnsel.planning.autotune import timing
from benchmarks.kernels.sparse import DENSE, kitchen, ours
from benchmarks.shared import clips
from benchmarks.shared.calls import DEVICE


def tables(options: argparse.Namespace) -> Iterator[str]:
    """A batch of four clips. Times are summed over five layers, and errors are their mean."""
    shares = (0.05, 0.1, 0.2, 0.3, 0.5)
    curves = {
        "attnsel, max_error": {each: ours(max_error=each) for each in (0.2, 0.1, 0.05, 0.03)},
        "attnsel, density": {each: ours(density=each) for each in shares},
        "kitchen, topk_ratio": {each: kitchen(topk_ratio=each) for each in shares},
        "kitchen, tau": {each: kitchen(tau=each) for each in (1.5, 1.0, 0.5, 0.0)},
        "kitchen sorted, topk_ratio": {
            each: kitchen(topk_ratio=each, key_order_from=0) for each in (0.02, *shares[:3])
        },
    }
    functions = DENSE | {
        f"{name}={setting}": function
        for name, curve in curves.items()
        for setting, function in curve.items()
    }
    batch = [clips.activations(each) for each in clips.HELD_OUT]
    times, errors = dict.fromkeys(functions, 0.0), {label: list[float]() for label in functions}
    for layer in (0, 2, 5, 8, 11):
        tensors = [torch.cat(each) for each in zip(*(clip[layer] for clip in batch), strict=True)]
        calls = {label: functools.partial(each, *tensors) for label, each in functions.items()}
        exact = calls["cudnn"]()
        for label, ms in timing.milliseconds(calls, DEVICE, rounds=2).items():
            times[label] += ms
            errors[label].append(relative_error(calls[label](), exact))
    points = {each: (times["cudnn"] / times[each], statistics.mean(errors[each])) for each in times}

    if options.charts:
        figure, axes = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
        for name, curve in curves.items():
            speeds, heights = zip(*(points[f"{name}={each}"] for each in curve), strict=True)
            axes.plot(speeds, heights, "o-" if "attnsel" in name else "s--", label=name)
        axes.plot(*points["int8_fp8"], "k*", label="attnsel int8_fp8, dense")
        axes.set(xlabel="Speed relative to cuDNN", ylabel="Relative error", xlim=0, ylim=0)
        axes.legend(frameon=False)
        figure.savefig(options.charts / "sparse.png", dpi=110)
    rows = [[label, f"{speed:.2f}", f"{error:.3f}"] for label, (speed, error) in points.items()]
    yield table(["Four clips", "x cuDNN", "Error"], rows)
