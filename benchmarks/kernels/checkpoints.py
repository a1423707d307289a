"""A stack of checkpointed attention calls, forward and backward, with outputs kept and without."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel.core.text import table
from attnsel.diagnose.accuracy import Tensors
from attnsel.diagnose.bench import parse_shape
from attnsel.planning.autotune import timing
from benchmarks.shared.calls import DEVICE, Layer, inputs

_DEPTH = 8
_PLACES: tuple[Any, ...] = (False, "auto")


def _step(layer: Layer, tensors: Tensors) -> None:
    query, key, value = tensors
    for _ in range(_DEPTH):
        query = checkpoint(layer, query, key, value, use_reentrant=False) + tensors[0]
    torch.autograd.grad(query, tensors, query.detach())


def measure(name: str) -> str:
    tensors, layers = inputs(parse_shape(name), training=True), {"plain SDPA": Layer()}
    for backend, where in ((x, y) for x in ("auto", "fast_train") for y in _PLACES):
        layer = layers[f"{backend}, keep_outputs={where}"] = Layer()
        attnsel.set_backend(layer, backend, training=True, keep_outputs=where)
    steps = {label: functools.partial(_step, layer, tensors) for label, layer in layers.items()}
    times, rows = timing.milliseconds(steps, DEVICE), []
    for label, step in steps.items():
        torch.cuda.reset_peak_memory_stats()
        step()
        peak, speed = torch.cuda.max_memory_allocated() / 2**30, times["plain SDPA"] / times[label]
        rows.append([label, f"{times[label]:.1f}", f"{speed:.2f}", f"{peak:.2f}"])
    return table([name, "ms", "Speed", "Peak GiB"], rows)


def tables(options: argparse.Namespace) -> Iterator[str]:
    return map(measure, options.shapes or ["wan-480p"])
