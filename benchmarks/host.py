"""The host's time for one warm call of a routed layer, beside the same layer on plain SDPA."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch

import attnsel
from attnsel.core.text import table
from attnsel.diagnose.bench import parse_shape
from attnsel.planning.autotune import timing
from benchmarks.shared import calls, peers

PLAIN = "plain SDPA"
_BURST = 16  # calls whose launches all fit into the GPU's queue, so that none waits
WORK = [
    ("sdxl", False, ["auto", "fast", "int8_fp8", "int8_full"]),
    ("1x4x8192x128", False, ["sparse"]),
    ("sdxl", True, ["auto", "int8_train"]),
]


def _microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_BURST):
        call()
    return 1e6 * (time.perf_counter() - start) / _BURST


def measure(shape: str, training: bool, backends: list[str]) -> list[list[str]]:
    tensors = calls.inputs(parse_shape(shape), training)
    layers = {name: calls.Layer() for name in (PLAIN, *backends)}
    for name in backends:
        attnsel.set_backend(layers[name], name)
    runs = {
        name: functools.partial(calls.both_passes, layer, *tensors)
        if training
        else functools.partial(layer, *tensors)
        for name, layer in layers.items()
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    with torch.set_grad_enabled(training):
        for name in timing.in_turns(list(runs), 200):
            times[name].append(_microseconds(runs[name]))
    medians = {name: statistics.median(each) for name, each in times.items()}
    passes = "forward and backward" if training else "forward"
    return [
        [
            shape,
            passes,
            name,
            f"{median:.1f}",
            f"{median / medians[PLAIN]:.2f}",
            ", ".join(attnsel.report(layers[name]).calls),
        ]
        for name, median in medians.items()
    ]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [row for work in WORK for row in measure(*work)]
    print(peers.versions())
    print(table(["Shape", "Passes", "Backend", "Microseconds", "x plain", "Ran"], rows))
